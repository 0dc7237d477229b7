//! `berth kill`.

use std::time::Duration;

use anyhow::Result;

use crate::{
    cli::{
        client::{MasterFlag, answer},
        output::print::say,
    },
    model::{Target, units::parse_duration},
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    /// Jobs, such as 42, or single tasks, such as 42.0
    #[arg(value_name = "JOB|TASK", required = true)]
    targets: Vec<Target>,
    /// How long between SIGTERM and SIGKILL [default: the job's own]
    #[arg(long, value_name = "DUR", value_parser = parse_duration)]
    grace: Option<Duration>,
    #[command(flatten)]
    master: MasterFlag,
}

/// If one target cannot be killed, the others still are.
pub async fn run(args: Args) -> Result<u8> {
    let mut client = args.master.connect().await?;
    let grace_ms = args.grace.map(|grace| grace.as_millis() as u64);
    let mut code = 0;
    for Target { job, index } in args.targets {
        let request = pb::KillJobRequest { job, index, grace_ms };
        if let Err(error) = answer(client.kill_job(request).await) {
            say(format_args!("error: {error}"));
            code = 1;
        }
    }
    Ok(code)
}
