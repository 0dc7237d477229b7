//! Detects that the kernel's OOM killer has killed one of a task's processes.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::event::{EventfdFlags, eventfd};

use super::{Cgroups, Controller, Directory, Version, cgroups::write};
use crate::containerizer::{Error, error::Context};

pub struct MemoryWatch {
    /// The cgroup file that has the `oom_kill` counter.
    counters: PathBuf,
    /// An eventfd that becomes readable just before the OOM killer picks a process. Only v1 has
    /// one: there the kernel kills a single process, and the executor must kill the rest. On v2,
    /// `memory.oom.group` makes the kernel kill them all.
    pub oom_eventfd: Option<OwnedFd>,
}

impl MemoryWatch {
    pub(in crate::containerizer) fn new(cgroups: &Cgroups) -> Result<Self, Error> {
        let Directory { path, version, .. } = cgroups.directory_of(Controller::Memory)?;
        if *version == Version::V2 {
            return Ok(Self { counters: path.join("memory.events"), oom_eventfd: None });
        }
        let counters = path.join("memory.oom_control");
        let oom_eventfd = register_oom_eventfd(path, &counters)
            .context(|| format!("watch {}", counters.display()))?;
        Ok(Self { counters, oom_eventfd: Some(oom_eventfd) })
    }

    pub fn has_killed(&self) -> io::Result<bool> {
        let counters = fs_err::read_to_string(&self.counters)?;
        let mut kill_counts = counters.lines().filter_map(|line| line.strip_prefix("oom_kill "));
        Ok(kill_counts.any(|count| count != "0"))
    }
}

fn register_oom_eventfd(cgroup: &Path, counters: &Path) -> io::Result<OwnedFd> {
    let oom_eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let counters = File::open(counters)?;
    let request = format!("{} {}", oom_eventfd.as_raw_fd(), counters.as_raw_fd());
    write(&cgroup.join("cgroup.event_control"), &request)?;
    Ok(oom_eventfd)
}
