//! Copies the store for `berth backup`, while the master goes on working.

use std::{fs::File, io::Read, path::Path, sync::Arc};

use tokio::task::spawn_blocking;
use tonic::Status;

use super::{Master, Sender};
use crate::{master::store::Store, model::AuditKind, os::disk, rpc::pb};

const PIECE_BYTES: u64 = 1 << 20;
const COPY_PREFIX: &str = "backup-in-progress-";

pub async fn send(
    master: &Master,
    by: String,
    client: &Sender<pb::BackupPiece>,
) -> Result<(), Status> {
    let path = master.read(|store| Ok(store.path().to_owned())).await?;
    let copy = Arc::new(blocking(move || copy_of(&path)).await?);
    master
        .engine
        .post_work(move |core| core.cluster.audit(&by, AuditKind::Store, "", "backup", ""));
    loop {
        let copy = copy.clone();
        let read = move || {
            let mut data = Vec::new();
            copy.as_ref().take(PIECE_BYTES).read_to_end(&mut data)?;
            Ok(data)
        };
        let data = blocking(read).await?;
        if data.is_empty() || client.send(Ok(pb::BackupPiece { data })).await.is_err() {
            return Ok(());
        }
    }
}

/// The file has no name by the time that it is returned.
fn copy_of(store: &Path) -> Result<File, Status> {
    let dir = store.parent().unwrap_or(store);
    if !disk::has_room_for_file(dir, fs_err::metadata(store)?.len()) {
        return Err(Status::resource_exhausted(format!(
            "the disk that holds {} has no room for a copy\n  help: free some space there",
            store.display()
        )));
    }
    let copy = tempfile::Builder::new().prefix(COPY_PREFIX).tempfile_in(dir)?;
    Store::back_up(store, copy.path())?;
    Ok(copy.into_file())
}

/// A master that has crashed during a backup has left its copy behind.
pub fn remove_unfinished_copies(dir: &Path) -> std::io::Result<()> {
    for entry in fs_err::read_dir(dir)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(COPY_PREFIX) {
            fs_err::remove_file(entry.path())?;
        }
    }
    Ok(())
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    spawn_blocking(work).await.map_err(|error| Status::unavailable(error.to_string()))?
}
