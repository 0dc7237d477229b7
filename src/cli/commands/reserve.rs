//! `berth reserve`.

use std::time::Duration;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use serde::Serialize;

use crate::{
    cli::{
        client::{MasterFlag, answer, collect},
        flags::job::values,
        master_revision,
        output::{
            json,
            print::{local_time, print_json, print_table, say},
        },
    },
    model::{JobId, Time, units::parse_duration},
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print an array of reservations
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Keep room for some users or queues; with neither it is maintenance, which only root may use
    Create(Create),
    /// List reservations, with the running jobs that are in their way
    List,
    /// End a reservation at once; the jobs that run in it go on
    Delete { name: String },
}

#[derive(clap::Args)]
struct Create {
    name: String,
    /// When it begins, as in now, 09:00, 2027-01-05T09:00 or +2h
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    from: Time,
    /// How long it lasts
    #[arg(long = "for", value_name = "DUR", value_parser = parse_duration)]
    length: Duration,
    /// These whole hosts
    #[arg(long, value_name = "AGENT", value_delimiter = ',', required_unless_present = "gpus")]
    on: Vec<String>,
    /// So many GPUs, on hosts that Berth chooses, with their part of the CPUs and memory
    #[arg(long, value_name = "N", conflicts_with = "on", value_parser = clap::value_parser!(u32).range(1..))]
    gpus: Option<u32>,
    /// These users may use it
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    user: Vec<String>,
    /// The jobs of these queues may use it
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    queue: Vec<String>,
    /// When it begins, preempt the jobs that are still in its way
    #[arg(long)]
    evict: bool,
}

#[derive(Serialize)]
struct Reservation {
    name: String,
    from: json::Time,
    until: json::Time,
    agents: Vec<String>,
    gpus: u32,
    users: Vec<String>,
    queues: Vec<String>,
    evicts: bool,
    jobs_in_the_way: Vec<JobId>,
}

pub async fn run(args: Args) -> Result<u8> {
    let mut client = args.master.connect().await?;
    master_revision::require_current(&client, "reservations").await?;
    let shown = match args.action.unwrap_or(Action::List) {
        Action::List => {
            collect(client.list_reservations(pb::ListReservationsRequest {}).await).await?
        }
        Action::Delete { name } => {
            answer(client.delete_reservation(pb::DeleteReservationRequest { name }).await)?;
            return Ok(0);
        }
        Action::Create(create) => {
            let stored = answer(client.create_reservation(pb::Reservation::from(create)).await)?;
            warn_of_jobs_in_the_way(&stored);
            vec![stored]
        }
    };
    let shown = shown.into_iter().map(Reservation::from);
    match args.json {
        true => print_json(&shown.collect::<Vec<_>>())?,
        false => print_table(
            ["NAME", "FROM", "UNTIL", "GPUS", "AGENTS", "FOR", "JOBS IN THE WAY"],
            shown.map(row),
        )?,
    }
    Ok(0)
}

fn warn_of_jobs_in_the_way(reservation: &pb::Reservation) {
    let jobs = id_list(&reservation.jobs_in_the_way);
    match reservation.evicts {
        _ if jobs.is_empty() => {}
        true => {
            say(format_args!("warning: these jobs are preempted if they still run then: {jobs}"))
        }
        false => say(format_args!(
            "warning: nothing will stop these jobs, which may still run then: {jobs}\n  \
             help: `berth requeue` them in time, or make the reservation with --evict"
        )),
    }
}

fn id_list(jobs: &[JobId]) -> String {
    jobs.iter().map(JobId::to_string).collect::<Vec<_>>().join(" ")
}

fn row(reservation: Reservation) -> [String; 7] {
    let Reservation { name, from, until, agents, gpus, users, queues, jobs_in_the_way, .. } =
        reservation;
    let to_the_second =
        |time: json::Time| local_time(time.0).split('.').next().unwrap_or_default().to_owned();
    let holders = [users, queues].concat().join(",");
    let holders = if holders.is_empty() { "maintenance".to_owned() } else { holders };
    [
        name,
        to_the_second(from),
        to_the_second(until),
        gpus.to_string(),
        agents.join(","),
        holders,
        id_list(&jobs_in_the_way),
    ]
}

impl From<Create> for pb::Reservation {
    fn from(create: Create) -> Self {
        Self {
            name: create.name,
            from_ms: create.from.0,
            until_ms: create.from.plus(create.length).0,
            agents: create.on,
            gpus: create.gpus.unwrap_or(0),
            users: create.user,
            queues: create.queue,
            evicts: create.evict,
            jobs_in_the_way: Vec::new(),
        }
    }
}

impl From<pb::Reservation> for Reservation {
    fn from(stored: pb::Reservation) -> Self {
        Self {
            name: stored.name,
            from: json::Time::new(stored.from_ms),
            until: json::Time::new(stored.until_ms),
            agents: stored.agents,
            gpus: stored.gpus,
            users: stored.users,
            queues: stored.queues,
            evicts: stored.evicts,
            jobs_in_the_way: stored.jobs_in_the_way,
        }
    }
}
