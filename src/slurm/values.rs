//! The values of Slurm's options.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::{Timestamp, civil, tz::TimeZone};
use nix::sys::signal::Signal;

use super::job_id::SlurmId;
use crate::cli::flags::job::values as berth;

pub const CLUSTER: &str = "berth";
/// The release whose behaviour the commands follow.
pub const SLURM_VERSION: &str = "22.05.8";
/// No host or job has more of anything that is counted here.
const MAX_COUNT: u32 = 1_000_000;

pub fn count(text: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|count| (1..=MAX_COUNT).contains(count));
    count.context("expected a number from 1 to 1,000,000")
}

/// Of a range such as `2-4`, the job gets the least.
pub fn node_count(text: &str) -> Result<u32> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    ensure!(count(least)? <= count(most)?, "the range is empty");
    count(least)
}

/// Rounded up to whole minutes. `None` is no limit.
pub fn time_limit(text: &str) -> Result<Option<Duration>> {
    const FORMS: &str = "expected MINUTES, MM:SS, HH:MM:SS, D-HH, D-HH:MM or D-HH:MM:SS";
    if ["-1", "infinite", "unlimited"].contains(&&*text.to_ascii_lowercase()) {
        return Ok(None);
    }
    let units: &[u64] = match (text.matches('-').count(), text.matches(':').count()) {
        (0, 0 | 1) => &[60, 1],
        (0, 2) => &[3600, 60, 1],
        (1, 0..=2) if text.find(':').is_none_or(|colon| text.find('-') < Some(colon)) => {
            &[86_400, 3600, 60, 1]
        }
        _ => bail!(FORMS),
    };
    let mut seconds = 0;
    for (part, unit) in text.split(['-', ':']).zip(units) {
        seconds += u64::from(part.parse::<u32>().ok().context(FORMS)?) * unit;
    }
    Ok((seconds > 0).then(|| Duration::from_secs(seconds.next_multiple_of(60))))
}

/// In MiB, which is also the unit of a bare number.
pub fn memory(text: &str) -> Result<u64> {
    const FORM: &str = "expected a whole number, with K, M, G or T";
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let number = u64::from(digits.parse::<u32>().ok().context(FORM)?);
    Ok(match &*unit.to_ascii_uppercase() {
        "K" | "KB" => number.div_ceil(1024),
        "" | "M" | "MB" => number,
        "G" | "GB" => number << 10,
        "T" | "TB" => number << 20,
        _ => bail!(FORM),
    })
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpus {
    pub model: Option<String>,
    pub count: u32,
}

/// `[MODEL:]N`.
pub fn gpus(text: &str) -> Result<Gpus> {
    ensure!(!text.contains(','), "Berth gives a job GPUs of one model");
    let (model, number) = text.rsplit_once(':').map_or((None, text), |(m, n)| (Some(m), n));
    let count = if number == "0" { 0 } else { count(number)? };
    Ok(Gpus { model: model.map(str::to_owned), count })
}

/// `gpu[:MODEL][:N]`.
pub fn gres(text: &str) -> Result<Gpus> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Gpus::default());
    }
    let (name, rest) = text.split_once(':').unwrap_or((text, "1"));
    ensure!(name == "gpu" && !rest.contains(','), "Berth's only generic resource is `gpu`");
    let is_model = !rest.contains(':') && !rest.bytes().all(|byte| byte.is_ascii_digit());
    if is_model { gpus(&format!("{rest}:1")) } else { gpus(rest) }
}

pub struct EndSignal {
    /// It is for the batch script, and not for its steps.
    pub is_for_script: bool,
    pub signal: Signal,
    pub seconds_before: u32,
}

/// `[B:]SIGNAL[@SECONDS]`.
pub fn end_signal(text: &str) -> Result<EndSignal> {
    use Signal::*;
    let (target, rest) = text.split_once(':').unwrap_or(("", text));
    let (signal, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    let (signal, is_for_script) = (berth::signal(signal)?, target.eq_ignore_ascii_case("B"));
    ensure!(is_for_script || target.is_empty(), "Berth knows only the prefix B:");
    ensure!(
        is_for_script || [SIGUSR1, SIGUSR2, SIGTERM, SIGINT, SIGHUP].contains(&signal),
        "a step can get USR1, USR2, TERM, INT or HUP"
    );
    Ok(EndSignal { is_for_script, signal, seconds_before: seconds.parse()? })
}

/// As `berth submit --begin` takes it.
pub fn begin(text: &str) -> Result<String> {
    let lower = text.to_ascii_lowercase();
    let time = match (&*lower, lower.strip_prefix("now+")) {
        ("midnight" | "tomorrow", _) => "00:00".to_owned(),
        ("noon", _) => "12:00".to_owned(),
        (_, Some(delay)) => format!("+{}s", seconds_with_unit(delay)?),
        _ => text.to_owned(),
    };
    berth::time(&time)?;
    Ok(time)
}

/// A time for `sacct`, in milliseconds since 1970. What it leaves out is today's.
pub fn moment(text: &str) -> Result<i64> {
    let now = Timestamp::now();
    if let Some(shift) = text.strip_prefix("now") {
        let sign = if shift.starts_with('-') { -1000 } else { 1000 };
        let seconds = shift.strip_prefix(['-', '+']).map(seconds_with_unit).transpose()?;
        ensure!(seconds.is_some() || shift.is_empty(), "expected a time such as now-2days");
        return Ok(now.as_millisecond() + seconds.unwrap_or(0) as i64 * sign);
    }
    let zone = TimeZone::system();
    let today = zone.to_datetime(now).date();
    let in_this_year = format!("{text} {}", today.year());
    let dates = [
        (text, "%F"),
        (text, "%m/%d/%y"),
        (&in_this_year, "%m/%d %Y"),
        (&in_this_year, "%m%d %Y"),
        (text, "%m%d%y"),
    ];
    let local = match text {
        "midnight" | "today" => Some(today.into()),
        _ if text.contains('T') => text.parse().ok(),
        _ if text.contains(':') => text.parse().ok().map(|time| today.to_datetime(time)),
        _ => dates
            .iter()
            .find_map(|(text, form)| civil::Date::strptime(form, text).ok())
            .map(Into::into),
    };
    let invalid =
        || format!("Invalid time specification `{text}`: expected YYYY-MM-DD[THH:MM[:SS]]");
    Ok(zone.to_timestamp(local.with_context(invalid)?)?.as_millisecond())
}

/// The priority that `--nice` means.
pub fn priority(nice: &str) -> Result<i32> {
    let nice: i32 = if nice.is_empty() { 100 } else { nice.parse()? };
    nice.checked_neg().context("it is too low")
}

pub fn clusters(list: &str) -> Result<()> {
    let is_this = list.split(',').any(|name| [CLUSTER, "all"].contains(&name));
    ensure!(is_this, "the only cluster is `{CLUSTER}`");
    Ok(())
}

/// Such as `90` or `2hours`.
fn seconds_with_unit(text: &str) -> Result<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let number: u32 = text[..text.len() - unit.len()].parse()?;
    let seconds = match unit.trim_end_matches('s') {
        "" | "second" => 1,
        "minute" => 60,
        "hour" => 3600,
        "day" => 86_400,
        "week" => 604_800,
        _ => bail!("expected seconds, minutes, hours, days or weeks"),
    };
    Ok(u64::from(number) * seconds)
}

#[derive(Default)]
pub struct Dependencies {
    /// Each with the flag of `berth submit` that waits for it.
    pub jobs: Vec<(&'static str, SlurmId)>,
    pub is_singleton: bool,
}

pub fn dependencies(text: &str) -> Result<Dependencies> {
    ensure!(!text.contains('?'), "Berth cannot wait for just any one of several jobs");
    let mut found = Dependencies::default();
    for part in text.split(',').filter(|part| !part.is_empty()) {
        let (kind, ids) = part.split_once(':').unwrap_or(("afterany", part));
        let flag = match &*kind.to_ascii_lowercase() {
            _ if part.eq_ignore_ascii_case("singleton") => {
                found.is_singleton = true;
                continue;
            }
            "afterok" => "after",
            "afterany" => "after-any",
            "afternotok" => "after-failure",
            _ => bail!("Berth has afterok, afterany, afternotok and singleton"),
        };
        for id in ids.split(':') {
            found.jobs.push((flag, id.parse()?));
        }
    }
    let failures = found.jobs.iter().filter(|(flag, _)| *flag == "after-failure").count();
    ensure!(failures <= 1, "Berth cannot wait for several jobs all to fail");
    Ok(found)
}

pub fn features(text: &str) -> Result<Vec<String>> {
    ensure!(
        !text.contains(['|', '*', '[', '(']),
        "Berth takes only features that every node must have, as in a&b"
    );
    Ok(text
        .split(['&', ','])
        .filter(|name| !name.is_empty())
        .map(str::to_ascii_lowercase)
        .collect())
}

/// Whether `--gpu-bind` lets each task of a step see all the step's GPUs on its node.
pub fn is_unbound(text: &str) -> Result<bool> {
    let binding = text.strip_prefix("verbose,").unwrap_or(text);
    ensure!(
        ["none", "closest"].contains(&binding),
        "Berth has `none` and `closest`; use --gpus-per-task to give each task its own"
    );
    Ok(binding == "none")
}

/// Whether `--distribution` deals tasks out to the nodes in turn. Its parts for sockets and cores mean
/// nothing, since no task is bound to any.
pub fn is_cyclic(text: &str) -> Result<bool> {
    let over_nodes = text.split([':', ',']).next().unwrap_or_default();
    ensure!(["block", "*", "cyclic"].contains(&over_nodes), "Berth has `block` and `cyclic`");
    Ok(over_nodes == "cyclic")
}

/// Whether output is appended to a file that exists.
pub fn open_mode(text: &str) -> Result<bool> {
    match text.chars().next() {
        Some('a' | 'A') => Ok(true),
        Some('t' | 'T') => Ok(false),
        _ => bail!("expected append or truncate"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_time_is_rounded_up_to_minutes() {
        let minutes = |text| time_limit(text).unwrap().map(|limit| limit.as_secs() / 60);
        let forms = ["5", "5:01", "1:00:00", "1-2", "1-2:3", "1-0:0:1", "0", "UNLIMITED"];
        let expected = [5, 6, 60, 1560, 1563, 1441].map(Some);
        assert_eq!(forms.map(minutes)[..], [&expected[..], &[None, None]].concat());
        for bad in ["", "1h", "1:2-3", "1:2:3:4", "1--2", "99999999999"] {
            assert!(time_limit(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_gres_may_leave_out_its_model_or_its_count() {
        let read = |text| gres(text).map(|gpus| (gpus.model.unwrap_or_default(), gpus.count)).ok();
        for (text, model, count) in
            [("gpu", "", 1), ("gpu:4", "", 4), ("gpu:a100", "a100", 1), ("gpu:2080:2", "2080", 2)]
        {
            assert_eq!(read(text), Some((model.to_owned(), count)));
        }
        assert_eq!(["mps:1", "gpu:1,tmp:2", "gpu:"].map(read), [None, None, None]);
    }
}
