//! What a puller is asked, what it answers, and the asking.

use std::{io, path::Path, process::Stdio};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};

use super::{Config, Held, cache::Record};
use crate::{
    model::{Image, ImageSource, User},
    os,
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Errand {
    pub config: Config,
    pub image: Image,
    pub user: User,
}

/// One line of the puller's output.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// Anyone may be shown it.
    Progress(String),
    Failed(String),
    Ready(Box<Record>),
}

impl Errand {
    /// A layout can change at any time, and is always read again.
    pub fn without_pulling(&self) -> Option<Held> {
        let Image { source, pulls_anew, .. } = &self.image;
        let may_recall = !pulls_anew && matches!(source, ImageSource::Registry { .. });
        may_recall.then(|| self.config.cache.recall(source, self.user.uid))?
    }

    /// Keeps the file `progress` up to date meanwhile. The puller is killed if this is dropped.
    pub async fn pull(&self, progress: &Path) -> io::Result<Held> {
        let died = || io::Error::other("the process that pulls it has died");
        let mut command = Command::from(os::own_program("puller"));
        command.envs(self.config.environment.clone()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut puller = command.kill_on_drop(true).spawn()?;
        let (mut input, output) = puller.stdin.take().zip(puller.stdout.take()).ok_or_else(died)?;
        input.write_all(format!("{}\n", serde_json::to_string(self)?).as_bytes()).await?;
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
