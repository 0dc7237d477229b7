//! Watches a container until its last process is gone, and stops it when it is told to or its time
//! is up. Every deadline is an `Instant`, so a step of the wall clock moves none.

use std::{future::pending, io, os::fd::OwnedFd, sync::Arc, time::Duration};

use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    final_status::{self, LaunchFailure, Observations, OutOfMemory},
    output_capture::OutputCapture,
    status_updates::StatusUpdates,
    stdin_writer::PendingStdin,
    time_limit::TimeLimit,
};
use crate::{
    containerizer::{Channel, Container, MemoryWatch, Order, Report, Step},
    model::{Kill, Outcome, Reason, Stream, TaskState, Warning, units::format_duration},
    spool::ExecutorConfig,
    sys,
};

/// After the command ends, the processes that it has left get this long to exit by themselves, as
/// the `tee` of `exec > >(tee log)` does. Then they get SIGTERM.
const LEFTOVER_EXIT_TIMEOUT: Duration = Duration::from_millis(500);
/// From that SIGTERM to SIGKILL, unless the task's own grace period is shorter.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// A launch that has taken this long says what it waits for.
const SLOW_LAUNCH_DELAY: Duration = Duration::from_secs(1);
/// How long the last writes to an `--output` file may delay the task's final update.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

struct Supervisor<'a> {
    config: &'a ExecutorConfig,
    updates: &'a StatusUpdates,
    output: &'a Arc<OutputCapture>,
    observed: Observations,
    /// The command's stdout and stderr, until their capture starts.
    pipes: Option<[OwnedFd; 2]>,
    /// For a task with a terminal, until init has sent that terminal.
    pending_stdin: Option<PendingStdin>,
    captures: JoinSet<io::Result<()>>,
    time: TimeLimit,
    /// When to send the `--warn` signal for a preemption.
    warn_at: Option<Instant>,
    /// What init is doing, until the command runs.
    step: Step,
    /// When to say what the launch waits for. `None` once that has been said, or the command runs.
    slow_launch_at: Option<Instant>,
    launch_timeout_at: Option<Instant>,
    stop_at: Option<Instant>,
    stop_workers_at: Option<Instant>,
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
    /// The reason for a TASK_KILLING that is held back, since it must not come before TASK_RUNNING.
    unannounced_stop: Option<Reason>,
}

/// What the agent can ask for while the task runs.
pub struct Orders {
    pub kills: mpsc::UnboundedReceiver<Kill>,
    /// It changes with each `berth update --time`.
    pub time_limit: watch::Receiver<Duration>,
}

/// With an `agent_channel`, the task is killed when that closes.
pub async fn supervise(
    config: &ExecutorConfig,
    container: Container,
    pending_stdin: PendingStdin,
    Orders { mut kills, mut time_limit }: Orders,
    agent_channel: Option<&Channel>,
    updates: &StatusUpdates,
    output: &Arc<OutputCapture>,
) -> io::Result<(TaskState, Outcome)> {
    let Container { init, channel, mut memory, stdin, output: pipes } = container;
    let init_exit = sys::async_fd(&init)?;
    let reports = sys::async_fd(&channel)?;
    let oom_eventfd = memory.oom_eventfd.take().map(sys::async_fd).transpose()?;
    let mut out_of_memory = Box::pin(until_out_of_memory(oom_eventfd, &memory));
    let mut agent_gone = Box::pin(until_closed(agent_channel));
    let mut task = Supervisor::new(config, updates, output, pipes);
    match stdin {
        _ if config.spec().terminal.is_some() => task.pending_stdin = Some(pending_stdin),
        Some(stdin) => pending_stdin.connect(stdin)?,
        None => drop(pending_stdin),
    }
    let mut is_channel_open = true;
    let mut is_killed = false;
    loop {
        let next_report = reports.async_io(Interest::READABLE, |_| channel.receive());
        let must_kill = tokio::select! {
            biased;
            report = next_report, if is_channel_open => {
                match report? {
                    Some((report, file)) => task.on_report(report, file)?,
                    None => is_channel_open = false,
                }
                false
            }
            _ = init_exit.readable(), if !is_channel_open => break,
            Some(kill) = kills.recv() => {
                task.stop(kill.reason, kill.grace.unwrap_or(config.spec().grace));
                false
            }
            Ok(()) = time_limit.changed() => {
                if task.observed.stop_reason.is_none() {
                    task.time.change(*time_limit.borrow());
                }
                false
            }
            () = until_deadline(&mut task.time.warn_at) => {
                task.time.on_warned();
                task.warn_at = Some(Instant::now());
                false
            }
            () = until_deadline(&mut task.warn_at) => {
                if let Some(Warning { signal, .. }) = config.spec().warning {
                    channel.send(&Order::Signal { signal, to_everyone: false }, None).ok();
                }
                false
            }
            () = until_deadline(&mut task.time.expire_at) => {
                task.stop(Reason::TimeLimit, config.spec().grace);
                false
            }
            () = until_deadline(&mut task.slow_launch_at) => {
                task.announce_step();
                false
            }
            () = until_deadline(&mut task.launch_timeout_at) => {
                task.on_launch_timeout();
                true
            }
            // Sending an order fails only if init has exited already.
            () = until_deadline(&mut task.stop_at) => {
                channel.send(&Order::Stop, None).ok();
                false
            }
            () = until_deadline(&mut task.stop_workers_at) => {
                channel.send(&Order::StopWorkers, None).ok();
                false
            }
            () = until_deadline(&mut task.terminate_at) => {
                channel.send(&Order::Terminate, None).ok();
                false
            }
            () = until_deadline(&mut task.kill_at) => true,
            result = &mut out_of_memory, if !is_killed => result.map(|()| true)?,
            () = &mut agent_gone, if !is_killed => true,
        };
        if must_kill {
            init.kill()?;
            is_killed = true;
        }
    }
    let init_signal = init.reap()?;
    if task.observed.has_run && task.observed.exit_code.is_none() {
        task.observed.signal = task.observed.signal.or(init_signal);
    }
    if memory.has_killed()? {
        let limit_mib = config.plan.memory_limit;
        let peak_bytes = config.plan.cgroups.peak_memory_bytes();
        task.observed.out_of_memory = Some(OutOfMemory { limit_mib, peak_bytes });
    }
    Ok(task.finish().await)
}

impl<'a> Supervisor<'a> {
    fn new(
        config: &'a ExecutorConfig,
        updates: &'a StatusUpdates,
        output: &'a Arc<OutputCapture>,
        pipes: [OwnedFd; 2],
    ) -> Self {
        Self {
            config,
            updates,
            output,
            observed: Observations::default(),
            pipes: Some(pipes),
            pending_stdin: None,
            captures: JoinSet::new(),
            time: TimeLimit::new(config.spec()),
            warn_at: None,
            step: Step::Cgroups,
            slow_launch_at: Some(Instant::now() + SLOW_LAUNCH_DELAY),
            launch_timeout_at: Some(Instant::now() + config.launch_timeout),
            stop_at: None,
            stop_workers_at: None,
            terminate_at: None,
            kill_at: None,
            unannounced_stop: None,
        }
    }

    fn on_report(&mut self, report: Report, file: Option<OwnedFd>) -> io::Result<()> {
        match report {
            Report::Pipe => {}
            Report::Step(step) => {
                self.step = step;
                if self.slow_launch_at.is_none() {
                    self.announce_step();
                }
            }
            Report::Terminal => {
                if let (Some(terminal), Some(pending_stdin), Some([stdout, _])) =
                    (file, self.pending_stdin.take(), &mut self.pipes)
                {
                    pending_stdin.connect(terminal.try_clone()?)?;
                    *stdout = terminal;
                }
            }
            // The `--error` file comes second, and takes standard error over.
            Report::OutputFile => self.output.set_file(&Stream::BOTH, file),
            Report::ErrorFile => self.output.set_file(&[Stream::Stderr], file),
            // The launch has timed out, and init is being killed.
            Report::Running if self.observed.launch_failure.is_some() => {}
            Report::Running => {
                self.launch_timeout_at = None;
                if self.slow_launch_at.take().is_none() {
                    self.output.set_wait(None);
                }
                self.observed.has_run = true;
                if self.observed.stop_reason.is_none() {
                    self.time.start();
                }
                self.updates.publish(TaskState::Running, Outcome::default());
                self.announce_stop();
                self.start_capture();
            }
            Report::LaunchFailed { message, exit_code } => {
                let is_hosts_fault = matches!(self.step, Step::Cgroups);
                self.observed.launch_failure =
                    Some(LaunchFailure { message, exit_code, is_hosts_fault });
            }
            Report::Exited { code } => self.on_command_ended(Some(code), None),
            Report::Signalled { signal } => self.on_command_ended(None, Some(signal)),
        }
        Ok(())
    }

    fn announce_step(&self) {
        self.output.set_wait(Some(&format!("waiting for {}", self.step)));
    }

    fn on_launch_timeout(&mut self) {
        let message = format!(
            "the launch has waited {} for {}\n  help: see whether a file server has stopped answering",
            format_duration(self.config.launch_timeout),
            self.step
        );
        self.observed.launch_failure = Some(LaunchFailure::new(message));
    }

    /// Called once the command runs. By then init has sent the `--output` file, so that file gets
    /// all the output.
    fn start_capture(&mut self) {
        for (stream, pipe) in Stream::BOTH.into_iter().zip(self.pipes.take().into_iter().flatten())
        {
            self.captures.spawn(self.output.clone().capture(stream, pipe));
        }
    }

    fn stop(&mut self, reason: Reason, grace: Duration) {
        let now = Instant::now();
        let has_ended = self.observed.exit_code.is_some() || self.observed.signal.is_some();
        let is_first = !has_ended && self.observed.stop_reason.is_none();
        // A command that is warned of a preemption gets some time for that before SIGTERM.
        let warning = self.config.spec().warning.filter(|_| reason.is_eviction());
        let delay = warning.map_or(Duration::ZERO, |warning| warning.before.min(grace / 2));
        if is_first {
            self.observed.stop_reason = Some(reason);
            // An idle task whose job is over just finishes.
            self.unannounced_stop = Some(reason).filter(|_| reason != Reason::AllocationEnded);
            self.time.cancel();
            self.warn_at = self.warn_at.or(warning.map(|_| now));
        }
        if is_first || self.stop_at.is_some() {
            bring_forward(&mut self.stop_at, now + delay);
        }
        bring_forward(&mut self.stop_workers_at, now + delay + (grace - delay) / 2);
        if self.observed.has_run {
            self.announce_stop();
        }
        // A command that has not started gets no grace: its launch may be stuck on a file server.
        self.kill_within(if self.observed.has_run { grace } else { Duration::ZERO });
    }

    fn announce_stop(&mut self) {
        if let Some(reason) = self.unannounced_stop.take() {
            self.updates
                .publish(TaskState::Killing, final_status::stop_outcome(reason, self.time.limit));
        }
    }

    fn on_command_ended(&mut self, exit_code: Option<i32>, signal: Option<i32>) {
        let grace = self.config.spec().grace;
        // A command may answer its warning by saving its work and giving up, or may die of it.
        if self.time.is_warned() && exit_code != Some(0) && self.observed.stop_reason.is_none() {
            self.observed.has_ended_on_warning = true;
            self.stop(Reason::TimeLimit, grace);
        }
        self.observed.exit_code = exit_code;
        self.observed.signal = signal;
        self.time.cancel();
        if self.observed.stop_reason.is_none() {
            self.terminate_at = Some(Instant::now() + LEFTOVER_EXIT_TIMEOUT);
            self.kill_within(LEFTOVER_EXIT_TIMEOUT + LEFTOVER_GRACE.min(grace));
        } else if self.stop_at.is_some() {
            // The processes that are left keep the whole grace period.
            self.stop_at = Some(Instant::now());
        }
    }

    fn kill_within(&mut self, delay: Duration) {
        bring_forward(&mut self.kill_at, Instant::now() + delay);
    }

    async fn finish(mut self) -> (TaskState, Outcome) {
        self.start_capture();
        self.output.on_container_ended();
        let drained: io::Result<()> =
            match timeout(OUTPUT_DRAIN_TIMEOUT, self.captures.join_all()).await {
                Ok(captures) => captures.into_iter().collect(),
                Err(_) => Err(io::Error::other("a write does not return")),
            };
        let has_run = self.observed.has_run;
        let (state, mut outcome) = final_status::decide(self.observed, self.time.limit);
        if state == TaskState::Failed {
            outcome.last_lines = self.output.last_lines();
        }
        let why_not_launched = outcome.message.as_deref().filter(|_| !has_run);
        let why = final_status::why_ended_by_berth(&outcome).or(why_not_launched);
        if let Some((reason, why)) = outcome.reason.zip(why)
            && drained.is_ok()
        {
            let line = format!("{state} ({reason}): {why}");
            timeout(OUTPUT_DRAIN_TIMEOUT, self.output.write_last_line(&line)).await.ok();
        }
        let problem =
            drained.err().map(|e| e.to_string()).or(self.output.output_file_error().cloned());
        if let Some(problem) = problem {
            let before = outcome.message.map(|message| message + "; ").unwrap_or_default();
            outcome.message = Some(format!("{before}some output could not be written: {problem}"));
        }
        (state, outcome)
    }
}

fn bring_forward(deadline: &mut Option<Instant>, at: Instant) {
    *deadline = Some(deadline.map_or(at, |earlier| earlier.min(at)));
}

/// Waits for the deadline, if there is one, and clears it.
async fn until_deadline(deadline: &mut Option<Instant>) {
    match *deadline {
        Some(at) => sleep_until(at).await,
        None => pending().await,
    }
    *deadline = None;
}

async fn until_out_of_memory(
    oom_eventfd: Option<AsyncFd<OwnedFd>>,
    memory: &MemoryWatch,
) -> io::Result<()> {
    let Some(oom_eventfd) = oom_eventfd else { return pending().await };
    loop {
        oom_eventfd
            .async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut [0; 8])?))
            .await?;
        // Under cgroup v1, the event comes before the OOM killer has chosen a process, which may be
        // another task's. No event follows its choice, so poll the count of kills for 4 seconds.
        for step in 0..12 {
            if memory.has_killed()? {
                return Ok(());
            }
            sleep(Duration::from_millis(1 << step)).await;
        }
    }
}

/// Waits until `channel` closes, or for ever if there is none. Nothing may be sent on it.
pub async fn until_closed(channel: Option<&Channel>) {
    let Some(channel) = channel else { return pending().await };
    if let Ok(watched) = sys::async_fd(channel) {
        watched.readable().await.ok();
    }
}
