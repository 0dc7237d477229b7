//! What can go wrong with the store, and the remedy.

use std::path::{Path, PathBuf};

use super::{
    etcd::{EtcdError, MAX_RECORD_BYTES},
    files,
};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "{} has format {found}, and this version of Berth reads up to {known}\n  \
         help: install the newer version again", path.display()
    )]
    Newer { path: PathBuf, found: u32, known: u32 },
    #[error("the disk that holds {} is full\n  help: free some space there", .0.display())]
    Full(PathBuf),
    #[error("{} is damaged: {cause}\n  help: {}", path.display(), files::remedy_for_damage(path))]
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

pub fn explain(path: &Path, cause: rusqlite::Error) -> StoreError {
    use rusqlite::{Error, ErrorCode};
    let path = path.to_owned();
    match (cause.sqlite_error_code(), &cause) {
        (Some(ErrorCode::DiskFull), _) => StoreError::Full(path),
        (Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase), _)
        | (_, Error::FromSqlConversionFailure(..) | Error::QueryReturnedNoRows) => {
            StoreError::Damaged { path, cause: cause.to_string() }
        }
        _ => StoreError::Failed { path, cause },
    }
}
