//! A step: several commands, its ranks, that run at once in the tasks of a job.
//!
//! A rank survives a broken connection, because its executor cannot tell a client that was killed
//! from a daemon that restarts. So the ranks of a killed client are ended by its `shepherd`.

mod rank;
mod running_tasks;
pub mod shepherd;

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    task::JoinSet,
};
use tokio_stream::{Stream, StreamExt};
use uuid::Uuid;

pub use self::running_tasks::{connect, is_inside, running_tasks};
use self::{
    rank::{RankAddress, RankClient},
    shepherd::Shepherd,
};
use super::{signals::Signals, stdin};
use crate::{
    cli::{
        client::Client,
        exit::code_of_command,
        output::{lines::LineFlags, print::say},
    },
    model::TaskId,
    rpc::{Address, pb},
};

/// Each rank takes one of the 2,048 streams that its user may have open to the master.
pub const MAX_RANKS: usize = 2000;
/// How long the ranks wait for a client outside their job, whose host may be gone for good. It is
/// longer than a daemon's restart, and than the election of a new master.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Step {
    pub client: Client,
    /// Where `client` is connected.
    pub master: Address,
    /// A rank's number is its place in here.
    pub ranks: Vec<Rank>,
    /// This process runs in the ranks' job, so they wait for it as long as their tasks run.
    pub is_inside_job: bool,
    /// Print whole lines, each behind its rank's number.
    pub label: bool,
    pub kills_on_bad_exit: bool,
}

pub struct Rank {
    pub task: TaskId,
    pub attempt: u32,
    pub start: pb::ExecStart,
}

impl Step {
    /// Passes this process's input and signals to every rank, and prints their output. Returns the
    /// highest exit code. After an error, the ranks are killed.
    pub async fn run(self) -> Result<u8> {
        ensure!(self.ranks.len() <= MAX_RANKS, "a step may have {MAX_RANKS} ranks");
        let reconnect_timeout = (!self.is_inside_job).then_some(RECONNECT_TIMEOUT);
        let address_of = |rank: &Rank| RankAddress {
            task: rank.task,
            attempt: rank.attempt,
            id: Uuid::new_v4(),
        };
        let addresses: Vec<RankAddress> = self.ranks.iter().map(address_of).collect();
        let shepherd = Shepherd::spawn(&self.master, addresses.clone(), reconnect_timeout)?;

        let signals = watch::Sender::new(Vec::new());
        let mut running = JoinSet::new();
        let mut inputs = Vec::new();
        for (number, (rank, address)) in self.ranks.into_iter().zip(addresses).enumerate() {
            let (input, chunks) = mpsc::channel(1);
            inputs.push(input);
            let rank = RankClient {
                client: self.client.clone(),
                number,
                address,
                start: Some(rank.start),
                reconnect_timeout,
                signals: signals.subscribe(),
                lines: LineFlags { label: self.label, timestamps: false }.formatters(number),
            };
            running.spawn(rank.run(chunks));
        }
        let mut input_copier = JoinSet::new();
        input_copier.spawn(broadcast_input(stdin::chunks(false)?, inputs));
        tokio::select! {
            // Signals are caught before any rank starts.
            biased;
            interrupted = forward_signals(&signals) => interrupted,
            code = highest_code(running, self.kills_on_bad_exit, &signals) => {
                let code = code?;
                shepherd.dismiss();
                Ok(code)
            }
        }
    }
}

async fn highest_code(
    mut running: JoinSet<Result<(usize, pb::ExecEnd)>>,
    kills_on_bad_exit: bool,
    signals: &watch::Sender<Vec<i32>>,
) -> Result<u8> {
    let mut highest = 0;
    let mut has_killed = false;
    while let Some(ended) = running.join_next().await {
        let (number, end) = ended??;
        if !end.error.is_empty() {
            say(format_args!("error: rank {number}: {}", end.error));
        }
        // The 137 of a rank that was killed here would hide the code of the one that failed.
        if has_killed && end.signal == Some(libc::SIGKILL) {
            continue;
        }
        highest = highest.max(code_of_command(&end));
        if kills_on_bad_exit && highest != 0 && !has_killed && !running.is_empty() {
            has_killed = true;
            say(format_args!("berth: rank {number} exited with {highest}; killing the others"));
            signals.send_modify(|signals| signals.push(libc::SIGKILL));
        }
    }
    Ok(highest)
}

/// Returns an exit code at the second Ctrl-C.
async fn forward_signals(signals: &watch::Sender<Vec<i32>>) -> Result<u8> {
    let mut ending = Signals::new(true)?;
    let mut user1 = signal(SignalKind::user_defined1())?;
    let mut user2 = signal(SignalKind::user_defined2())?;
    loop {
        let number = tokio::select! {
            number = ending.next() => number.into(),
            _ = user1.recv() => libc::SIGUSR1,
            _ = user2.recv() => libc::SIGUSR2,
        };
        if number == libc::SIGINT && signals.borrow().contains(&number) {
            return Ok(128 + libc::SIGINT as u8);
        }
        signals.send_modify(|signals| signals.push(number));
    }
}

/// Goes at the pace of the slowest rank that still takes input.
async fn broadcast_input(
    mut chunks: impl Stream<Item = pb::InputChunk> + Unpin,
    ranks: Vec<mpsc::Sender<pb::InputChunk>>,
) {
    let mut offset = 0;
    while ranks.iter().any(|rank| !rank.is_closed())
        && let Some(chunk) = chunks.next().await
    {
        for rank in &ranks {
            rank.send(pb::InputChunk { offset, ..chunk.clone() }).await.ok();
        }
        offset += chunk.data.len() as u64;
    }
}
