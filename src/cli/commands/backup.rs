//! `berth backup`.

use std::{io::Write, path::PathBuf};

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
    let is_special = path.symlink_metadata().is_ok_and(|found| !found.is_file());
    ensure!(
        !is_special,
        "{} is not a plain file\n  help: give the name of the copy",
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
