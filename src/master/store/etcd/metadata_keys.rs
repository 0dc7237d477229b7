//! The keys in etcd that are about the cluster's records, and are not among them.

/// The version of the records. A master refuses a later one, and upgrades an earlier one.
pub const FORMAT: u32 = 2;
pub const FORMAT_KEY: &str = "format";
pub const LEADER_KEY: &str = "leader";
