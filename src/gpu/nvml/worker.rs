//! Keeps the child of one GPU running, and starts it again when it fails.

use std::time::Duration;

use tokio::{
    sync::{mpsc::UnboundedSender, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use super::{
    FIRST_RETRY_PAUSE, Failure, HealthProblem, LONGEST_RETRY_PAUSE,
    process::{Job, NvmlProcess, Report, no_answer},
};
use crate::gpu::Config;

/// How often a GPU is reopened while it has a trouble that only a new child can see pass.
const REOPEN_INTERVAL: Duration = Duration::from_secs(10);

/// The worker's id, and what its child has said.
pub type Reports = UnboundedSender<(u64, Report)>;

/// Its child is killed when this is dropped.
pub struct Worker {
    /// Tells its reports from those of an earlier worker for the same GPU.
    pub id: u64,
    surveys: watch::Sender<()>,
    _task: JoinSet<()>,
}

impl Worker {
    pub fn start(id: u64, config: &Config, minor: u32, reports: &Reports) -> Self {
        let (surveys, requests) = watch::channel(());
        let task = Task { id, config: config.clone(), minor, requests, reports: reports.clone() };
        Self { id, surveys, _task: JoinSet::from_iter([task.run()]) }
    }

    /// Once the GPU is open, this is answered by `Surveyed` or `Failed`.
    pub fn survey(&self) {
        self.surveys.send_replace(());
    }
}

struct Task {
    id: u64,
    config: Config,
    minor: u32,
    requests: watch::Receiver<()>,
    reports: Reports,
}

impl Task {
    async fn run(mut self) {
        let mut pause = FIRST_RETRY_PAUSE;
        loop {
            let began = Instant::now();
            match NvmlProcess::spawn(&self.config, Job::Watch { minor: self.minor }) {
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
            if began.elapsed() > LONGEST_RETRY_PAUSE {
                pause = FIRST_RETRY_PAUSE;
            }
            sleep(pause).await;
            pause = LONGEST_RETRY_PAUSE.min(pause * 2);
        }
    }

    fn report(&self, report: Report) {
        self.reports.send((self.id, report)).ok();
    }

    /// `Ok` if the next child should start at once.
    ///
    /// Opening has no deadline here: to kill a child whose GPU is slow to wake would only begin the
    /// wait anew.
    async fn relay(&mut self, process: &mut NvmlProcess) -> Result<(), Failure> {
        let timeout = self.config.nvml_timeout;
        let began = Instant::now();
        let mut survey_deadline = None;
        self.requests.mark_unchanged();
        loop {
            let deadline = survey_deadline.unwrap_or_else(Instant::now);
            tokio::select! {
                biased;
                report = process.next_report() => {
                    let report = report?;
                    let mut must_reopen = false;
                    if let Report::Surveyed(readings) = &report {
                        survey_deadline = None;
                        for trouble in readings.values().flat_map(|reading| &reading.trouble) {
                            match trouble {
                                HealthProblem::Driver(cause) => return Err(Failure::Driver(cause.clone())),
                                HealthProblem::UnfitUntilReopened(_) => must_reopen = true,
                                HealthProblem::Fault(_) | HealthProblem::Unfit(_) => {}
                            }
                        }
                    }
                    self.report(report);
                    if must_reopen && began.elapsed() > REOPEN_INTERVAL {
                        return Ok(());
                    }
                }
                Ok(()) = self.requests.changed() => {
                    process.ask_for_survey().await?;
                    survey_deadline = Some(Instant::now() + timeout);
                }
                () = sleep_until(deadline), if survey_deadline.is_some() => {
                    return Err(no_answer(timeout));
                }
            }
        }
    }
}
