//! Times and durations as Slurm prints them. All are given in milliseconds.

use jiff::{Timestamp, tz::TimeZone};

pub fn timestamp(millis: i64) -> Option<String> {
    let time = TimeZone::system().to_datetime(Timestamp::from_millisecond(millis).ok()?);
    Some(time.strftime("%Y-%m-%dT%H:%M:%S").to_string())
}

pub fn timestamp_or(millis: Option<i64>, otherwise: &str) -> String {
    millis.and_then(timestamp).unwrap_or_else(|| otherwise.to_owned())
}

/// What `--long` prints first.
pub fn date_line() -> String {
    TimeZone::system().to_datetime(Timestamp::now()).strftime("%a %b %d %H:%M:%S %Y").to_string()
}

/// `[D-]HH:MM:SS`.
pub fn clock_time(millis: u64) -> String {
    let all = millis / 1000;
    let days = if all < 86_400 { String::new() } else { format!("{}-", all / 86_400) };
    format!("{days}{:02}:{:02}:{:02}", all / 3600 % 24, all / 60 % 60, all % 60)
}

/// The same without leading zeros, down to `M:SS`.
pub fn duration(millis: u64) -> String {
    let full = clock_time(millis);
    let shorter = full.strip_prefix("00:").unwrap_or(&full);
    shorter.strip_prefix('0').unwrap_or(shorter).to_owned()
}

pub fn limit(millis: Option<u64>, print: fn(u64) -> String) -> String {
    millis.map_or("UNLIMITED".to_owned(), print)
}
