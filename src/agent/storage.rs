//! The agent's folder.
//!
//! ```text
//! STATE-DIR/agent/
//!   lock
//!   identity.json      who the agent is, and the format of all the rest; synced to disk
//!   credentials.pem    its key and certificate, if it has joined a master over TCP
//!   quarantine.json    the GPUs that are out of service; synced to disk
//!   live/ATTEMPT/      an attempt whose last update the master has yet to acknowledge
//!   ended/ATTEMPT/     its journal and output, until they expire
//!   damaged/ATTEMPT/   the same, for one with a file that could not be read; never removed
//!   images/            the cache of images, unless `--image-dir` puts it elsewhere
//!   claims/            claims on simulated GPUs
//! ```

use std::{
    io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    containerizer::Cgroups,
    model::{AttemptId, AttemptReport},
    os::{disk, if_present, state_dir::StateDir},
    spool,
};

/// Executors outlive upgrades, so a later version must go on reading live attempts as they are.
const FORMAT: u32 = 1;
const IDENTITY: &str = "identity.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    format: u32,
    pub id: Uuid,
    /// The boot that `live` belongs to.
    pub boot_id: String,
    pub cluster_id: Option<String>,
    /// Where the last agent put its tasks.
    pub parent_cgroups: Cgroups,
    /// What it fenced.
    #[serde(default)]
    pub fences: Vec<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub report: AttemptReport,
    pub cgroups: Cgroups,
}

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum AttemptDir {
    Live,
    Ended,
    Damaged,
}

#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error(
        "{} has format {found}, and this version of Berth reads up to {FORMAT}\n  \
         help: install the newer version again", path.display()
    )]
    Newer { path: PathBuf, found: u32 },
    #[error(
        "{} is damaged: {cause}\n  help: restore it; or delete it and run `berth agents remove` \
         for this host, which gives up its tasks", path.display()
    )]
    Damaged { path: PathBuf, cause: serde_json::Error },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Identity {
    pub fn new(boot_id: String) -> Self {
        let (id, parent_cgroups) = (Uuid::new_v4(), Cgroups::default());
        Self { format: FORMAT, id, boot_id, cluster_id: None, parent_cgroups, fences: Vec::new() }
    }
}

pub struct Storage(pub StateDir);

impl Storage {
    pub fn root(&self) -> &Path {
        &self.0.path
    }

    pub fn read_identity(&self) -> Result<Option<Identity>, IdentityError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = self.root().join(IDENTITY);
        let Some(bytes) = if_present(fs_err::read(&path))? else { return Ok(None) };
        let damaged = |cause| IdentityError::Damaged { path: path.clone(), cause };
        match serde_json::from_slice(&bytes).map_err(damaged)? {
            Versioned { format: found } if found > FORMAT => {
                Err(IdentityError::Newer { path, found })
            }
            _ => serde_json::from_slice(&bytes).map_err(damaged),
        }
    }

    pub fn write_identity(&self, identity: &Identity) -> io::Result<()> {
        disk::replace(&self.root().join(IDENTITY), &serde_json::to_vec_pretty(identity)?)
    }

    pub fn credentials(&self) -> PathBuf {
        self.root().join("credentials.pem")
    }

    pub fn forget_identity(&self) -> io::Result<()> {
        if self.credentials().exists() {
            fs_err::remove_file(self.credentials())?;
        }
        fs_err::remove_file(self.root().join(IDENTITY))
    }

    pub fn make_shelves(&self) -> io::Result<()> {
        [AttemptDir::Live, AttemptDir::Ended]
            .into_iter()
            .try_for_each(|s| fs_err::create_dir_all(self.shelf(s)))
    }

    pub fn shelf(&self, shelf: AttemptDir) -> PathBuf {
        self.root().join(<&str>::from(shelf))
    }

    pub fn dir(&self, shelf: AttemptDir, attempt: AttemptId) -> PathBuf {
        self.shelf(shelf).join(attempt.to_string())
    }

    pub fn attempts_on(&self, shelf: AttemptDir) -> io::Result<Vec<AttemptId>> {
        let mut attempts = Vec::new();
        for entry in fs_err::read_dir(self.shelf(shelf))? {
            attempts.extend(entry?.file_name().to_str().and_then(|n| n.parse::<AttemptId>().ok()));
        }
        Ok(attempts)
    }

    /// Looks in the order in which a directory moves, so that a move cannot hide it.
    pub fn find(&self, attempt: AttemptId) -> io::Result<Option<spool::OpenDir>> {
        for shelf in [AttemptDir::Live, AttemptDir::Ended, AttemptDir::Damaged] {
            let dir = self.dir(shelf, attempt);
            // A path can be looked up even when no descriptor is to be had.
            match dir.metadata().and_then(|_| spool::OpenDir::open(&dir)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                found => return found.map(Some),
            }
        }
        Ok(None)
    }

    /// It is whole before there is an executor, so a torn one belongs to an attempt that never ran.
    pub fn write_record(&self, record: &Record) -> io::Result<()> {
        let path = self.dir(AttemptDir::Live, record.report.id).join(spool::RECORD);
        fs_err::write(path, serde_json::to_vec(record)?)
    }

    pub fn read_record(&self, attempt: AttemptId) -> io::Result<Record> {
        let path = self.dir(AttemptDir::Live, attempt).join(spool::RECORD);
        let damaged =
            |why: String| io::Error::other(format!("{} is damaged: {why}", path.display()));
        let bytes = fs_err::read(&path)?;
        let record: Record = serde_json::from_slice(&bytes).map_err(|e| damaged(e.to_string()))?;
        // We will kill whatever is in these cgroups.
        match record.report.id == attempt && record.cgroups.is_named(&attempt.to_string()) {
            true => Ok(record),
            false => Err(damaged("it names another attempt".to_owned())),
        }
    }

    pub fn archive(&self, attempt: AttemptId, to: AttemptDir) -> io::Result<()> {
        let archived = self.dir(to, attempt);
        fs_err::create_dir_all(self.shelf(to))?;
        match fs_err::rename(self.dir(AttemptDir::Live, attempt), &archived) {
            // It never started.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            moved => moved?,
        }
        // The brief may hold credentials, so it is not kept even as evidence.
        let spent: &[&str] = match to {
            AttemptDir::Ended => {
                &[spool::EXECUTOR_CONFIG, spool::RECORD, spool::SOCKET, spool::LOG]
            }
            _ => &[spool::EXECUTOR_CONFIG],
        };
        for name in spent {
            // Each may be gone already, and goes with the directory at the latest.
            std::fs::remove_file(archived.join(name)).ok();
        }
        Ok(())
    }
}
