//! How far a job has come, and when it should start or must end, in a few words.

use std::time::Duration;

use jiff::{Timestamp, tz::TimeZone};

use super::json;
use crate::model::{TaskCounts, units::format_duration};

/// Such as `36 done, 4 failed`. `None` for a job of one task, whose state says as much.
pub fn task_counts(job: &json::Job) -> Option<String> {
    let TaskCounts { waiting, running, finished, failed, killed } =
        job.task_counts.filter(|_| job.task_count > 1)?;
    let counts = [
        (finished, "done"),
        (failed, "failed"),
        (killed, "killed"),
        (running, "running"),
        (waiting, "waiting"),
    ];
    let parts = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, word)| format!("{count} {word}"));
    Some(parts.collect::<Vec<_>>().join(", "))
}

/// Such as `third in line, about 14:20`.
pub fn estimate(job: &json::Job) -> Option<String> {
    let waiting = job.waiting.as_ref()?;
    let place = waiting.position.map(|position| format!("{} in line", ordinal(position)));
    let start = waiting.expected_start.map(|start| format!("about {}", time_of_day(start.0)));
    let why_not = waiting.no_estimate.as_ref().map(|why| format!("no estimate: {why}"));
    let parts: Vec<String> = place.into_iter().chain(start.or(why_not)).collect();
    (!parts.is_empty()).then(|| parts.join(", "))
}

/// Such as `1h12m left`.
pub fn time_left(job: &json::Job) -> Option<String> {
    Some(format!("{} left", format_duration(whole_seconds(Timestamp::now(), job.deadline?.0))))
}

pub fn idle_time(job: &json::Job) -> Option<String> {
    let idle = format_duration(Duration::from_secs(job.idle_ms? / 1000));
    Some(format!("GPUs idle for {idle}: it may be ended for another job"))
}

/// Zero if `to` comes first.
pub fn whole_seconds(from: Timestamp, to: Timestamp) -> Duration {
    Duration::from_secs(to.duration_since(from).as_secs().try_into().unwrap_or(0))
}

fn ordinal(number: u32) -> String {
    match (number, number % 100, number % 10) {
        (1, ..) => "first".to_owned(),
        (2, ..) => "second".to_owned(),
        (3, ..) => "third".to_owned(),
        (_, 11..=13, _) | (.., 0 | 4..) => format!("{number}th"),
        (.., 1) => format!("{number}st"),
        (.., 2) => format!("{number}nd"),
        (.., 3) => format!("{number}rd"),
    }
}

/// With the date, unless that is today's.
fn time_of_day(time: Timestamp) -> String {
    let [today, then] = [Timestamp::now(), time].map(|time| TimeZone::system().to_datetime(time));
    then.strftime(if then.date() == today.date() { "%H:%M" } else { "%Y-%m-%d %H:%M" }).to_string()
}
