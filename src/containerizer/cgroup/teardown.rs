//! Kills a cgroup's processes and removes it. Every step is safe to repeat.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::{Errno, retry_on_intr},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

use super::{Cgroups, Directory};
use crate::containerizer::{Error, error::Context};

/// How many processes are killed at a time. Each needs a pidfd.
const KILL_BATCH_SIZE: usize = 64;
/// The wait between tries to remove an empty but busy cgroup doubles from the first to the second.
const MIN_RETRY_DELAY: Duration = Duration::from_micros(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

impl Cgroups {
    /// Kills every process inside, waits with no timeout until all are gone, and removes the
    /// directories. A GPU is free only after this: revoking a device rule closes no open
    /// descriptor.
    pub fn destroy(&self) -> Result<(), Error> {
        for Directory { path, .. } in self.0.iter().rev() {
            destroy(path).context(|| format!("remove the cgroup {}", path.display()))?;
        }
        Ok(())
    }

    /// Removes the directories that are empty. The kernel refuses to remove the others.
    pub fn remove_if_unused(&self) {
        for dir in &self.0 {
            fs::remove_dir(&dir.path).ok();
        }
    }

    pub fn has_processes(&self) -> io::Result<bool> {
        let mut unvisited: Vec<PathBuf> = self.0.iter().map(|dir| dir.path.clone()).collect();
        while let Some(path) = unvisited.pop() {
            if !processes(&path)?.is_empty() {
                return Ok(true);
            }
            unvisited.extend(children(&path)?);
        }
        Ok(false)
    }

    pub fn child_names(&self) -> io::Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for dir in &self.0 {
            for child in children(&dir.path)? {
                if let Some(name) = child.file_name().and_then(|name| name.to_str()) {
                    names.insert(name.to_owned());
                }
            }
        }
        Ok(names)
    }
}

fn destroy(path: &Path) -> io::Result<()> {
    let mut delay = MIN_RETRY_DELAY;
    loop {
        match fs::remove_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            removed => return empty_if_removed(removed),
        }
        let killed_any = kill_batch(path)?;
        for child in children(path)? {
            destroy(&child)?;
        }
        if !killed_any {
            // An exited process is no longer listed, but can keep the cgroup busy for a moment. v1
            // has no event for the end of that, so poll.
            thread::sleep(delay);
            delay = (delay * 2).min(MAX_RETRY_DELAY);
        }
    }
}

/// Kills some of the cgroup's processes and waits for them. Returns whether there were any.
fn kill_batch(path: &Path) -> io::Result<bool> {
    let mut victims = Vec::new();
    for pid in processes(path)?.into_iter().take(KILL_BATCH_SIZE) {
        if let Ok(pidfd) = pidfd_open(pid, PidfdFlags::empty()) {
            victims.push((pid, pidfd));
        }
    }
    // A pid may have been reused outside the cgroup before `pidfd_open`. One that is still listed
    // now has not been.
    let listed = processes(path)?;
    victims.retain(|(pid, _)| listed.contains(pid));
    for (_, pidfd) in &victims {
        match pidfd_send_signal(pidfd, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => return Err(error.into()),
        }
    }
    for (_, pidfd) in &victims {
        retry_on_intr(|| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], None))?;
    }
    Ok(!victims.is_empty())
}

pub(super) fn processes(path: &Path) -> io::Result<Vec<Pid>> {
    let listed = empty_if_removed(fs::read_to_string(path.join("cgroup.procs")))?;
    Ok(listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect())
}

pub fn children(path: &Path) -> io::Result<Vec<PathBuf>> {
    let entries: Vec<fs::DirEntry> =
        empty_if_removed(fs::read_dir(path).and_then(Iterator::collect))?;
    let is_cgroup = |entry: &&fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    Ok(entries.iter().filter(is_cgroup).map(fs::DirEntry::path).collect())
}

/// Treats a cgroup that has been removed, or is being removed, as empty.
pub(super) fn empty_if_removed<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => {
            Ok(T::default())
        }
        result => result,
    }
}
