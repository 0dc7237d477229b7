//! Parsers for the values of job flags.

use std::{ffi::OsString, num::NonZeroU32, os::unix::ffi::OsStringExt, path::absolute};

use anyhow::{Context, Result, bail, ensure};
use jiff::{Timestamp, civil, tz::TimeZone};
use nix::sys::signal::Signal;

use crate::model::{
    ImageSource, JobId, NotifyOn, OsText, Resources, Scalar, Throttle, Time, Volume, Warning,
    units::{parse_duration, parse_size},
};

/// The amounts of `--resources`. Zeros are kept, because they override a job file's amounts.
pub type ResourceList = Vec<(String, Scalar)>;

pub fn gpus(text: &str) -> Result<Scalar> {
    let amount: Scalar = text.parse().ok().context("expected a whole number, such as 2")?;
    if amount.as_whole().is_none() {
        bail!("GPUs are granted whole; ask for part of one with --gpu-share or --mig");
    }
    Ok(amount)
}

pub fn share(text: &str) -> Result<Scalar> {
    let amount = positive(text)?;
    ensure!(amount < Scalar::ONE, "a share is less than 1; ask for whole GPUs with --gpus");
    Ok(amount)
}

pub fn count(text: &str) -> Result<NonZeroU32> {
    text.parse().ok().context("expected a whole number, of at least 1")
}

pub fn job_id(text: &str) -> Result<JobId> {
    text.trim().parse().ok().context("expected a job's id, such as 42")
}

pub fn positive(text: &str) -> Result<Scalar> {
    let amount: Scalar = text.parse()?;
    ensure!(amount > Scalar::ZERO, "it must be more than 0");
    Ok(amount)
}

pub fn memory(text: &str) -> Result<Scalar> {
    let size = parse_size(text)?;
    ensure!(size >= Scalar::ONE, "the least is 1M; leave the flag out for no limit");
    Ok(size)
}

pub fn resources(text: &str) -> Result<ResourceList> {
    let resources: Resources = text.parse()?;
    ensure!(
        resources.ports().next().is_none(),
        "a job can ask for scalars only; ask for `ports` with --ports"
    );
    if let Some((name, ..)) = resources.scalars().find(|(_, role, _)| role.queue().is_some()) {
        bail!("`{name}` has a role, which only an agent's resources can have");
    }
    Ok(resources.scalars().map(|(name, _, amount)| (name.to_owned(), amount)).collect())
}

pub fn tag(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub fn throttle(text: &str) -> Result<Throttle> {
    let (name, limit) = text.split_once('=').context("expected NAME=N, such as sweep=4")?;
    Ok(Throttle { name: name.to_owned(), limit: count(limit)? })
}

pub fn variable(text: OsString) -> Result<OsText> {
    Some(OsText(text.into_vec()))
        .filter(|entry| entry.as_variable().is_some())
        .context("expected NAME=value")
}

pub fn image(text: &str) -> Result<ImageSource> {
    let mut source = text.trim().parse()?;
    if let ImageSource::Layout { dir, .. } = &mut source {
        *dir = absolute(&dir)?;
    }
    ensure!(
        source.to_string().parse().as_ref() == Ok(&source),
        "the path of a layout or an archive must be UTF-8, with no `:` in it"
    );
    Ok(source)
}

pub fn volume(text: OsString) -> Result<Volume> {
    let text = text.into_vec();
    let parts: Vec<&[u8]> = text.split(|&byte| byte == b':').collect();
    let (source, target, is_read_only) = match parts[..] {
        [source, target] => (source, target, false),
        [source, target, mode] if mode.eq_ignore_ascii_case(b"rw") => (source, target, false),
        [source, target, mode] if mode.eq_ignore_ascii_case(b"ro") => (source, target, true),
        _ => bail!("expected SRC:DST or SRC:DST:ro, such as ./data:/data:ro"),
    };
    ensure!(target.starts_with(b"/"), "DST must be an absolute path");
    ensure!(!source.is_empty(), "SRC is empty");
    let source = OsText(absolute(OsString::from_vec(source.into()))?.into_os_string().into_vec());
    Ok(Volume { source, target: OsText(target.into()), is_read_only })
}

/// A name, with or without `SIG` and in any case, or a number.
pub fn signal(text: &str) -> Result<Signal> {
    let name = text.trim().to_ascii_uppercase();
    let signal = match name.parse::<i32>() {
        Ok(number) => number.try_into(),
        Err(_) => format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse(),
    };
    signal.ok().context("expected a signal, such as USR1, SIGTERM or 10")
}

pub fn warning(text: &str) -> Result<Warning> {
    let (name, before) = text.split_once('@').context("expected SIG@DUR, such as USR1@5m")?;
    Ok(Warning { signal: signal(name)? as i32, before: parse_duration(before)? })
}

pub fn time(text: &str) -> Result<Time> {
    time_from(text.trim(), Timestamp::now(), TimeZone::system(), Occurrence::Next)
}

pub fn past_time(text: &str) -> Result<Time> {
    time_from(text.trim(), Timestamp::now(), TimeZone::system(), Occurrence::Last)
}

pub fn notify(text: &str) -> Result<NotifyOn> {
    text.trim().parse().ok().context("expected start, end or fail")
}

/// Which day a time without a date is on.
#[derive(Clone, Copy)]
enum Occurrence {
    Next,
    Last,
}

fn time_from(text: &str, now: Timestamp, zone: TimeZone, occurrence: Occurrence) -> Result<Time> {
    const EXPECTED: &str =
        "expected a time such as 09:00, 2027-01-05T09:00, 2027-01-05T09:00:00Z or +2h";
    let timestamp = if let Some(wait) = text.strip_prefix('+') {
        return Ok(Time(now.as_millisecond()).plus(parse_duration(wait)?));
    } else if text.eq_ignore_ascii_case("now") {
        now
    } else if let Ok(timestamp) = text.parse() {
        timestamp
    } else if let Ok(local) = text.parse::<civil::DateTime>() {
        zone.to_timestamp(local)?
    } else {
        let time =
            civil::Time::strptime("%H:%M", text).or_else(|_| civil::Time::strptime("%T", text));
        let time = time.ok().context(EXPECTED)?;
        let today = zone.to_datetime(now).date();
        let of_today = zone.to_timestamp(today.to_datetime(time))?;
        let day = match occurrence {
            Occurrence::Next if of_today < now => today.tomorrow()?,
            Occurrence::Last if of_today > now => today.yesterday()?,
            _ => today,
        };
        zone.to_timestamp(day.to_datetime(time))?
    };
    Ok(Time(timestamp.as_millisecond()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_report_a_time_of_day_is_the_last_one() {
        let now = "2027-01-05T08:30:00Z".parse().unwrap();
        for (text, utc) in [("08:00", "2027-01-05T08:00:00Z"), ("09:00", "2027-01-04T09:00:00Z")] {
            let time = time_from(text, now, TimeZone::UTC, Occurrence::Last).unwrap();
            assert_eq!(time.0, utc.parse::<Timestamp>().unwrap().as_millisecond());
        }
    }

    #[test]
    fn a_time_is_local_unless_it_says_otherwise() {
        let now = "2027-01-05T08:30:00Z".parse().unwrap();
        let read =
            |text| time_from(text, now, TimeZone::fixed(jiff::tz::offset(2)), Occurrence::Next);
        for (text, utc) in [
            ("11:00", "2027-01-05T09:00:00Z"),
            ("9:00", "2027-01-06T07:00:00Z"),
            ("10:30:05", "2027-01-05T08:30:05Z"),
            ("2027-02-01T09:00", "2027-02-01T07:00:00Z"),
            ("2027-02-01 09:00", "2027-02-01T07:00:00Z"),
            ("2027-02-01", "2027-01-31T22:00:00Z"),
            ("2027-02-01T09:00:00-01:00", "2027-02-01T10:00:00Z"),
            ("+1h30m", "2027-01-05T10:00:00Z"),
        ] {
            assert_eq!(
                Timestamp::from_millisecond(read(text).unwrap().0).unwrap().to_string(),
                utc
            );
        }
        for wrong in ["", "9", "25:00", "2h", "+5", "2027-02-30T09:00"] {
            assert!(read(wrong).is_err(), "{wrong}");
        }
    }
}
