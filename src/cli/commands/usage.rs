//! `berth usage`.

use std::{collections::BTreeMap, io, time::Duration};

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::{
    cli::{
        client::{MasterFlag, collect},
        flags::job::values,
        master_revision,
        output::{
            json,
            print::{Columns, cell, print_json},
        },
    },
    model::{
        Time,
        ledger::Charge,
        printable,
        units::{format_duration, parse_duration},
    },
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only within this time [default: all time]
    #[arg(long, value_name = "DUR", value_parser = parse_duration, conflicts_with = "from")]
    since: Option<Duration>,
    /// Only from this time on, as in 2027-01-01
    #[arg(long, value_name = "TIME", value_parser = values::past_time)]
    from: Option<Time>,
    /// Only before this time
    #[arg(long, value_name = "TIME", value_parser = values::past_time)]
    to: Option<Time>,
    /// One line for each of these; days are in UTC
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "user,queue")]
    by: Vec<By>,
    /// Print an array of totals
    #[arg(long)]
    json: bool,
    /// Print them for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    User,
    Queue,
    Day,
}

/// Each is `None` unless `--by` has it.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Group {
    #[serde(skip_serializing_if = "Option::is_none")]
    day: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<String>,
}

#[derive(Serialize)]
struct Total {
    #[serde(flatten)]
    group: Group,
    granted_gpu_hours: f64,
    /// The part of the granted hours for which utilization is known.
    measured_gpu_hours: f64,
    busy_gpu_hours: Option<f64>,
    mig_hours: f64,
    cpu_hours: f64,
    busy_share: Option<f64>,
    mean_wait_seconds: Option<f64>,
}

pub async fn run(args: Args) -> Result<u8> {
    let from = args.from.or(args.since.map(|since| Time::now().minus(since)));
    ensure!(
        args.from.is_none_or(|from| from < args.to.unwrap_or(Time::now()).min(Time::now())),
        "--from must be in the past, and before --to\n  help: give dates, as in --from 2027-01-01 --to 2027-02-01"
    );
    let mut client = args.master.connect().await?;
    let by_day = args.by.contains(&By::Day);
    if by_day || args.to.is_some() {
        master_revision::require_current(&client, "--to and --by day").await?;
    }
    let [since_ms, until_ms] = [from, args.to].map(|time| time.map(|time| time.0));
    let request = pb::GetUsageRequest { since_ms, until_ms, by_day, with_cpus_alone: true };
    let mut sums: BTreeMap<Group, Charge> = BTreeMap::new();
    for part in collect(client.get_usage(request).await).await? {
        let pb::UsageTotal {
            granted_seconds,
            measured_seconds,
            busy_seconds,
            mig_seconds,
            cpu_seconds,
            starts,
            wait_seconds,
            ..
        } = part;
        let group = Group {
            day: part.day_ms.map(|day| json::Time::new(day).0.strftime("%F").to_string()),
            user: args.by.contains(&By::User).then_some(part.user),
            queue: args.by.contains(&By::Queue).then_some(part.queue),
        };
        sums.entry(group).or_default().add(Charge {
            granted_seconds,
            measured_seconds,
            busy_seconds,
            mig_seconds,
            cpu_seconds,
            starts,
            wait_seconds,
        });
    }
    let totals = sums.into_iter().map(total);
    let header = [
        "DAY",
        "USER",
        "QUEUE",
        "GPU-HOURS",
        "BUSY HOURS",
        "BUSY",
        "MIG-HOURS",
        "CPU-HOURS",
        "MEAN WAIT",
    ];
    match (args.json, args.csv) {
        (true, _) => print_json(&totals.collect::<Vec<_>>())?,
        (_, true) => print_csv(&args.by, totals)?,
        _ => {
            let is_shown = |&column: &usize| {
                [By::Day, By::User, By::Queue].get(column).is_none_or(|by| args.by.contains(by))
            };
            Columns::new((0..header.len()).filter(is_shown))
                .print([header.map(str::to_owned)].into_iter().chain(totals.map(row)))?
        }
    }
    Ok(0)
}

fn total((group, sum): (Group, Charge)) -> Total {
    let rounded = |number: f64| (number * 1e6).round() / 1e6;
    let hours = |seconds: f64| rounded(seconds / 3600.0);
    let is_measured = sum.measured_seconds > 0.0;
    Total {
        group,
        granted_gpu_hours: hours(sum.granted_seconds),
        measured_gpu_hours: hours(sum.measured_seconds),
        busy_gpu_hours: is_measured.then(|| hours(sum.busy_seconds)),
        mig_hours: hours(sum.mig_seconds),
        cpu_hours: hours(sum.cpu_seconds),
        busy_share: is_measured.then(|| rounded(sum.busy_seconds / sum.measured_seconds)),
        mean_wait_seconds: (sum.starts > 0.0).then(|| rounded(sum.wait_seconds / sum.starts)),
    }
}

fn row(total: Total) -> [String; 9] {
    let hours = |hours: f64| format!("{hours:.2}");
    let wait =
        total.mean_wait_seconds.map(|seconds| format_duration(Duration::from_secs(seconds as u64)));
    [
        cell(total.group.day),
        cell(total.group.user),
        cell(total.group.queue),
        hours(total.granted_gpu_hours),
        cell(total.busy_gpu_hours.map(hours)),
        cell(total.busy_share.map(|share| format!("{:.0}%", share * 100.0))),
        hours(total.mig_hours),
        hours(total.cpu_hours),
        cell(wait),
    ]
}

fn print_csv(by: &[By], totals: impl Iterator<Item = Total>) -> io::Result<()> {
    const FIGURES: [&str; 7] = [
        "granted_gpu_hours",
        "measured_gpu_hours",
        "busy_gpu_hours",
        "busy_share",
        "mig_hours",
        "cpu_hours",
        "mean_wait_seconds",
    ];
    let mut writer = csv::Writer::from_writer(io::stdout());
    let names = [(By::Day, "day"), (By::User, "user"), (By::Queue, "queue")];
    writer.write_record(
        names.iter().filter(|(which, _)| by.contains(which)).map(|(_, name)| *name).chain(FIGURES),
    )?;
    for total in totals {
        let Group { day, user, queue } = &total.group;
        let names = [day, user, queue].into_iter().flatten().map(|name| spreadsheet_text(name));
        let figures = [
            Some(total.granted_gpu_hours),
            Some(total.measured_gpu_hours),
            total.busy_gpu_hours,
            total.busy_share,
            Some(total.mig_hours),
            Some(total.cpu_hours),
            total.mean_wait_seconds,
        ];
        writer.write_record(names.chain(figures.map(cell)))?;
    }
    writer.flush()
}

/// A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first.
fn spreadsheet_text(name: &str) -> String {
    let guard = if name.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", printable(name))
}
