//! What can go wrong with the store and with etcd, and the remedy.

use std::path::{Path, PathBuf};

use super::{entry::MAX_RECORD_BYTES, etcd_outage::Outage, paths::ETCD_COPY};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "{} has format {found}, and this version of Berth reads up to {known}\n  \
         help: install the newer version again", path.display()
    )]
    Newer { path: PathBuf, found: u32, known: u32 },
    #[error("the disk that holds {} is full\n  help: free some space there", .0.display())]
    Full(PathBuf),
    #[error("{} is damaged: {cause}\n  help: {}", path.display(), remedy_for_damage(path))]
    Damaged { path: PathBuf, cause: String },
    #[error("cannot use {}: {cause}", path.display())]
    Failed { path: PathBuf, cause: rusqlite::Error },
    #[error("{} {why}", dir.display())]
    Misplaced { dir: PathBuf, why: &'static str },
    #[error(
        "a record takes {0} bytes as JSON, and etcd allows {MAX_RECORD_BYTES}\n  \
         help: pass large or binary values in a file"
    )]
    TooLarge(usize),
    #[error(
        "etcd is nearly full\n  help: an operator can compact it, lower --keep-jobs, or raise its \
         quota and --etcd-quota"
    )]
    EtcdFull,
    #[error("a record cannot be written as JSON: {0}")]
    Json(#[from] serde_json::Error),
    /// Whether the changes were stored is not known, so this master must stop leading.
    #[error(transparent)]
    Etcd(EtcdError),
}

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    /// A later try may succeed.
    #[error("{0}")]
    Unavailable(Outage),
    /// etcd's access control has refused. A master waits for the operator to change that.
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

fn remedy_for_damage(path: &Path) -> &'static str {
    if path.ends_with(ETCD_COPY) {
        "delete it, and the master will copy the cluster from etcd again"
    } else {
        "restore it from a backup"
    }
}

/// Tells a full disk and a damaged file from SQLite's other errors.
pub fn explain(path: &Path, cause: rusqlite::Error) -> StoreError {
    use rusqlite::{Error, ErrorCode};
    let path = path.to_owned();
    match (cause.sqlite_error_code(), &cause) {
        (Some(ErrorCode::DiskFull), _) => StoreError::Full(path),
        (_, Error::FromSqlConversionFailure(.., cause)) => {
            StoreError::Damaged { path, cause: cause.to_string() }
        }
        (Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase), _)
        | (_, Error::QueryReturnedNoRows) => StoreError::Damaged { path, cause: cause.to_string() },
        _ => StoreError::Failed { path, cause },
    }
}
