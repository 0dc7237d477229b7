//! A pull, as an executor or the agent makes it: looks in the cache, and otherwise runs a puller process.

use std::{io, process::Stdio, sync::LazyLock};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
    time::timeout,
};
use uuid::Uuid;

use super::{Config, Mirror, PinnedImage, puller_event::PullerEvent};
use crate::{
    model::{FetchImage, Image, ImageSource, JobId, Launch, Term, User, units::format_duration},
    os,
};

/// Everything needed to pull one task's image. It is stored in the attempt's directory, so its
/// field names are a format.
#[derive(Debug, Serialize, Deserialize)]
pub struct ImagePull {
    pub config: Config,
    pub image: Image,
    pub user: User,
    /// Tasks with the same key share one resolution of the reference. An older agent writes none.
    #[serde(default)]
    pub(super) job_key: Option<String>,
    /// Why a fetch has just failed to pull it. To try again would hold the GPUs for as long.
    #[serde(default)]
    failure: Option<String>,
}

/// How far a pull has come.
#[derive(Clone, Default)]
pub struct PullProgress {
    pub text: String,
    /// From 0 to 1.
    pub fraction: f64,
}

/// The attempt's number is in the key, so that a retried task asks the registry again.
fn job_key(term: &Term, job: JobId, attempt: u32) -> Option<String> {
    // This makes keys unique: job ids repeat under another master, and in each `run --local`.
    static AGENT_PROCESS: LazyLock<Uuid> = LazyLock::new(Uuid::new_v4);
    Some(format!("{} {term:?} {job} {attempt}", *AGENT_PROCESS))
}

impl ImagePull {
    /// `None` if the task has no image.
    pub fn new(config: &Config, launch: &Launch) -> Option<Self> {
        Some(Self {
            image: launch.spec.image.clone()?,
            config: config.clone(),
            user: launch.user.clone(),
            job_key: job_key(&launch.term, launch.task.job, launch.attempt),
            failure: launch.fetch_failure.clone(),
        })
    }

    pub fn for_fetch(config: &Config, term: &Term, fetch: FetchImage) -> Self {
        let FetchImage { image, user, job, attempt, .. } = fetch;
        Self {
            config: config.clone(),
            image,
            user,
            job_key: job_key(term, job, attempt),
            failure: None,
        }
    }

    fn registry(&self) -> Option<&str> {
        match &self.image.source {
            ImageSource::Registry { host, .. } => Some(host),
            ImageSource::Layout { .. } => None,
        }
    }

    /// Returns the image from the cache, if that may be used. A layout is always read again, since
    /// its files can change at any time.
    pub fn find_cached(&self) -> Option<PinnedImage> {
        let registry = self.registry()?;
        let policy = &self.config.policy;
        let is_allowed =
            policy.allows_registry(registry) || policy.mirrors_of(registry).count() > 0;
        if self.image.pulls_anew || !is_allowed {
            return None;
        }
        self.config.cache.find_image(&self.image.source, self.user.uid)
    }

    /// The error is a whole message for the user. Dropping the future kills the puller.
    pub async fn pull(&self, on_progress: impl Fn(&PullProgress)) -> Result<PinnedImage, String> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let pull_timeout = self.config.pull_timeout;
        let pulled = match timeout(pull_timeout, self.try_each_source(&on_progress)).await {
            Ok(answer) => answer.map_err(|error| error.to_string()),
            Err(_) => Err(format!(
                "it takes more than {}\n  help: try again, which keeps the layers that are whole, or raise the agent's --pull-timeout",
                format_duration(pull_timeout)
            )),
        };
        pulled.map_err(|why| format!("cannot pull {}: {why}", self.image.source))
    }

    /// Tries each mirror, and then the image's own source.
    async fn try_each_source(
        &self,
        on_progress: &impl Fn(&PullProgress),
    ) -> io::Result<PinnedImage> {
        let mirrors =
            self.registry().into_iter().flat_map(|host| self.config.policy.mirrors_of(host));
        let mut notes = String::new();
        for mirror in mirrors {
            match self.run_puller(Some(mirror), on_progress).await {
                Ok(image) => return Ok(image),
                Err(error) => {
                    tracing::warn!(
                        "cannot pull {} from the mirror {mirror}: {error}",
                        self.image.source
                    );
                    let error = error.to_string();
                    let cause = error.lines().next().unwrap_or_default();
                    notes += &format!("\n  note: the mirror {mirror} failed too: {cause}");
                }
            }
        }
        let pulled = self.run_puller(None, on_progress).await;
        pulled.map_err(|error| io::Error::other(format!("{error}{notes}")))
    }

    async fn run_puller(
        &self,
        mirror: Option<&Mirror>,
        on_progress: &impl Fn(&PullProgress),
    ) -> io::Result<PinnedImage> {
        let died = || io::Error::other("the process that pulls it has died");
        let mut command = Command::from(os::own_program("puller"));
        command.envs(self.config.environment.clone()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut puller = command.kill_on_drop(true).spawn()?;
        let mut input = puller.stdin.take().ok_or_else(died)?;
        let output = puller.stdout.take().ok_or_else(died)?;
        let request = serde_json::to_string(&(self, mirror))? + "\n";
        input.write_all(request.as_bytes()).await?;
        let mut lines = BufReader::new(output).lines();
        let mut progress = PullProgress::default();
        let result = loop {
            let line = lines.next_line().await?.ok_or_else(died)?;
            match serde_json::from_str(&line)? {
                PullerEvent::Progress(text) => {
                    progress.text = text;
                    on_progress(&progress);
                }
                PullerEvent::Fraction(fraction) => progress.fraction = fraction,
                PullerEvent::Failed(why) => break Err(io::Error::other(why)),
                // Pin the layers before the puller exits, or they could be evicted in between.
                PullerEvent::Ready(record) => break self.config.cache.pin_image(*record),
            }
        };
        puller.kill().await?;
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pull_that_an_older_agent_stored_can_be_read() {
        let written = r#"{
            "config": {
                "cache": {"dir": "/images", "max_bytes": 1}, "max_image_bytes": 1,
                "pull_timeout": {"secs": 1, "nanos": 0}, "insecure_registries": ["a:5000"],
                "environment": []
            },
            "image": {"source": "a:5000/b:c", "login": null, "entrypoint": null, "pulls_anew": false},
            "user": {"name": "ana", "uid": 1, "gid": 1, "groups": []}
        }"#;
        let request: ImagePull = serde_json::from_str(written).unwrap();
        assert_eq!(request.config.policy.insecure_registries, ["a:5000"]);
    }
}
