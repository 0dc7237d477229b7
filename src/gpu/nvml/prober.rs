//! Tests the driver from a new process every few seconds.
//!
//! After a driver upgrade with no reboot, a process that has the old library loaded keeps working,
//! while every new one fails. Tasks are new processes, so only a new process can tell whether they
//! would start.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc::UnboundedSender},
    time::timeout,
};

use super::{
    Failure,
    process::{NvmlProcess, no_answer},
    protocol::{Mode, Probe, Report},
    timeouts::{MAX_RETRY_DELAY, MIN_RETRY_DELAY},
};
use crate::gpu::Config;

/// The time between probes while all is well. After a failure, the retry delays apply.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);

/// Probes for ever, and sends each result. `probe_now` starts the next probe early.
pub async fn run(
    config: Config,
    probe_now: Arc<Notify>,
    results: UnboundedSender<Result<Probe, Failure>>,
) {
    let mut retry_delay = MIN_RETRY_DELAY;
    let mut knows_all_gpus = false;
    loop {
        let mut process =
            NvmlProcess::spawn(&config, Mode::Probe { may_open_gpus: !knows_all_gpus });
        let result = match &mut process {
            Ok(process) => wait_for_result(process, config.nvml_timeout).await,
            Err(failure) => Err(failure.clone()),
        };
        knows_all_gpus = result.as_ref().is_ok_and(|probe| probe.unidentified.is_empty());
        results.send(result).ok();
        if let Ok(process) = process {
            process.kill_and_wait().await;
        }
        let delay;
        if knows_all_gpus {
            delay = PROBE_INTERVAL;
            retry_delay = MIN_RETRY_DELAY;
        } else {
            delay = retry_delay;
            retry_delay = MAX_RETRY_DELAY.min(retry_delay * 2);
        }
        timeout(delay, probe_now.notified()).await.ok();
    }
}

async fn wait_for_result(process: &mut NvmlProcess, limit: Duration) -> Result<Probe, Failure> {
    match timeout(limit, process.next_report()).await {
        Ok(Ok(Report::Probed(probe))) => Ok(probe),
        Ok(Err(failure)) => Err(failure),
        Ok(Ok(_)) | Err(_) => Err(no_answer(limit)),
    }
}
