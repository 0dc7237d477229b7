//! What a job takes over from the process that submits it.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::sys::{
    resource::{Resource, getrlimit},
    stat::{Mode, umask},
};
use strum::VariantArray;

use super::{file_search, registry_login, stale_variables::is_stale};
use crate::model::{Login, OpenFiles, OsText, SoftLimit};

pub struct Submitter {
    /// An error if it has been deleted, which matters only to a job that needs it.
    pub directory: io::Result<PathBuf>,
    pub variables: Vec<(OsString, OsString)>,
    pub umask: u32,
    pub open_files: OpenFiles,
    pub soft_limits: BTreeMap<SoftLimit, u64>,
    /// Whether none of the paths is a file.
    pub lacks_all: fn(&[PathBuf]) -> bool,
    /// Looks up a registry login by host and repository.
    pub find_login: fn(&str, &str) -> Option<Login>,
}

impl Submitter {
    /// This process.
    pub fn current() -> Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let soft_limit = |&limit: &SoftLimit| Ok((limit, getrlimit(limit.resource())?.0));
        Ok(Self {
            soft_limits: SoftLimit::VARIANTS.iter().map(soft_limit).collect::<Result<_>>()?,
            lacks_all: file_search::lacks_all,
            directory: env::current_dir(),
            variables: env::vars_os().collect(),
            umask: current_umask(),
            open_files: OpenFiles { soft, hard },
            find_login: registry_login::find,
        })
    }

    pub fn variable(&self, name: &str) -> Option<&OsString> {
        self.variables.iter().find(|(found, _)| found == name).map(|(_, value)| value)
    }

    /// Whether the submitter's shell would find no such program. False if a file server does not
    /// answer in time, since the job may be meant for a host where it does.
    pub fn lacks_program(&self, program: &Path) -> bool {
        let candidates: Vec<PathBuf> = if program.as_os_str().as_encoded_bytes().contains(&b'/') {
            vec![program.to_owned()]
        } else {
            let dirs = self.variable("PATH").into_iter().flat_map(env::split_paths);
            dirs.map(|dir| dir.join(program)).collect()
        };
        (self.lacks_all)(&candidates)
    }

    /// The variables that a task on the host's files inherits. `PWD` is true only if it `runs_here`.
    pub fn inherited_environment(&self, runs_here: bool) -> Vec<OsText> {
        self.variables
            .iter()
            .filter(|(name, value)| !is_stale(name, value, &self.variables))
            .filter(|(name, _)| name != "PWD" || runs_here)
            .map(|(name, value)| [name.as_encoded_bytes(), value.as_encoded_bytes()].join(&b'='))
            .map(OsText)
            .filter(|entry| entry.as_variable().is_some())
            .collect()
    }

    /// Makes a working directory absolute.
    pub fn resolve_workdir(&self, path: &Path) -> Result<PathBuf> {
        const UNKNOWN: &str = "cannot tell the current directory; give --workdir";
        let base =
            if path.is_absolute() { Path::new("/") } else { self.directory().context(UNKNOWN)? };
        // This only tidies a path that is absolute already.
        Ok(std::path::absolute(base.join(path))?)
    }

    /// Makes an `--output` pattern absolute. A `%` in the directory's name is escaped.
    pub fn resolve_output(&self, pattern: &Path) -> Result<PathBuf> {
        let here = self.directory().context("cannot tell the current directory")?;
        Ok(escape_percent(here).join(pattern))
    }

    fn directory(&self) -> io::Result<&Path> {
        self.directory.as_deref().map_err(|error| error.kind().into())
    }
}

/// Makes a path stand for itself in an `--output` pattern.
pub fn escape_percent(path: &Path) -> PathBuf {
    let parts: Vec<&[u8]> = path.as_os_str().as_encoded_bytes().split(|&b| b == b'%').collect();
    OsString::from_vec(parts.join(&b"%%"[..])).into()
}

/// The only way to read the umask is to set it.
fn current_umask() -> u32 {
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    mask.bits()
}
