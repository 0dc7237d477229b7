//! `berth usage`.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::{
    cli::{
        client::{MasterFlag, collect},
        output::print::{cell, print_json, print_table},
    },
    model::{Time, units::parse_duration},
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only within this time [default: all time]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Print an array of totals
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(Serialize)]
struct Total {
    user: String,
    queue: String,
    granted_gpu_hours: f64,
    /// The part of the granted hours for which utilization is known.
    measured_gpu_hours: f64,
    busy_gpu_hours: Option<f64>,
    mig_hours: f64,
    #[serde(skip)]
    busy_percent: Option<f64>,
}

pub async fn run(args: Args) -> Result<u8> {
    let request =
        pb::GetUsageRequest { since_ms: args.since.map(|since| Time::now().minus(since).0) };
    let totals = collect(args.master.connect().await?.get_usage(request).await).await?;
    let totals: Vec<Total> = totals.into_iter().map(total).collect();
    let header = ["USER", "QUEUE", "GPU-HOURS", "BUSY HOURS", "BUSY", "MIG-HOURS"];
    match args.json {
        true => print_json(&totals)?,
        false => print_table(header, totals.into_iter().map(row))?,
    }
    Ok(0)
}

fn total(total: pb::UsageTotal) -> Total {
    let hours = |seconds: f64| (seconds / 3600.0 * 1e6).round() / 1e6;
    let is_measured = total.measured_seconds > 0.0;
    Total {
        granted_gpu_hours: hours(total.granted_seconds),
        measured_gpu_hours: hours(total.measured_seconds),
        busy_gpu_hours: is_measured.then(|| hours(total.busy_seconds)),
        mig_hours: hours(total.mig_seconds),
        busy_percent: is_measured.then(|| 100.0 * total.busy_seconds / total.measured_seconds),
        user: total.user,
        queue: total.queue,
    }
}

fn row(total: Total) -> [String; 6] {
    let hours = |hours: f64| format!("{hours:.2}");
    [
        total.user,
        total.queue,
        hours(total.granted_gpu_hours),
        cell(total.busy_gpu_hours.map(hours)),
        cell(total.busy_percent.map(|percent| format!("{percent:.0}%"))),
        hours(total.mig_hours),
    ]
}
