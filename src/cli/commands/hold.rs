//! `berth hold` and `berth release`.

use anyhow::Result;

use crate::{
    cli::{
        client::{MasterFlag, answer},
        flags::job::values::job_id,
        master_revision,
        output::print::say,
    },
    model::JobId,
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    /// Jobs, such as 42
    #[arg(value_name = "JOB", required = true, value_parser = job_id)]
    jobs: Vec<JobId>,
    #[command(flatten)]
    master: MasterFlag,
}

/// If one job cannot be changed, the others still are.
pub async fn run(Args { jobs, master }: Args, release: bool) -> Result<u8> {
    let mut client = master.connect().await?;
    master_revision::require_current(&client, "holding jobs").await?;
    let mut code = 0;
    for job in jobs {
        if let Err(error) = answer(client.hold_job(pb::HoldJobRequest { job, release }).await) {
            say(format_args!("error: {error}"));
            code = 1;
        }
    }
    Ok(code)
}
