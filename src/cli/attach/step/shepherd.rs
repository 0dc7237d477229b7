//! The shepherd: a child process that kills a step's ranks if their client dies, even by SIGKILL.
//! It gets their addresses through a pipe, and does nothing until that pipe closes.

use std::{
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Child, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use serde::{Deserialize, Serialize};
use tokio::{task::JoinSet, time::timeout};

use super::{
    rank::RankAddress,
    reconnection::{Reconnection, WaitNotice},
};
use crate::{
    cli::{client::MasterFlag, runtime::block_on},
    model::units::MAX_DURATION,
    os,
    rpc::{Address, Backoff},
};

#[derive(Serialize, Deserialize)]
struct Config {
    ranks: Vec<RankAddress>,
    /// After this long, the executors have killed all the ranks themselves.
    reconnect_timeout: Option<Duration>,
}

/// Dropping this has the ranks killed.
pub struct Shepherd(Child);

impl Shepherd {
    pub(super) fn spawn(
        master: &Address,
        ranks: Vec<RankAddress>,
        reconnect_timeout: Option<Duration>,
    ) -> Result<Self> {
        let mut command = os::own_program("shepherd");
        command.env("BERTH_MASTER", master.to_string());
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // What kills the client's whole process group must spare it.
        let child = command.process_group(0).spawn().context("cannot start the step's shepherd")?;
        if let Some(mut pipe) = child.stdin.as_ref() {
            pipe.write_all(&serde_json::to_vec(&Config { ranks, reconnect_timeout })?)?;
        }
        Ok(Self(child))
    }

    /// For when every rank has ended.
    pub fn dismiss(mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// The shepherd's own `main`.
pub fn serve(master: MasterFlag) -> Result<u8> {
    // A signal to every process of a task is not meant for this one.
    SigSet::all().thread_block()?;
    let Config { ranks, reconnect_timeout } =
        serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let release_all = async {
        let mut backoff = Backoff::default();
        let client = loop {
            match master.connect().await {
                Ok(client) => break client,
                Err(_) => backoff.pause().await,
            }
        };
        let reconnection = || Reconnection::new(None, WaitNotice::default());
        let releases = ranks.into_iter().map(|rank| rank.release(client.clone(), reconnection()));
        releases.collect::<JoinSet<()>>().join_all().await;
        0
    };
    block_on(async { Ok(timeout(reconnect_timeout.unwrap_or(MAX_DURATION), release_all).await?) })
}
