//! The flags for etcd, which the master and `berth migrate` take.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};

use crate::{
    master::EtcdConfig,
    model::units::{parse_bytes, parse_duration},
};

#[derive(clap::Args, Default)]
#[command(next_help_heading = "etcd")]
pub struct EtcdFlags {
    /// Keep the cluster in etcd, and elect one leader among the masters that do
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    etcd: Vec<String>,
    /// The keys of this cluster begin so [default: /berth/]
    #[arg(long, value_name = "TEXT", requires = "etcd")]
    etcd_prefix: Option<String>,
    /// The authority that signed etcd's certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// Our certificate for etcd, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["etcd_key", "etcd_ca"])]
    etcd_cert: Option<PathBuf>,
    /// Its key, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Its --quota-backend-bytes; new jobs are refused past three quarters of that [default: 2G]
    #[arg(long, value_name = "SIZE", requires = "etcd", value_parser = parse_bytes)]
    etcd_quota: Option<u64>,
    /// How long the others wait for a leader that has gone silent [default: 10s]
    #[arg(long, value_name = "DUR", requires = "etcd", value_parser = lease)]
    lease: Option<Duration>,
}

impl EtcdFlags {
    /// Returns `None` without `--etcd`.
    pub fn config(self) -> Option<EtcdConfig> {
        (!self.etcd.is_empty()).then(|| EtcdConfig {
            urls: self.etcd,
            prefix: format!(
                "{}/",
                self.etcd_prefix.as_deref().unwrap_or("/berth").trim_end_matches('/')
            ),
            authority: self.etcd_ca,
            certificate: self.etcd_cert.zip(self.etcd_key),
            quota: self.etcd_quota.unwrap_or(2 << 30),
            lease: self.lease.unwrap_or(Duration::from_secs(10)),
        })
    }
}

fn lease(text: &str) -> Result<Duration> {
    let lease = parse_duration(text)?;
    ensure!(
        (2..=3600).contains(&lease.as_secs()) && lease.subsec_millis() == 0,
        "expected whole seconds, from 2s to 1h"
    );
    Ok(lease)
}
