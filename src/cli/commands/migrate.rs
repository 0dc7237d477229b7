//! `berth migrate`.

use anyhow::{Context, Result};

use crate::{
    cli::{
        flags::{StateFlag, etcd::EtcdFlags},
        output::print::say,
    },
    master::{self},
};

#[derive(clap::Args)]
#[command(mut_arg("etcd", |flag| flag.required(true)))]
pub struct Args {
    #[command(flatten)]
    state: StateFlag,
    #[command(flatten)]
    etcd: EtcdFlags,
}

pub async fn run(Args { state, etcd }: Args) -> Result<u8> {
    let count = master::migrate(&state.state_dir, etcd.config().context("give --etcd")?).await?;
    let done = match count {
        0 => "the cluster has been moved already".to_owned(),
        _ => format!("moved {count} records to etcd"),
    };
    say(format_args!("berth: {done}; from now on, start each master with --etcd"));
    Ok(0)
}
