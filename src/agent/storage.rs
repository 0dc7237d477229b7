//! The layout of the agent's state directory. Every method that does more than build a path blocks.
//!
//! ```text
//! STATE-DIR/agent/
//!   lock
//!   identity.json      who the agent is, and the format of all the rest; synced to disk
//!   credentials.pem    its key and certificate, if it has joined a master over TCP
//!   quarantine.json    the GPUs that are out of service; synced to disk
//!   live/ATTEMPT/      an attempt whose last update the master has yet to acknowledge
//!   ended/ATTEMPT/     its record, journal and output, until they expire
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
    model::{AttemptId, AttemptReport, Outcome, Reason, TaskState, Time, Update},
    os::{disk, if_present, state_dir::StateDir},
    spool::{self, journal},
};

/// Executors outlive upgrades, so a later version must go on reading live attempts as they are.
const FORMAT: u32 = 1;
const IDENTITY: &str = "identity.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    format: u32,
    pub id: Uuid,
    /// The boot in which the attempts in `live/` were started.
    pub boot_id: String,
    pub cluster_id: Option<String>,
    /// The cgroup under which the last agent put its tasks.
    pub parent_cgroups: Cgroups,
    /// The cgroups that the last agent fenced.
    #[serde(default)]
    pub fences: Vec<PathBuf>,
}

/// What a later agent needs to take an attempt back.
#[derive(Debug, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub report: AttemptReport,
    pub cgroups: Cgroups,
}

/// Which of the three parent directories holds an attempt's own.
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
        Self {
            format: FORMAT,
            id: Uuid::new_v4(),
            boot_id,
            cluster_id: None,
            parent_cgroups: Cgroups::default(),
            fences: Vec::new(),
        }
    }

    /// Eight characters that tell this agent's cgroups and fences from another's on the same host.
    pub fn short_id(&self) -> String {
        format!("{:08x}", self.id.as_fields().0)
    }

    /// The name of the cgroup that holds this agent's tasks.
    pub fn cgroup_name(&self) -> String {
        format!("berth-{}", self.short_id())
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

    pub fn pinned_cpus(&self) -> PathBuf {
        self.root().join("pinned-cpus")
    }

    pub fn quarantine(&self) -> PathBuf {
        self.root().join("quarantine.json")
    }

    pub fn simulated_claims(&self) -> PathBuf {
        self.root().join("claims")
    }

    /// The next agent then joins as a new one.
    pub fn remove_identity(&self) -> io::Result<()> {
        if self.credentials().exists() {
            fs_err::remove_file(self.credentials())?;
        }
        fs_err::remove_file(self.root().join(IDENTITY))
    }

    pub fn make_attempt_dirs(&self) -> io::Result<()> {
        fs_err::create_dir_all(self.parent_dir(AttemptDir::Live))?;
        fs_err::create_dir_all(self.parent_dir(AttemptDir::Ended))
    }

    pub fn parent_dir(&self, kind: AttemptDir) -> PathBuf {
        self.root().join(<&str>::from(kind))
    }

    pub fn dir(&self, kind: AttemptDir, attempt: AttemptId) -> PathBuf {
        self.parent_dir(kind).join(attempt.to_string())
    }

    pub fn attempts_in(&self, kind: AttemptDir) -> io::Result<Vec<AttemptId>> {
        let mut attempts = Vec::new();
        for entry in fs_err::read_dir(self.parent_dir(kind))? {
            if let Some(Ok(attempt)) = entry?.file_name().to_str().map(str::parse) {
                attempts.push(attempt);
            }
        }
        Ok(attempts)
    }

    /// Opens the attempt's directory, wherever it is. The search follows the order in which a
    /// directory moves, so that a move at the same time cannot hide it.
    pub fn find(&self, attempt: AttemptId) -> io::Result<Option<spool::OpenDir>> {
        for kind in [AttemptDir::Live, AttemptDir::Ended, AttemptDir::Damaged] {
            let dir = self.dir(kind, attempt);
            // `metadata` needs no descriptor, so it tells "not here" from "out of descriptors".
            match dir.metadata().and_then(|_| spool::OpenDir::open(&dir)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                found => return found.map(Some),
            }
        }
        Ok(None)
    }

    /// Empty if the attempt has no directory.
    pub fn read_journal(&self, attempt: AttemptId) -> io::Result<Vec<Update>> {
        match self.find(attempt)? {
            Some(dir) => journal::read(dir.path()),
            None => Ok(Vec::new()),
        }
    }

    /// The same, for an attempt that has been archived. One whose end a full disk kept from being
    /// written gets that end again, so that its task runs elsewhere or later.
    pub fn read_archived_journal(&self, attempt: AttemptId) -> io::Result<Vec<Update>> {
        match end_of_unstarted(&self.dir(AttemptDir::Ended, attempt), attempt) {
            Some(end) => Ok(vec![end]),
            None => self.read_journal(attempt),
        }
    }

    /// For an attempt that has no executor to write its journal.
    pub fn append_update(&self, kind: AttemptDir, update: &Update) -> io::Result<()> {
        let dir = self.dir(kind, update.attempt);
        fs_err::create_dir_all(&dir)?;
        journal::Journal::open(&dir)?.append(update)
    }

    /// The write need not be atomic: it ends before there is an executor, so a torn record belongs
    /// to an attempt that never ran.
    pub fn write_record(&self, record: &AttemptRecord) -> io::Result<()> {
        let path = self.dir(AttemptDir::Live, record.report.id).join(spool::RECORD);
        fs_err::write(path, serde_json::to_vec(record)?)
    }

    pub fn read_record(&self, attempt: AttemptId) -> io::Result<AttemptRecord> {
        let path = self.dir(AttemptDir::Live, attempt).join(spool::RECORD);
        let damaged =
            |why: String| io::Error::other(format!("{} is damaged: {why}", path.display()));
        let bytes = fs_err::read(&path)?;
        let record: AttemptRecord =
            serde_json::from_slice(&bytes).map_err(|e| damaged(e.to_string()))?;
        // The agent will kill whatever is in these cgroups, so they must be the attempt's own.
        if record.report.id != attempt || !record.cgroups.is_named(&attempt.to_string()) {
            return Err(damaged("it names another attempt".to_owned()));
        }
        Ok(record)
    }

    /// Moves the attempt's directory out of `live/`, and removes the files that are no longer needed.
    pub fn archive(&self, attempt: AttemptId, to: AttemptDir) -> io::Result<()> {
        let archived = self.dir(to, attempt);
        fs_err::create_dir_all(self.parent_dir(to))?;
        match fs_err::rename(self.dir(AttemptDir::Live, attempt), &archived) {
            // The attempt never started.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            moved => moved?,
        }
        // The executor's config may hold credentials, so not even a damaged attempt keeps it.
        let unneeded: &[&str] = match to {
            AttemptDir::Ended => &[spool::EXECUTOR_CONFIG, spool::SOCKET, spool::LOG],
            _ => &[spool::EXECUTOR_CONFIG],
        };
        for name in unneeded {
            // It may be gone already. If it cannot be removed now, it goes with the directory.
            std::fs::remove_file(archived.join(name)).ok();
        }
        Ok(())
    }
}

/// An executor starts nothing before its first update is written, so an empty journal proves that
/// the attempt never ran. A missing directory or a damaged journal proves nothing.
fn end_of_unstarted(dir: &Path, attempt: AttemptId) -> Option<Update> {
    let is_empty = dir.is_dir() && journal::read(dir).is_ok_and(|updates| updates.is_empty());
    is_empty.then(|| Update {
        uuid: uuid::Uuid::new_v4(),
        attempt,
        state: TaskState::Failed,
        time: Time::now(),
        outcome: Outcome::because(
            Reason::HostFault,
            "it never started, and its agent could not record why",
        ),
        gpus: Vec::new(),
        usage: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_empty_journal_makes_an_archived_attempt_a_host_fault() {
        let dir = tempfile::tempdir().unwrap();
        let attempt = AttemptId(uuid::Uuid::new_v4());
        assert_eq!(end_of_unstarted(&dir.path().join("expired"), attempt), None);
        let mut journal = journal::Journal::open(dir.path()).unwrap();
        let end = end_of_unstarted(dir.path(), attempt).unwrap();
        assert_eq!(end.outcome.reason, Some(Reason::HostFault));
        journal.append(&Update { state: TaskState::Starting, ..end }).unwrap();
        assert_eq!(end_of_unstarted(dir.path(), attempt), None);
    }
}
