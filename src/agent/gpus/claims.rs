//! Host-wide claims on GPUs, so that two agents, such as a daemon and a `run --local`, never grant
//! the same one.
//!
//! A claim is a file, `UUID[+ATTEMPT][@DEVICE.INODE]`. The name has the attempt if the GPU is shared,
//! and identifies `--dev-root` if that is not `/dev`. A claim outlasts the agent that wrote it, and is
//! stale only when its executor is gone and its cgroups are empty.
//!
//! This blocks. It touches the claims' directory, and the sockets and cgroups that claims name.

use std::{
    ffi::{OsStr, OsString},
    fs::{DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    containerizer::Cgroups,
    model::{AttemptId, BusyGpus, Withheld},
    os::if_present,
    spool,
};

/// Not inside `/run/berth`, which a service manager may empty when the master stops.
const HOST_WIDE_DIR: &str = "/run/berth-claims";

#[derive(Clone)]
pub struct Claims {
    dir: PathBuf,
    /// Ends each file's name. It keeps apart the claims of agents with different `--dev-root`s.
    suffix: String,
}

#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub attempt: AttemptId,
    pub user: String,
    /// The attempt's directory, where its executor listens.
    pub dir: PathBuf,
    pub cgroups: Cgroups,
    /// Whether the attempt has only a share of the GPU, so that its agent may grant further shares.
    #[serde(default)]
    pub is_share: bool,
}

impl Claims {
    /// The claims on the GPUs whose device nodes are in `dev_root`.
    pub fn host_wide(dev_root: &Path) -> Self {
        let inode_of = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        let suffix = match inode_of(dev_root) {
            Some(own @ (device, inode)) if Some(own) != inode_of(Path::new("/dev")) => {
                format!("@{device}.{inode}")
            }
            _ => String::new(),
        };
        Self { dir: HOST_WIDE_DIR.into(), suffix }
    }

    /// For simulated GPUs, which no other agent can see.
    pub fn private(dir: PathBuf) -> Self {
        Self { dir, suffix: String::new() }
    }

    /// Claims all of `gpus`, or claims none and returns false. After an error, call `release`.
    pub fn take(&self, gpus: &[String], claim: &Claim) -> io::Result<bool> {
        if gpus.is_empty() {
            return Ok(true);
        }
        let _lock = self.lock()?;
        let names = self.file_names()?;
        for gpu in gpus {
            // A claim that cannot be read may be in force.
            let Ok(others) = self.read(&names, gpu) else { return Ok(false) };
            if others.iter().any(|(_, other)| claim.conflicts_with(other)) {
                return Ok(false);
            }
        }
        let sharer = if claim.is_share { format!("+{}", claim.attempt) } else { String::new() };
        let draft = self.dir.join("draft");
        for gpu in gpus {
            // By a rename, because scans read the claims without the lock.
            fs_err::write(&draft, serde_json::to_vec(claim)?)?;
            let name = format!("{}{sharer}{}", file_stem(gpu), self.suffix);
            fs_err::rename(&draft, self.dir.join(name))?;
        }
        Ok(true)
    }

    /// Removes the attempt's claims on `gpus`. Stale claims on them go too, because that of a share
    /// has a name of its own and would never be overwritten.
    pub fn release(&self, gpus: &[String], attempt: AttemptId) -> io::Result<()> {
        if gpus.is_empty() {
            return Ok(());
        }
        let _lock = self.lock()?;
        let names = self.file_names()?;
        for gpu in gpus {
            for (path, claim) in self.read(&names, gpu).unwrap_or_default() {
                if claim.attempt == attempt || !claim.is_in_force() {
                    fs_err::remove_file(path)?;
                }
            }
        }
        // This succeeds only once the last claim is gone.
        std::fs::remove_dir(&self.dir).ok();
        Ok(())
    }

    /// Those of `gpus` that have a claim in force, or one that cannot be read.
    pub fn claimed_among(&self, gpus: &[String]) -> BusyGpus {
        let names = self.file_names();
        let unreadable =
            |error: &io::Error| format!("{error}; delete it once nothing uses this GPU");
        let mut claimed = BusyGpus::new();
        for gpu in gpus {
            let why = match names.as_ref().map(|names| self.read(names, gpu)) {
                Ok(Ok(claims)) => match claims.iter().find(|(_, claim)| claim.is_in_force()) {
                    Some((_, Claim { user, .. })) => format!(
                        "held by a task of {user} that another Berth agent on this host started"
                    ),
                    None => continue,
                },
                Ok(Err(error)) => unreadable(&error),
                Err(error) => unreadable(error),
            };
            claimed.insert(gpu.clone(), Withheld::busy(why));
        }
        claimed
    }

    fn file_names(&self) -> io::Result<Vec<OsString>> {
        let entries = if_present(fs_err::read_dir(&self.dir))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name())).collect()
    }

    /// Each claim on the GPU whose file is among `names`, with that file's path.
    fn read(&self, names: &[OsString], gpu: &str) -> io::Result<Vec<(PathBuf, Claim)>> {
        let stem = file_stem(gpu);
        let mut claims = Vec::new();
        for name in names.iter().filter(|name| self.is_claim_on(name, &stem)) {
            let path = self.dir.join(name);
            let Some(bytes) = if_present(fs_err::read(&path))? else { continue };
            let claim = serde_json::from_slice(&bytes).map_err(|error| {
                io::Error::other(format!("the claim {} is damaged: {error}", path.display()))
            })?;
            claims.push((path, claim));
        }
        Ok(claims)
    }

    fn is_claim_on(&self, name: &OsStr, stem: &str) -> bool {
        let after_stem = name.to_str().and_then(|name| name.strip_prefix(stem));
        match after_stem.and_then(|rest| rest.strip_suffix(&self.suffix)) {
            Some(sharer) => sharer.is_empty() || (sharer.starts_with('+') && !sharer.contains('@')),
            None => false,
        }
    }

    /// Locks the directory itself. That is removed with the last claim, so if it has gone while we
    /// waited for the lock, we make it anew and try again.
    fn lock(&self) -> io::Result<File> {
        loop {
            let opened = match DirBuilder::new().mode(0o700).create(&self.dir) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    let problem = format!("cannot make {}: {error}", self.dir.display());
                    return Err(io::Error::new(error.kind(), problem));
                }
                _ => File::open(&self.dir),
            };
            let dir = match opened {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            dir.lock()?;
            if dir.metadata()?.nlink() > 0 {
                return Ok(dir);
            }
        }
    }
}

impl Claim {
    fn conflicts_with(&self, other: &Self) -> bool {
        let is_same_agent = self.dir.parent() == other.dir.parent();
        let may_share = self.is_share && other.is_share && is_same_agent;
        self.attempt != other.attempt && !may_share && other.is_in_force()
    }

    /// The executor is checked first: once that is gone, nothing new can enter the cgroups.
    fn is_in_force(&self) -> bool {
        spool::has_executor(&self.dir) || self.cgroups.has_processes().unwrap_or(true)
    }
}

/// With older drivers, the UUID of a MIG instance has slashes.
fn file_stem(gpu: &str) -> String {
    gpu.replace('/', "_")
}
