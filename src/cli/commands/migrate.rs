//! `berth migrate`.

use anyhow::{Context, Result};

use crate::{
    cli::{
        flags::{etcd::EtcdFlags, state_dir::StateFlag},
        output::print::say,
    },
    master,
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
    let etcd = etcd.config().context("give --etcd")?;
    let count = master::migrate_to_etcd(&state.state_dir, etcd).await?;
    let done = match count {
        0 => "the cluster has been moved already".to_owned(),
        _ => format!("moved {count} records to etcd"),
    };
    say(format_args!("berth: {done}; from now on, start each master with --etcd"));
    Ok(0)
}
