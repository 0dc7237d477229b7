//! A task's own temporary folder, for `TMPDIR`.
//!
//! It lies directly in a directory such as `/var/tmp`, under a name that nobody can foresee. A common
//! parent there could be taken by any user beforehand.

use std::{
    fs::{DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, fchown},
    path::{Path, PathBuf},
    time::SystemTime,
};

use uuid::Uuid;

use super::{Error, error::Context};
use crate::{model::User, os::disk};

const PREFIX: &str = "berth-task-";
/// Few, because the path of a socket in the folder may have only 107 bytes.
const ID_DIGITS: usize = 8;

pub(super) fn random_path(scratch_dir: &Path) -> PathBuf {
    scratch_dir.join(format!("{PREFIX}{:0ID_DIGITS$x}", Uuid::new_v4().as_fields().0))
}

pub fn is_name(name: &str) -> bool {
    let id = name.strip_prefix(PREFIX).unwrap_or_default();
    id.len() == ID_DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Fails if a task's folder could not be made.
pub fn self_test(scratch_dir: &Path) -> Result<(), Error> {
    let any_user = User { uid: 65534, gid: 65534, ..User::root() };
    let trial = Scratch::create(&random_path(scratch_dir), &any_user);
    let removed = trial.map(|trial| _ = trial.remove_if_empty());
    removed.context(|| format!("make a temporary folder in {}", scratch_dir.display()))
}

/// While this lives, it holds a lock that keeps the agent from removing the folder.
pub struct Scratch {
    path: PathBuf,
    dir: File,
}

impl Scratch {
    pub fn create(path: &Path, user: &User) -> io::Result<Self> {
        DirBuilder::new().mode(0o700).create(path)?;
        let dir = disk::open_dir_nofollow(path)?;
        dir.lock_shared()?;
        let scratch = Self { path: path.to_owned(), dir };
        match fchown(&scratch.dir, Some(user.uid), Some(user.gid)) {
            Ok(()) => Ok(scratch),
            Err(error) => {
                scratch.remove_if_empty();
                Err(error)
            }
        }
    }

    /// Returns the folder if the task has left something in it.
    pub fn remove_if_empty(self) -> Option<Self> {
        std::fs::remove_dir(&self.path).is_err().then_some(self)
    }

    /// This may take long.
    pub fn remove(self) -> io::Result<()> {
        disk::remove_owners_files(&self.path)
    }

    /// Its time of retention counts from now.
    pub fn keep(self) -> io::Result<()> {
        self.dir.set_modified(SystemTime::now())
    }
}
