//! The cluster's state in etcd. Each master keeps a copy of it in SQLite, which answers its queries
//! and lets it take over at once.
//!
//! ```text
//! PREFIX/format               the version of all the rest
//! PREFIX/leader               who leads; it lasts as long as that master's lease
//! PREFIX/intent/N, whole      a batch too large for one transaction, while it is being applied
//! PREFIX/head, job/1/, ...    the entries of `entry.rs`
//! ```

mod client;
mod database_size;
mod error_strings;
mod leadership;
mod metadata_keys;
mod migration;
mod pb;
mod standby;

pub use self::{
    client::{Config, Etcd},
    leadership::{Checkpoint, LeaderRecord, Leadership},
    metadata_keys::FORMAT,
    migration::migrate,
    standby::stand_by,
};
pub use super::{
    error::EtcdError,
    etcd_outage::{Outage, OutageKind},
};
