//! The executor's side of a pull: it looks in the cache, and otherwise runs a puller process.

use std::{io, path::Path, process::Stdio, sync::LazyLock};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};
use uuid::Uuid;

use super::{Config, Mirror, PinnedImage, puller_event::PullerEvent};
use crate::{
    model::{Image, ImageSource, Launch, User},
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
}

impl ImagePull {
    /// `None` if the task has no image.
    pub fn new(config: &Config, launch: &Launch) -> Option<Self> {
        // This makes keys unique: job ids repeat under another master, and in each `run --local`.
        static AGENT_PROCESS: LazyLock<Uuid> = LazyLock::new(Uuid::new_v4);
        let image = launch.spec.image.clone()?;
        // The attempt's number is in the key, so that a retried task asks the registry again.
        let Launch { term, task, attempt, user, .. } = launch;
        let job_key = format!("{} {term:?} {} {attempt}", *AGENT_PROCESS, task.job);
        Some(Self { config: config.clone(), image, user: user.clone(), job_key: Some(job_key) })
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

    /// Tries each mirror, and then the image's own source. Keeps the file `progress` up to date
    /// meanwhile. Dropping the future kills the puller.
    pub async fn pull(&self, progress: &Path) -> io::Result<PinnedImage> {
        let mirrors =
            self.registry().into_iter().flat_map(|host| self.config.policy.mirrors_of(host));
        let mut notes = String::new();
        for mirror in mirrors {
            match self.run_puller(Some(mirror), progress).await {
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
        let pulled = self.run_puller(None, progress).await;
        pulled.map_err(|error| io::Error::other(format!("{error}{notes}")))
    }

    async fn run_puller(
        &self,
        mirror: Option<&Mirror>,
        progress: &Path,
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
        let result = loop {
            let line = lines.next_line().await?.ok_or_else(died)?;
            match serde_json::from_str(&line)? {
                PullerEvent::Progress(text) => {
                    // The pull does not depend on its progress being shown.
                    std::fs::write(progress, text).ok();
                }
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
