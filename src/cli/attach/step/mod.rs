//! A step: several commands, its ranks, that run at once in the tasks of a job.
//!
//! A rank survives a broken connection, because its executor cannot tell a client that was killed
//! from a daemon that restarts. So the ranks of a killed client are ended by its `shepherd`.

mod lease;
mod rank;
mod reconnection;
mod running_tasks;
pub mod shepherd;

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, timeout_at},
};
use tokio_stream::{Stream, StreamExt};
use uuid::Uuid;

pub use self::{
    lease::Lease,
    running_tasks::{RunningTask, connect, running_tasks, tasks_running_now},
};
use self::{
    rank::{RankAddress, RankClient},
    reconnection::{Reconnection, WaitNotice},
    shepherd::Shepherd,
};
use super::{signals::Signals, stdin};
use crate::{
    cli::{
        client::Client,
        exit::code_of_command,
        output::{lines::LineFlags, print::say, tty},
    },
    rpc::{Address, pb, tunnel::MAX_RANK_SIGNALS},
};

/// Each rank takes one of the 2,048 streams that its user may have open to the master.
pub const MAX_RANKS: usize = 2000;
/// How long a rank and its client wait for each other, since either may be gone for good. It is
/// longer than a daemon's restart, and than the election of a new master.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// The rest of a rank's signals are kept for those that end it.
const MAX_USER_SIGNALS: usize = 1000;

pub struct Step {
    pub client: Client,
    /// Where `client` is connected.
    pub master: Address,
    /// A rank's number is its place in here.
    pub ranks: Vec<Rank>,
    /// Print whole lines, each behind its rank's number.
    pub label: bool,
    /// The streams of the first rank are a terminal.
    pub has_terminal: bool,
    pub ending: Ending,
}

/// What happens when a rank ends.
#[derive(Default)]
pub struct Ending {
    pub kills_on_bad_exit: bool,
    /// The other ranks are killed this long after the first has ended.
    pub wait: Option<Duration>,
    pub report: Option<Report>,
}

/// Gets the number of each rank that ends.
pub type Report = Box<dyn Fn(usize, &pb::ExecEnd)>;

pub struct Rank {
    pub task: RunningTask,
    pub start: pb::ExecStart,
}

impl Rank {
    fn reconnect_timeout(&self) -> Option<Duration> {
        (!self.task.ends_with_client).then_some(RECONNECT_TIMEOUT)
    }
}

impl Step {
    /// Passes this process's input and signals to every rank, and prints their output. Returns the
    /// highest exit code. After an error, the ranks are killed.
    pub async fn run(self) -> Result<u8> {
        ensure!(self.ranks.len() <= MAX_RANKS, "a step may have {MAX_RANKS} ranks");
        let all_time_out = self.ranks.iter().all(|rank| rank.reconnect_timeout().is_some());
        let address_of = |rank: &Rank| RankAddress {
            task: rank.task.id,
            attempt: rank.task.attempt,
            id: Uuid::new_v4(),
        };
        let addresses: Vec<RankAddress> = self.ranks.iter().map(address_of).collect();
        let longest_timeout = all_time_out.then_some(RECONNECT_TIMEOUT);
        let shepherd = Shepherd::spawn(&self.master, addresses.clone(), longest_timeout)?;

        let _raw_mode = if self.has_terminal { tty::Raw::enter()? } else { None };
        let signals = watch::Sender::new(Vec::new());
        let notice = WaitNotice::default();
        let mut running = JoinSet::new();
        let mut inputs = Vec::new();
        for (number, (mut rank, address)) in self.ranks.into_iter().zip(addresses).enumerate() {
            let (input, chunks) = mpsc::channel(1);
            inputs.push(input);
            if self.has_terminal && number == 0 {
                rank.start.environment.push(tty::term_variable().0);
                rank.start.terminal = Some(tty::size().into());
            }
            let rank = RankClient {
                client: self.client.clone(),
                number,
                address,
                reconnection: Reconnection::new(rank.reconnect_timeout(), notice.clone()),
                start: Some(rank.start),
                signals: signals.subscribe(),
                lines: LineFlags { label: self.label, timestamps: false }.formatters(number),
            };
            running.spawn(rank.run(chunks));
        }
        let mut input_copier = JoinSet::new();
        input_copier.spawn(broadcast_input(stdin::chunks(self.has_terminal)?, inputs));
        tokio::select! {
            // Signals are caught before any rank starts.
            biased;
            interrupted = forward_signals(&signals) => interrupted,
            code = highest_code(running, self.ending, &signals) => {
                let code = code?;
                shepherd.dismiss();
                Ok(code)
            }
        }
    }
}

async fn highest_code(
    mut running: JoinSet<Result<(usize, pb::ExecEnd)>>,
    Ending { kills_on_bad_exit, wait, report }: Ending,
    signals: &watch::Sender<Vec<i32>>,
) -> Result<u8> {
    let mut highest = 0;
    let mut has_killed = false;
    let mut deadline = None;
    loop {
        let next = match deadline.filter(|_| !has_killed) {
            Some(deadline) => timeout_at(deadline, running.join_next()).await,
            None => Ok(running.join_next().await),
        };
        let Ok(next) = next else {
            (has_killed, highest) = (true, highest.max(128 + libc::SIGKILL as u8));
            say("berth: the first rank has ended, and the wait is over; killing the others");
            signals.send_modify(|signals| signals.push(libc::SIGKILL));
            continue;
        };
        let Some(ended) = next else { return Ok(highest) };
        let (number, end) = ended??;
        deadline = deadline.or(wait.map(|wait| Instant::now() + wait));
        report.iter().for_each(|report| report(number, &end));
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
        if !signals.send_if_modified(|signals| add_signal(signals, number)) {
            say(format_args!("warning: signal {number} is dropped: the step has had too many"));
        }
    }
}

/// Returns false if there is no room. The last place is for the SIGKILL of `--kill-on-bad-exit`.
fn add_signal(signals: &mut Vec<i32>, number: i32) -> bool {
    let is_users = [libc::SIGUSR1, libc::SIGUSR2].contains(&number);
    let has_room = signals.len() < if is_users { MAX_USER_SIGNALS } else { MAX_RANK_SIGNALS - 1 };
    signals.extend(has_room.then_some(number));
    has_room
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_has_had_many_signals_can_still_be_ended() {
        let mut signals = Vec::new();
        while add_signal(&mut signals, libc::SIGUSR1) {}
        assert!(add_signal(&mut signals, libc::SIGINT));
        while add_signal(&mut signals, libc::SIGTERM) {}
        assert!(signals.len() < MAX_RANK_SIGNALS);
    }
}
