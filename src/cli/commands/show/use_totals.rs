//! What a job's attempts have used, beside what it asked for.

use std::time::Duration;

use jiff::Timestamp;

use crate::{
    cli::output::json::{Attempt, JobDetail},
    model::{CPUS, GPUS, MEM, Quantities, Scalar, units::format_duration},
    rpc::{decode_duration, non_empty},
};

fn attempts(detail: &JobDetail) -> impl Iterator<Item = &Attempt> {
    detail.tasks.iter().flat_map(|task| &task.attempts)
}

fn seconds(attempt: &Attempt) -> f64 {
    let end = attempt.ended.map_or_else(Timestamp::now, |ended| ended.0);
    end.duration_since(attempt.placed.0).as_secs_f64().max(0.001)
}

fn duration(seconds: f64) -> String {
    format_duration(Duration::from_secs(seconds.round() as u64))
}

/// The sum of `amount` over the attempts for which it is known, divided by their seconds.
fn per_second(detail: &JobDetail, amount: impl Fn(&Attempt) -> Option<f64>) -> Option<f64> {
    let known = attempts(detail).filter_map(|attempt| Some((amount(attempt)?, seconds(attempt))));
    let (sum, time) = known.reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
    Some(sum / time)
}

/// For one task: the means and the peaks, such as `1.8 of 4 cpus; memory 3210M of 8192M`.
pub fn beside_request(detail: &JobDetail, asked: &Quantities) -> Option<String> {
    let of_memory =
        Some(asked.get(MEM)).filter(|mib| *mib > Scalar::ZERO).map(|mib| format!(" of {mib}M"));
    let of_time =
        detail.job.time_limit_ms.map(|ms| format!(" of {}", format_duration(decode_duration(ms))));
    let peak = |mib: fn(&Attempt) -> Option<u64>| attempts(detail).filter_map(mib).max();
    let busy =
        |attempt: &Attempt| Some(f64::from(attempt.usage.mean_gpu_utilization?) * seconds(attempt));
    let parts = [
        per_second(detail, |a| a.usage.cpu_seconds)
            .map(|cpus| format!("{cpus:.1} of {} cpus", asked.get(CPUS))),
        peak(|a| a.usage.peak_memory_mib)
            .map(|mib| format!("memory {mib}M{}", of_memory.unwrap_or_default())),
        per_second(detail, busy).map(|percent| format!("GPUs {percent:.0}% busy")),
        peak(|a| a.usage.peak_gpu_memory_mib).map(|mib| format!("GPU memory {mib}M")),
        attempts(detail)
            .map(seconds)
            .reduce(f64::max)
            .map(|longest| format!("time {}{}", duration(longest), of_time.unwrap_or_default())),
    ];
    non_empty(parts.into_iter().flatten().collect::<Vec<_>>().join("; "))
}

/// `None` unless there have been several attempts.
pub fn sums(detail: &JobDetail, asked: &Quantities) -> Option<String> {
    let count = Some(attempts(detail).count()).filter(|&count| count > 1)?;
    let total: f64 = attempts(detail).map(seconds).sum();
    let gpu_hours = asked.get(GPUS).thousandths() as f64 / 1000.0 * total / 3600.0;
    let gpu_hours =
        if gpu_hours > 0.0 { format!(", {gpu_hours:.2} GPU-hours") } else { String::new() };
    Some(format!("{count} attempts, {}{gpu_hours}", duration(total)))
}
