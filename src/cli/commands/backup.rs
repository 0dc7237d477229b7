//! `berth backup`.

use std::{
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    cli::{
        client::{MasterFlag, answer, failure},
        master_revision,
    },
    rpc::pb,
};

#[derive(clap::Args)]
pub struct Args {
    /// It will hold the cluster's keys and jobs' environments, so only you can read it
    file: PathBuf,
    #[command(flatten)]
    master: MasterFlag,
}

/// An earlier file of that name is replaced only by a copy that is whole.
pub async fn run(Args { file, master }: Args) -> Result<u8> {
    let path = std::path::absolute(&file)?;
    let dir = path.parent().unwrap_or(&path);
    let cannot_write = || format!("cannot write {}", file.display());
    ensure!(
        may_replace(&path),
        "{} is there, and is not an earlier backup\n  help: give another name",
        file.display()
    );
    let mut client = master.connect().await?;
    master_revision::require_current(&client, "backups").await?;
    let mut copy = tempfile::NamedTempFile::new_in(dir).with_context(cannot_write)?;
    let mut pieces = answer(client.backup(pb::BackupRequest {}).await)?;
    while let Some(piece) = pieces.message().await.map_err(failure)? {
        copy.write_all(&piece.data).with_context(cannot_write)?;
    }
    copy.as_file().sync_all().with_context(cannot_write)?;
    copy.persist(&path).with_context(cannot_write)?;
    fs_err::File::open(dir)?.sync_all()?;
    Ok(0)
}

/// A store that is in use has a log beside it.
fn may_replace(path: &Path) -> bool {
    let Ok(found) = path.symlink_metadata() else { return true };
    let mut header = [0; 16];
    found.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok()
        && header == *b"SQLite format 3\0"
        && !Path::new(&format!("{}-wal", path.display())).exists()
}
