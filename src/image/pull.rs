//! What a puller is asked, what it answers, and the asking.

use std::{
    io::{self, Write},
    path::Path,
    process::Stdio,
    sync::LazyLock,
};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};
use uuid::Uuid;

use super::{Config, Mirror, PinnedImage, cache::Record};
use crate::{
    model::{Image, ImageSource, Launch, User},
    os,
};

#[derive(Debug, Serialize, Deserialize)]
pub struct ImagePull {
    pub config: Config,
    pub image: Image,
    pub user: User,
    /// The same for the tasks that may share a manifest. An older agent gives none.
    #[serde(default)]
    pub(super) job_key: Option<String>,
}

/// One line of the puller's output.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// Anyone may be shown it.
    Progress(String),
    Failed(String),
    Ready(Box<Record>),
}

impl News {
    pub fn send(&self) {
        if let Ok(line) = serde_json::to_string(self) {
            // If nobody listens, the puller's input is closed too, and it exits.
            writeln!(io::stdout(), "{line}").ok();
        }
    }
}

impl ImagePull {
    /// `None` if the task has no image.
    pub fn new(config: &Config, launch: &Launch) -> Option<Self> {
        // Job ids repeat under another master, and in each `run --local`.
        static AGENT_PROCESS: LazyLock<Uuid> = LazyLock::new(Uuid::new_v4);
        let image = launch.spec.image.clone()?;
        // With the attempt's number in the key, a task that is tried again asks again.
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

    /// A layout can change at any time, and is always read again.
    pub fn without_pulling(&self) -> Option<PinnedImage> {
        let registry = self.registry()?;
        let policy = &self.config.policy;
        let is_allowed =
            policy.allows_registry(registry) || policy.mirrors_of(registry).count() > 0;
        if self.image.pulls_anew || !is_allowed {
            return None;
        }
        self.config.cache.recall(&self.image.source, self.user.uid)
    }

    /// Tries each mirror, and then the image's own source. Keeps the file `progress` up to date
    /// meanwhile. The puller is killed if this is dropped.
    pub async fn pull(&self, progress: &Path) -> io::Result<PinnedImage> {
        let mirrors =
            self.registry().into_iter().flat_map(|host| self.config.policy.mirrors_of(host));
        let mut notes = String::new();
        for mirror in mirrors {
            match self.run_puller(Some(mirror), progress).await {
                Ok(held) => return Ok(held),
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
        let (mut input, output) = puller.stdin.take().zip(puller.stdout.take()).ok_or_else(died)?;
        input
            .write_all(format!("{}\n", serde_json::to_string(&(self, mirror))?).as_bytes())
            .await?;
        let mut lines = BufReader::new(output).lines();
        let held = loop {
            match serde_json::from_str(&lines.next_line().await?.ok_or_else(died)?)? {
                // It is only for show.
                News::Progress(text) => drop(std::fs::write(progress, text)),
                News::Failed(why) => break Err(io::Error::other(why)),
                // While the puller still lives, and holds the layers.
                News::Ready(record) => break self.config.cache.hold_image(*record),
            }
        };
        puller.kill().await.and(held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_errand_that_an_older_agent_wrote_is_read() {
        let written = r#"{
            "config": {
                "cache": {"dir": "/images", "max_bytes": 1}, "max_image_bytes": 1,
                "pull_timeout": {"secs": 1, "nanos": 0}, "insecure_registries": ["a:5000"],
                "environment": []
            },
            "image": {"source": "a:5000/b:c", "login": null, "entrypoint": null, "pulls_anew": false},
            "user": {"name": "ana", "uid": 1, "gid": 1, "groups": []}
        }"#;
        let errand: ImagePull = serde_json::from_str(written).unwrap();
        assert_eq!(errand.config.policy.insecure_registries, ["a:5000"]);
    }
}
