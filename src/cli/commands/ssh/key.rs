//! The key with which `ssh` logs in to tasks. The tunnel has authenticated both ends already, but
//! sshd lets nobody in without a key, so Berth makes one.

use std::{
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, anyhow, ensure};

use crate::cli::saved_login;

pub fn default_path() -> Result<PathBuf> {
    let dir = saved_login::directory().context("there is no home to keep a key in; set HOME")?;
    Ok(std::path::absolute(dir.join("ssh_key"))?)
}

/// Makes the key unless it exists. Of several processes that try at once, the first one's counts.
pub fn create_if_missing(path: &Path) -> Result<()> {
    let Some(dir) = path.parent().filter(|_| !path.exists()) else { return Ok(()) };
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
    let scratch = made.and_then(|()| tempfile::tempdir_in(dir)).map_err(|error| {
        anyhow!(
            "cannot write in {}: {error}\n  help: set XDG_CONFIG_HOME to a folder of yours",
            dir.display()
        )
    })?;
    let new = scratch.path().join("key");
    ssh_keygen(&["-q", "-t", "ed25519", "-N", "", "-C", "berth"], &new)?;
    match tempfile::TempPath::try_from_path(new)?.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.into()),
        _ => Ok(()),
    }
}

/// As a line of `authorized_keys`.
pub fn public_key(path: &Path) -> Result<Vec<u8>> {
    ssh_keygen(&["-y", "-P", ""], path)
}

fn ssh_keygen(flags: &[&str], key: &Path) -> Result<Vec<u8>> {
    let mut command = Command::new("ssh-keygen");
    let ran = command.args(flags).arg("-f").arg(key).stdin(Stdio::null()).output();
    let ran = ran.map_err(|error| {
        anyhow!("cannot run ssh-keygen: {error}\n  help: install openssh-client")
    })?;
    ensure!(
        ran.status.success(),
        "ssh-keygen has failed: {}\n  help: delete {}, and Berth makes a new key",
        String::from_utf8_lossy(&ran.stderr).trim(),
        key.display()
    );
    Ok(ran.stdout)
}
