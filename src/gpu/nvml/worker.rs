//! Keeps the NVML child of one GPU running, and restarts it when it fails.

use std::time::Duration;

use tokio::{
    sync::{mpsc::UnboundedSender, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use super::{
    Failure, HealthProblem, Readings,
    process::{NvmlProcess, no_answer},
    protocol::{Mode, Report},
    timeouts::{MAX_RETRY_DELAY, MIN_RETRY_DELAY},
};
use crate::gpu::Config;

/// How often a GPU is reopened while it is [`HealthProblem::UnfitUntilReopened`].
const REOPEN_INTERVAL: Duration = Duration::from_secs(10);

/// Carries a worker's id, and a report from its child.
pub type Reports = UnboundedSender<(u64, Report)>;

/// Dropping it kills the child.
pub struct Worker {
    /// Distinguishes its reports from those of an earlier worker for the same GPU.
    pub id: u64,
    sample_requests: watch::Sender<()>,
    _task: JoinSet<()>,
}

impl Worker {
    pub fn start(id: u64, config: &Config, minor: u32, reports: &Reports) -> Self {
        let (sample_requests, requests) = watch::channel(());
        let task =
            RestartLoop { id, config: config.clone(), minor, requests, reports: reports.clone() };
        Self { id, sample_requests, _task: JoinSet::from_iter([task.run()]) }
    }

    /// Once the GPU is open, the answer is `Report::Sampled` or `Report::Failed`.
    pub fn request_sample(&self) {
        self.sample_requests.send_replace(());
    }
}

struct RestartLoop {
    id: u64,
    config: Config,
    minor: u32,
    requests: watch::Receiver<()>,
    reports: Reports,
}

impl RestartLoop {
    async fn run(mut self) {
        let mut delay = MIN_RETRY_DELAY;
        loop {
            let started = Instant::now();
            match NvmlProcess::spawn(&self.config, Mode::Watch { minor: self.minor }) {
                Ok(mut process) => {
                    let ended = self.relay(&mut process).await;
                    if let Err(failure) = &ended {
                        self.report(Report::Failed(failure.clone()));
                    }
                    process.kill_and_wait().await;
                    if ended.is_ok() {
                        continue;
                    }
                }
                Err(failure) => self.report(Report::Failed(failure)),
            }
            if started.elapsed() > MAX_RETRY_DELAY {
                delay = MIN_RETRY_DELAY;
            }
            sleep(delay).await;
            delay = MAX_RETRY_DELAY.min(delay * 2);
        }
    }

    fn report(&self, report: Report) {
        self.reports.send((self.id, report)).ok();
    }

    /// Passes requests to the child and its reports to the supervisor, until the child must be
    /// replaced. Returns `Ok` if the next one should start with no delay.
    ///
    /// Opening has no deadline here, because killing a child whose GPU is slow to wake would only
    /// restart the wait.
    async fn relay(&mut self, process: &mut NvmlProcess) -> Result<(), Failure> {
        let timeout = self.config.nvml_timeout;
        let started = Instant::now();
        let mut sample_deadline = None;
        self.requests.mark_unchanged();
        loop {
            let deadline = sample_deadline.unwrap_or_else(Instant::now);
            tokio::select! {
                biased;
                report = process.next_report() => {
                    let report = report?;
                    let mut must_reopen = false;
                    if let Report::Sampled(readings) = &report {
                        sample_deadline = None;
                        must_reopen = needs_reopening(readings)?;
                    }
                    self.report(report);
                    if must_reopen && started.elapsed() > REOPEN_INTERVAL {
                        return Ok(());
                    }
                }
                Ok(()) = self.requests.changed() => {
                    process.request_sample().await?;
                    sample_deadline = Some(Instant::now() + timeout);
                }
                () = sleep_until(deadline), if sample_deadline.is_some() => {
                    return Err(no_answer(timeout));
                }
            }
        }
    }
}

/// Whether only a new child could see the GPU recover. Fails if the child has lost the driver.
fn needs_reopening(readings: &Readings) -> Result<bool, Failure> {
    let mut must_reopen = false;
    for problem in readings.values().flat_map(|reading| &reading.problem) {
        match problem {
            HealthProblem::Driver(cause) => return Err(Failure::Driver(cause.clone())),
            HealthProblem::UnfitUntilReopened(_) => must_reopen = true,
            HealthProblem::Fault(_) | HealthProblem::Unfit(_) => {}
        }
    }
    Ok(must_reopen)
}
