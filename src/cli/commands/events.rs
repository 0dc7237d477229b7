//! `berth events`.

use anyhow::Result;

use crate::{
    cli::{
        client::{EventFeed, MasterFlag},
        output::{
            json,
            print::{cell, headline, local_time, print_line},
        },
    },
    model::{JobId, printable},
    rpc::{non_empty, pb},
};

pub const HEADER: [&str; 6] = ["SEQ", "TIME", "OF", "ATTEMPT", "STATE", "MESSAGE"];

#[derive(clap::Args)]
pub struct Args {
    /// Only those of this job and its tasks
    #[arg(long)]
    job: Option<JobId>,
    /// Only those after this one
    #[arg(long, value_name = "SEQ")]
    after: Option<u64>,
    /// Go on with new ones; with --job, until it ends
    #[arg(short, long)]
    follow: bool,
    /// Print one object to a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

pub async fn run(Args { job, after, follow, json, master }: Args) -> Result<u8> {
    let mut events =
        EventFeed::new(master.connect().await?, pb::WatchEventsRequest { job, after, follow });
    let mut needs_header = true;
    while let Some(event) = events.next().await? {
        let event = json::Event::from(&event);
        if json {
            print_line(serde_json::to_string(&event)?)?;
            continue;
        }
        if needs_header {
            print_row(HEADER.map(str::to_owned))?;
            needs_header = false;
        }
        print_row(row(&event))?;
    }
    Ok(0)
}

/// The columns have fixed widths, since the rows to come are not known.
fn print_row([seq, time, of, attempt, state, message]: [String; 6]) -> std::io::Result<()> {
    let line = format!("{seq:<7} {time:<24} {of:<10} {attempt:<8} {state:<17} {message}");
    print_line(printable(line.trim_end()))
}

pub fn row(event: &json::Event) -> [String; 6] {
    let by = event.by.as_ref().filter(|by| {
        !event.message.as_ref().is_some_and(|message| message.contains(&format!("by {by}")))
    });
    let notes = [non_empty(headline(event.message.as_deref())), by.map(|by| format!("(by {by})"))];
    let message = notes.into_iter().flatten().collect::<Vec<_>>().join(" ");
    [
        event.seq.to_string(),
        local_time(event.time.0),
        event.task.clone().unwrap_or_else(|| event.job.to_string()),
        cell(event.attempt),
        event.state.clone(),
        event.reason.as_ref().map_or(message.clone(), |reason| format!("{reason}: {message}")),
    ]
}
