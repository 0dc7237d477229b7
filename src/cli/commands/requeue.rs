//! `berth requeue`.

use anyhow::Result;

use crate::{
    cli::{
        client::{MasterFlag, answer},
        master_revision,
    },
    model::Target,
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    /// A job, such as 42, or one of its tasks, such as 42.0
    #[arg(value_name = "JOB|TASK")]
    target: Target,
    #[command(flatten)]
    master: MasterFlag,
}

pub async fn run(Args { target: Target { job, index }, master }: Args) -> Result<u8> {
    let mut client = master.connect().await?;
    master_revision::require_current(&client, "`berth requeue`").await?;
    answer(client.requeue_job(pb::RequeueJobRequest { job, index }).await)?;
    Ok(0)
}
