//! Tries the driver from a new process every few seconds.
//!
//! After an upgrade with no reboot, a process that has loaded the old library works on, while every
//! new one fails. Tasks are new processes, so only a new process can tell whether they would start.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc::UnboundedSender},
    time::timeout,
};

use super::{
    FIRST_RETRY_PAUSE, Failure, LONGEST_RETRY_PAUSE,
    process::{Job, NvmlProcess, Probe, Report, no_answer},
};
use crate::gpu::Config;

/// An upgrade is noticed within this time, and that of one probe.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);

/// `probe_now` cuts the wait for the next probe short.
pub async fn run(
    config: Config,
    probe_now: Arc<Notify>,
    results: UnboundedSender<Result<Probe, Failure>>,
) {
    let mut retry_pause = FIRST_RETRY_PAUSE;
    let mut knows_all_gpus = false;
    loop {
        let mut process =
            NvmlProcess::spawn(&config, Job::Probe { may_open_gpus: !knows_all_gpus });
        let result = match &mut process {
            Ok(process) => answer(process, config.nvml_timeout).await,
            Err(failure) => Err(failure.clone()),
        };
        knows_all_gpus = result.as_ref().is_ok_and(|probe| probe.unidentified.is_empty());
        results.send(result).ok();
        if let Ok(process) = process {
            process.kill_and_wait().await;
        }
        let pause = if knows_all_gpus { PROBE_INTERVAL } else { retry_pause };
        retry_pause =
            if knows_all_gpus { FIRST_RETRY_PAUSE } else { LONGEST_RETRY_PAUSE.min(pause * 2) };
        timeout(pause, probe_now.notified()).await.ok();
    }
}

async fn answer(process: &mut NvmlProcess, patience: Duration) -> Result<Probe, Failure> {
    match timeout(patience, process.next_report()).await {
        Ok(Ok(Report::Probed(probe))) => Ok(probe),
        Ok(Err(failure)) => Err(failure),
        Ok(Ok(_)) | Err(_) => Err(no_answer(patience)),
    }
}
