//! A lease: one rank that runs for as long as this process does. A task can so tell that its client
//! is gone, and is not misled by a daemon's restart.

use std::time::Duration;

use anyhow::Result;
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
};
use uuid::Uuid;

use super::{
    rank::{RankAddress, RankClient},
    reconnection::{Reconnection, WaitNotice},
    running_tasks::RunningTask,
    shepherd::Shepherd,
};
use crate::{
    cli::client::Client,
    rpc::{Address, pb},
};

/// How long the rank outlasts a client whose host is lost or cut off.
const TIMEOUT: Duration = Duration::from_secs(600);

/// The rank is killed if this is dropped, or if the process dies.
pub struct Lease {
    input: mpsc::Sender<pb::InputChunk>,
    rank: JoinHandle<Result<(usize, pb::ExecEnd)>>,
    shepherd: Shepherd,
}

impl Lease {
    pub fn start(
        client: Client,
        master: &Address,
        task: RunningTask,
        start: pb::ExecStart,
    ) -> Result<Self> {
        let address = RankAddress { task: task.id, attempt: task.attempt, id: Uuid::new_v4() };
        let shepherd = Shepherd::spawn(master, vec![address], Some(TIMEOUT))?;
        let (input, chunks) = mpsc::channel(1);
        let rank = RankClient {
            client,
            number: 0,
            address,
            start: Some(start),
            reconnection: Reconnection::new(Some(TIMEOUT), WaitNotice::default()),
            signals: watch::channel(Vec::new()).1,
            lines: None,
        };
        Ok(Self { input, rank: tokio::spawn(rank.run(chunks)), shepherd })
    }

    /// Gives the rank its only input, and waits for its end.
    pub async fn finish(self, data: Vec<u8>) -> Result<()> {
        // This fails if the rank has ended with its task.
        self.input
            .send(pb::InputChunk { data: data.into(), last: true, ..Default::default() })
            .await
            .ok();
        self.rank.await??;
        self.shepherd.dismiss();
        Ok(())
    }
}
