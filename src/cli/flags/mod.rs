//! Groups of flags that several commands take.

pub mod agent;
pub mod etcd;
pub mod hooks;
pub mod host;
pub mod job;
pub mod job_filter;
pub mod master;
pub mod state_dir;
pub mod values;
