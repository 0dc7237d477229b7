//! The cluster's state in etcd. Each master keeps a copy of it in SQLite, which answers its queries
//! and lets it take over at once.
//!
//! ```text
//! PREFIX/format               the version of all the rest
//! PREFIX/leader               who leads; it lasts as long as that master's lease
//! PREFIX/intent/N, whole      a batch too large for one transaction, while it is being applied
//! PREFIX/head, job/1/, ...    the entries
//! ```

mod client;
mod leadership;
mod migration;
mod mirror;
mod usage;

pub use self::{
    client::{Config, Etcd},
    leadership::{LeaderRecord, Leadership, MAX_RECORD_BYTES},
    migration::migrate,
    mirror::stand_by,
};
use super::StoreError;

#[allow(clippy::enum_variant_names)]
mod pb {
    tonic::include_proto!("etcdserverpb");
}

/// A moment of etcd's history. After a restore a revision can come again, but not with that seat.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Checkpoint {
    pub revision: i64,
    seat: Option<String>,
}

const FORMAT: u32 = 1;
const FORMAT_KEY: &str = "format";
const LEADER_KEY: &str = "leader";

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    /// It may pass.
    #[error("{0}")]
    Unavailable(String),
    /// By etcd's access control. A master waits for the operator to change that.
    #[error("{0}")]
    Denied(String),
    /// The revision that was asked for is compacted, or has not come yet.
    #[error("etcd no longer has the history that this master needs")]
    NoSuchRevision,
    #[error("its lease has run out, or etcd was restored")]
    Deposed,
    /// Only an operator can put it right.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Index(#[from] Box<StoreError>),
}

impl From<StoreError> for EtcdError {
    fn from(error: StoreError) -> Self {
        Self::Index(error.into())
    }
}

impl From<serde_json::Error> for EtcdError {
    fn from(error: serde_json::Error) -> Self {
        Self::Refused(format!("a record in etcd is damaged: {error}"))
    }
}
