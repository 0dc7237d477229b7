//! Tells whether the kernel has killed a task's process for want of memory.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::event::{EventfdFlags, eventfd};

use super::{Cgroups, Controller, Directory, Version, write};
use crate::containerizer::{Error, error::Context};

pub struct MemoryWatch {
    counters: PathBuf,
    /// Readable just before the kernel picks a victim. Only v1 needs it: there the kernel kills one
    /// process, and the rest is up to us. On v2, `memory.oom.group` has it kill them all.
    pub alarm: Option<OwnedFd>,
}

impl MemoryWatch {
    pub(in crate::containerizer) fn new(cgroups: &Cgroups) -> Result<Self, Error> {
        let Directory { path, version, .. } = cgroups.directory_of(Controller::Memory)?;
        let counters =
            path.join(if *version == Version::V1 { "memory.oom_control" } else { "memory.events" });
        let alarm = (*version == Version::V1).then(|| subscribe(path, &counters)).transpose();
        let alarm = alarm.context(|| format!("watch {}", counters.display()))?;
        Ok(Self { counters, alarm })
    }

    pub fn has_killed(&self) -> io::Result<bool> {
        let counters = fs_err::read_to_string(&self.counters)?;
        Ok(counters.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|n| n != "0"))
    }
}

fn subscribe(cgroup: &Path, counters: &Path) -> io::Result<OwnedFd> {
    let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let counters = File::open(counters)?;
    let request = format!("{} {}", alarm.as_raw_fd(), counters.as_raw_fd());
    write(&cgroup.join("cgroup.event_control"), &request)?;
    Ok(alarm)
}
