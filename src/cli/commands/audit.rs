//! `berth audit`.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::{
    cli::{
        client::{MasterFlag, collect},
        master_revision,
        output::{
            json,
            print::{local_time, print_json, print_table},
        },
    },
    model::{Time, units::parse_duration},
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only within this time [default: all that is kept]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Print an array of entries
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(Serialize)]
struct Entry {
    time: json::Time,
    by: String,
    action: String,
    kind: String,
    subject: String,
    detail: String,
}

pub async fn run(args: Args) -> Result<u8> {
    let mut client = args.master.connect().await?;
    master_revision::require_current(&client, "an audit log").await?;
    let since_ms = args.since.map(|since| Time::now().minus(since).0);
    let entries = collect(client.list_audit(pb::ListAuditRequest { since_ms }).await).await?;
    let entries =
        entries.into_iter().map(|pb::AuditEntry { time_ms, by, kind, subject, action, detail }| {
            Entry { time: json::Time::new(time_ms), by, action, kind, subject, detail }
        });
    let row = |entry: Entry| {
        [
            local_time(entry.time.0),
            entry.by,
            entry.action,
            format!("{} {}", entry.kind, entry.subject),
            entry.detail,
        ]
    };
    match args.json {
        true => print_json(&entries.collect::<Vec<_>>())?,
        false => print_table(["TIME", "BY", "ACTION", "OF", "DETAIL"], entries.map(row))?,
    }
    Ok(0)
}
