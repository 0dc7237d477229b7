//! What a job takes over from the process that submits it.

use std::{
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

use super::registry_login;
use crate::model::{Login, OpenFiles, OsText};

/// These name a terminal, a display or a socket that ends with the submitter's login session.
const SESSION_VARIABLES: [&str; 16] = [
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "GPG_TTY",
    "SSH_AGENT_PID",
    "SSH_AUTH_SOCK",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_TTY",
    "STY",
    "TMUX",
    "TMUX_PANE",
    "WAYLAND_DISPLAY",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_CLASS",
    "XDG_SESSION_ID",
    "XDG_SESSION_TYPE",
];

pub struct Submitter {
    /// An error if it has been deleted, which matters only to a job that needs it.
    pub directory: io::Result<PathBuf>,
    pub variables: Vec<(OsString, OsString)>,
    pub umask: u32,
    pub open_files: OpenFiles,
    /// Looks up a registry login by host and repository.
    pub find_login: fn(&str, &str) -> Option<Login>,
}

impl Submitter {
    /// This process.
    pub fn current() -> Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(Self {
            directory: env::current_dir(),
            variables: env::vars_os().collect(),
            umask: current_umask(),
            open_files: OpenFiles { soft, hard },
            find_login: registry_login::find,
        })
    }

    /// The variables that a task on the host's files inherits. `PWD` is true only if it `runs_here`.
    pub fn inherited_environment(&self, runs_here: bool) -> Vec<OsText> {
        let is_inherited = |name: &OsString| {
            !SESSION_VARIABLES.iter().any(|session| name == session) && (name != "PWD" || runs_here)
        };
        self.variables
            .iter()
            .filter(|(name, _)| is_inherited(name))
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
        let parts: Vec<&[u8]> = here.as_os_str().as_encoded_bytes().split(|&b| b == b'%').collect();
        Ok(PathBuf::from(OsString::from_vec(parts.join(&b"%%"[..]))).join(pattern))
    }

    fn directory(&self) -> io::Result<&Path> {
        self.directory.as_deref().map_err(|error| error.kind().into())
    }
}

/// The only way to read the umask is to set it.
fn current_umask() -> u32 {
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    mask.bits()
}
