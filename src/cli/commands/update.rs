//! `berth update`.

use std::num::NonZeroU32;

use anyhow::Result;

use crate::{
    cli::{
        client::{MasterFlag, answer},
        flags::job::values,
        master_revision,
        output::print::say,
    },
    model::{CPUS, GPUS, JobId, MEM, Scalar, Time, units::parse_duration, wire::encode_duration},
    rpc::pb::{self, update_job_request::Time as NewTime},
};

#[derive(clap::Args)]
pub struct Args {
    /// A job, such as 42
    #[arg(value_parser = values::job_id)]
    job: JobId,
    #[command(flatten)]
    changes: Changes,
    #[command(flatten)]
    master: MasterFlag,
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
struct Changes {
    /// A new time limit, or +DUR for more; it reaches the tasks that are running
    #[arg(long, value_name = "DUR", value_parser = new_time)]
    time: Option<NewTime>,
    /// Higher goes first within the queue
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Put it ahead of your other jobs in its queue, and of nobody else's
    #[arg(long)]
    first: bool,
    /// A name that everyone can see
    #[arg(long)]
    name: Option<String>,
    /// How many of its tasks may run at once
    #[arg(long, value_name = "N", value_parser = values::count)]
    max_running: Option<NonZeroU32>,
    /// A new limit for its --throttle
    #[arg(long, value_name = "N", value_parser = values::count)]
    throttle: Option<NonZeroU32>,
    /// Start no more tasks before this time; `now` lifts that
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    begin: Option<Time>,
    /// Another queue; like the next three, only while all of the job waits
    #[arg(long, value_name = "Q")]
    queue: Option<String>,
    /// Whole GPUs for each task
    #[arg(long, value_name = "N", value_parser = values::gpus)]
    gpus: Option<Scalar>,
    /// CPUs for each task
    #[arg(long, value_name = "N", value_parser = values::positive)]
    cpus: Option<Scalar>,
    /// Memory for each task
    #[arg(long, value_name = "SIZE", value_parser = values::memory)]
    mem: Option<Scalar>,
}

fn new_time(text: &str) -> Result<NewTime> {
    Ok(match text.trim().strip_prefix('+') {
        Some(extra) => NewTime::ExtraTimeMs(encode_duration(parse_duration(extra)?)),
        None => NewTime::TimeLimitMs(encode_duration(parse_duration(text)?)),
    })
}

pub async fn run(Args { job, changes, master }: Args) -> Result<u8> {
    let Changes {
        time,
        priority,
        first,
        name,
        max_running,
        throttle,
        begin,
        queue,
        gpus,
        cpus,
        mem,
    } = changes;
    let given =
        |(name, amount): (&str, Option<Scalar>)| Some((name.to_owned(), amount?.thousandths()));
    let request = pb::UpdateJobRequest {
        job,
        time,
        priority,
        name,
        max_running: max_running.map(Into::into),
        throttle_limit: throttle.map_or(0, Into::into),
        queue,
        resources: [(GPUS, gpus), (CPUS, cpus), (MEM, mem)].into_iter().filter_map(given).collect(),
        first,
        begin_ms: begin.map(|time| time.0),
    };
    let mut client = master.connect().await?;
    master_revision::require_current(&client, "`berth update`").await?;
    let pb::UpdateJobResponse { message, unreached_agents } =
        answer(client.update_job(request).await)?;
    say(format_args!(
        "berth: job {job}: {}",
        if message.is_empty() { "no change" } else { &message }
    ));
    for agent in unreached_agents {
        say(format_args!(
            "warning: agent {agent} is away; its tasks keep the old time limit until it is back"
        ));
    }
    Ok(0)
}
