//! Host-wide claims on GPUs, so that two agents, such as a daemon and a `run --local`, never grant
//! the same one.
//!
//! A claim is a file named by the GPU's UUID and, if the GPU is shared, by the attempt. It outlasts the agent that wrote it, and is stale
//! only when its executor is gone and its cgroups are empty.

use std::{
    ffi::OsString,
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

/// Apart from `/run/berth`, which a service manager may empty when the master stops.
const HOST_WIDE: &str = "/run/berth-claims";

#[derive(Clone)]
pub struct Claims {
    dir: PathBuf,
    /// Keeps the GPUs of another `--dev-root` apart.
    suffix: String,
}

#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub attempt: AttemptId,
    pub user: String,
    /// Where its executor listens.
    pub dir: PathBuf,
    pub cgroups: Cgroups,
    /// Its agent may put other such attempts on the GPU.
    #[serde(default)]
    pub is_share: bool,
}

impl Claims {
    pub fn host_wide(dev_root: &Path) -> Self {
        let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        let other = identity(dev_root).filter(|own| Some(*own) != identity(Path::new("/dev")));
        let suffix = other.map(|(device, inode)| format!("@{device}.{inode}")).unwrap_or_default();
        Self { dir: HOST_WIDE.into(), suffix }
    }

    pub fn private(dir: PathBuf) -> Self {
        Self { dir, suffix: String::new() }
    }

    /// Takes all of `gpus`, or none and says `false`. On error, `release` undoes what was done.
    pub fn take(&self, gpus: &[String], claim: &Claim) -> io::Result<bool> {
        if gpus.is_empty() {
            return Ok(true);
        }
        let _lock = self.lock()?;
        let is_rival = |other: &Claim| {
            let is_sharer =
                claim.is_share && other.is_share && other.dir.parent() == claim.dir.parent();
            other.attempt != claim.attempt && !is_sharer && other.holds()
        };
        let names = self.list()?;
        let is_anothers = |gpu: &String| {
            self.read(&names, gpu).map_or(true, |all| all.iter().any(|(_, other)| is_rival(other)))
        };
        if gpus.iter().any(is_anothers) {
            return Ok(false);
        }
        for gpu in gpus {
            let draft = self.dir.join("draft");
            fs_err::write(&draft, serde_json::to_vec(claim)?)?;
            let sharer = if claim.is_share { format!("+{}", claim.attempt) } else { String::new() };
            fs_err::rename(
                draft,
                self.dir.join(format!("{}{sharer}{}", gpu.replace('/', "_"), self.suffix)),
            )?;
        }
        Ok(true)
    }

    pub fn release(&self, gpus: &[String], attempt: AttemptId) -> io::Result<()> {
        if gpus.is_empty() {
            return Ok(());
        }
        let _lock = self.lock()?;
        let names = self.list()?;
        for gpu in gpus {
            // Stale ones go too, or those of shares would stay for ever.
            let all = self.read(&names, gpu).unwrap_or_default().into_iter();
            all.filter(|(_, claim)| claim.attempt == attempt || !claim.holds())
                .try_for_each(|(path, _)| fs_err::remove_file(path))?;
        }
        // This works only when the last claim is gone.
        std::fs::remove_dir(&self.dir).ok();
        Ok(())
    }

    pub fn busy_among(&self, gpus: &[String]) -> BusyGpus {
        let names = self.list().map_err(|error| error.to_string());
        let read =
            |gpu: &String| self.read(names.as_ref()?, gpu).map_err(|error| error.to_string());
        let explain = |gpu: &String| match read(gpu) {
            Ok(all) => all.into_iter().find(|(_, claim)| claim.holds()).map(|(_, claim)| {
                format!(
                    "held by a task of {} that another Berth agent on this host started",
                    claim.user
                )
            }),
            Err(error) => Some(format!("{error}; delete it once nothing uses this GPU")),
        };
        gpus.iter().filter_map(|gpu| Some((gpu.clone(), Withheld::busy(explain(gpu)?)))).collect()
    }

    fn list(&self) -> io::Result<Vec<OsString>> {
        let entries = if_present(fs_err::read_dir(&self.dir))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name())).collect()
    }

    /// Each claim on the GPU that is among `names`, with its file.
    fn read(&self, names: &[OsString], gpu: &str) -> io::Result<Vec<(PathBuf, Claim)>> {
        let (mut claims, gpu) = (Vec::new(), gpu.replace('/', "_"));
        for name in names {
            let rest =
                name.to_str().and_then(|name| name.strip_prefix(&gpu)?.strip_suffix(&self.suffix));
            if rest.is_some_and(|rest| {
                rest.is_empty() || (rest.starts_with('+') && !rest.contains('@'))
            }) && let path = self.dir.join(name)
                && let Some(bytes) = if_present(fs_err::read(&path))?
            {
                let damaged = |error| {
                    io::Error::other(format!("the claim {} is damaged: {error}", path.display()))
                };
                claims.push((path.clone(), serde_json::from_slice(&bytes).map_err(damaged)?));
            }
        }
        Ok(claims)
    }

    /// The directory is its own lock, and goes with the last claim, so the one that we have
    /// waited for may be gone.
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
    /// In this order: once the executor is gone, nothing new can enter the cgroups.
    fn holds(&self) -> bool {
        spool::has_executor(&self.dir) || self.cgroups.has_processes().unwrap_or(true)
    }
}
