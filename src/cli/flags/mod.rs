//! Groups of flags that several commands take.

pub mod agent;
pub mod etcd;
pub mod host;
pub mod job;
pub mod master;
pub mod values;

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct StateFlag {
    /// Where everything is stored
    #[arg(long, value_name = "DIR", default_value = "/var/lib/berth")]
    pub state_dir: PathBuf,
}
