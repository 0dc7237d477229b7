//! `--state-dir`, which the daemons and `berth migrate` take.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct StateFlag {
    /// Where everything is stored
    #[arg(long, value_name = "DIR", default_value = "/var/lib/berth")]
    pub state_dir: PathBuf,
}
