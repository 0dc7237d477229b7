//! `berth unfence`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::{
    cli::{flags::values::cgroup_path, output::print::print_line},
    containerizer,
    model::printable,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only from this cgroup and those beneath it [default: from all]
    #[arg(value_parser = cgroup_path)]
    cgroup: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<u8> {
    ensure!(rustix::process::geteuid().is_root(), "only root can lift a fence");
    let lifted = containerizer::lift_fences(&args.cgroup.unwrap_or_default())?;
    for directory in &lifted {
        print_line(format_args!(
            "lifted the fence from {}",
            printable(&directory.to_string_lossy())
        ))?;
    }
    if lifted.is_empty() {
        print_line("there was no fence")?;
    }
    Ok(0)
}
