//! Watches a container until its last process is gone.

use std::{future::pending, io, os::fd::OwnedFd, sync::Arc, time::Duration};

use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    input::Plug,
    outcome::{self, Facts, OutOfMemory},
    output::Output,
    updates::Updates,
};
use crate::{
    containerizer::{Channel, Container, MemoryWatch, Order, Report},
    model::{Kill, Outcome, Reason, Stream, TaskState},
    spool::ExecutorConfig,
    sys,
};

/// After the command ends, what it left behind has this long to finish by itself, as the `tee` of
/// `exec > >(tee log)` does. Then it gets SIGTERM, and after `LEFTOVER_GRACE` SIGKILL.
const LEFTOVER_PATIENCE: Duration = Duration::from_millis(500);
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// The time limit counts from `execve`. A launch that is stuck gets this, if it is longer.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(60);
/// For the last writes to an `--output` file.
const DRAIN_PATIENCE: Duration = Duration::from_secs(30);

struct Supervisor<'a> {
    brief: &'a ExecutorConfig,
    updates: &'a Updates,
    output: &'a Arc<Output>,
    facts: Facts,
    pipes: Option<[OwnedFd; 2]>,
    /// Until the terminal comes, if there is to be one.
    plug: Option<Plug>,
    captures: JoinSet<io::Result<()>>,
    time_limit_at: Option<Instant>,
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
    /// Announced once it is known whether the command started, to keep the updates in order.
    unannounced_stop: Option<Reason>,
}

pub async fn supervise(
    brief: &ExecutorConfig,
    container: Container,
    plug: Plug,
    mut kills: mpsc::UnboundedReceiver<Kill>,
    leash: Option<&Channel>,
    updates: &Updates,
    output: &Arc<Output>,
) -> io::Result<(TaskState, Outcome)> {
    let Container { init, channel, mut memory, stdin, output: pipes } = container;
    let (init_exit, reports) = (sys::watch(&init)?, sys::watch(&channel)?);
    let alarm = memory.alarm.take().map(sys::watch).transpose()?;
    let mut out_of_memory = Box::pin(until_out_of_memory(alarm, &memory));
    let mut agent_gone = Box::pin(until_closed(leash));
    let mut task = Supervisor::new(brief, updates, output, pipes);
    match stdin {
        _ if brief.plan.process.terminal.is_some() => task.plug = Some(plug),
        Some(stdin) => plug.connect(stdin)?,
        None => drop(plug),
    }
    let (mut is_channel_open, mut is_killed) = (true, false);
    loop {
        let next_report = reports.async_io(Interest::READABLE, |_| channel.receive());
        let must_kill = tokio::select! {
            biased;
            report = next_report, if is_channel_open => {
                match report? {
                    Some((report, file)) => task.hear(report, file)?,
                    None => is_channel_open = false,
                }
                false
            }
            _ = init_exit.readable(), if !is_channel_open => break,
            Some(kill) = kills.recv() => {
                task.stop(kill.reason, kill.grace.unwrap_or(brief.grace));
                false
            }
            () = when(&mut task.time_limit_at) => {
                task.stop(Reason::TimeLimit, brief.grace);
                false
            }
            () = when(&mut task.terminate_at) => {
                // This fails only if init has gone, which is what we want of it.
                channel.send(&Order::Terminate, None).ok();
                false
            }
            () = when(&mut task.kill_at) => true,
            result = &mut out_of_memory, if !is_killed => result.map(|()| true)?,
            () = &mut agent_gone, if !is_killed => true,
        };
        if must_kill {
            init.kill()?;
            is_killed = true;
        }
    }
    let init_signal = init.reap()?;
    if task.facts.has_run && task.facts.exit_code.is_none() {
        task.facts.signal = task.facts.signal.or(init_signal);
    }
    if memory.has_killed()? {
        let (limit_mib, peak_bytes) =
            (brief.plan.memory_limit, brief.plan.cgroups.peak_memory_bytes());
        task.facts.out_of_memory = Some(OutOfMemory { limit_mib, peak_bytes });
    }
    Ok(task.conclude().await)
}

impl<'a> Supervisor<'a> {
    fn new(
        brief: &'a ExecutorConfig,
        updates: &'a Updates,
        output: &'a Arc<Output>,
        pipes: [OwnedFd; 2],
    ) -> Self {
        Self {
            brief,
            updates,
            output,
            facts: Facts::default(),
            pipes: Some(pipes),
            plug: None,
            captures: JoinSet::new(),
            time_limit_at: brief
                .time_limit
                .map(|limit| Instant::now() + limit.max(LAUNCH_PATIENCE)),
            terminate_at: None,
            kill_at: None,
            unannounced_stop: None,
        }
    }

    fn hear(&mut self, report: Report, file: Option<OwnedFd>) -> io::Result<()> {
        match report {
            Report::Fenced | Report::Pipe => {}
            Report::Terminal => {
                if let (Some(terminal), Some(plug), Some([stdout, _])) =
                    (file, self.plug.take(), &mut self.pipes)
                {
                    plug.connect(terminal.try_clone()?)?;
                    *stdout = terminal;
                }
            }
            Report::OutputFile => file.into_iter().for_each(|file| self.output.copy_to(file)),
            Report::Running => {
                self.facts.has_run = true;
                self.time_limit_at = self
                    .time_limit_at
                    .and(self.brief.time_limit)
                    .map(|limit| Instant::now() + limit);
                self.updates.publish(TaskState::Running, Outcome::default());
                self.announce_stop();
                self.start_capture();
            }
            Report::LaunchFailed { message, exit_code } => {
                self.facts.launch_failure = Some((message, exit_code));
            }
            Report::Exited { code } => {
                self.facts.exit_code = Some(code);
                self.clear_leftovers();
            }
            Report::Signalled { signal } => {
                self.facts.signal = Some(signal);
                self.clear_leftovers();
            }
        }
        Ok(())
    }

    /// Not before the command runs, so that the `--output` file misses nothing.
    fn start_capture(&mut self) {
        for (stream, pipe) in Stream::BOTH.into_iter().zip(self.pipes.take().into_iter().flatten())
        {
            self.captures.spawn(self.output.clone().capture(stream, pipe));
        }
    }

    fn stop(&mut self, reason: Reason, grace: Duration) {
        let has_ended = self.facts.exit_code.is_some() || self.facts.signal.is_some();
        if !has_ended && self.facts.stopped_for.is_none() {
            self.facts.stopped_for = Some(reason);
            self.unannounced_stop = Some(reason);
            (self.time_limit_at, self.terminate_at) = (None, Some(Instant::now()));
        }
        if self.facts.has_run {
            self.announce_stop();
        }
        // A launch may be stuck on a file server, and has nothing to save.
        self.kill_within(if self.facts.has_run { grace } else { Duration::ZERO });
    }

    fn announce_stop(&mut self) {
        if let Some(reason) = self.unannounced_stop.take() {
            self.updates
                .publish(TaskState::Killing, outcome::stopping(reason, self.brief.time_limit));
        }
    }

    /// When the task is being stopped, they have had SIGTERM and get the whole grace period.
    fn clear_leftovers(&mut self) {
        if self.facts.stopped_for.is_none() {
            self.terminate_at = Some(Instant::now() + LEFTOVER_PATIENCE);
            self.kill_within(LEFTOVER_PATIENCE + LEFTOVER_GRACE.min(self.brief.grace));
        }
    }

    fn kill_within(&mut self, patience: Duration) {
        let at = Instant::now() + patience;
        self.kill_at = Some(self.kill_at.map_or(at, |earlier| earlier.min(at)));
    }

    async fn conclude(mut self) -> (TaskState, Outcome) {
        self.start_capture();
        self.output.container_ended();
        let drained: io::Result<()> = match timeout(DRAIN_PATIENCE, self.captures.join_all()).await
        {
            Ok(captures) => captures.into_iter().collect(),
            Err(_) => Err(io::Error::other("a write does not return")),
        };
        let (state, mut outcome) = outcome::judge(self.facts, self.brief.time_limit);
        let problem = drained.err().map(|e| e.to_string()).or(self.output.copy_error().cloned());
        if let Some(problem) = problem {
            let before = outcome.message.map(|message| message + "; ").unwrap_or_default();
            outcome.message = Some(format!("{before}some output could not be written: {problem}"));
        }
        (state, outcome)
    }
}

/// Waits for the deadline, if there is one, and clears it.
async fn when(deadline: &mut Option<Instant>) {
    match *deadline {
        Some(at) => sleep_until(at).await,
        None => pending().await,
    }
    *deadline = None;
}

async fn until_out_of_memory(
    alarm: Option<AsyncFd<OwnedFd>>,
    memory: &MemoryWatch,
) -> io::Result<()> {
    let Some(alarm) = alarm else { return pending().await };
    loop {
        alarm.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut [0; 8])?)).await?;
        // The alarm rings before the victim is chosen, and also when the victim will be another
        // task's. No event follows the choice, so look at the count for a few seconds.
        for step in 0..12 {
            if memory.has_killed()? {
                return Ok(());
            }
            sleep(Duration::from_millis(1 << step)).await;
        }
    }
}

/// For a channel on which nothing more is sent.
pub async fn until_closed(channel: Option<&Channel>) {
    let Some(channel) = channel else { return pending().await };
    if let Ok(watched) = sys::watch(channel) {
        watched.readable().await.ok();
    }
}
