//! Emptying and removing cgroups. Every step is safe to repeat.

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

use super::Cgroups;
use crate::containerizer::{Error, error::Context};

/// How many processes are killed at a time: each takes a descriptor.
const BATCH: usize = 64;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Cgroups {
    /// Kills what is inside, waits until it is gone, however long that takes, and removes the
    /// directories. Taking a rule away closes no descriptor, so only after this is a GPU free.
    pub fn destroy(&self) -> Result<(), Error> {
        self.0.iter().rev().try_for_each(|dir| {
            destroy(&dir.path).context(|| format!("remove the cgroup {}", dir.path.display()))
        })
    }

    /// The kernel refuses if anything is inside, which is then as it should be.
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
            let children = children(&dir.path)?;
            names.extend(children.iter().filter_map(|c| Some(c.file_name()?.to_str()?.to_owned())));
        }
        Ok(names)
    }
}

fn destroy(path: &Path) -> io::Result<()> {
    let mut pause = Duration::from_micros(100);
    loop {
        match fs::remove_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            removed => return or_gone(removed),
        }
        let killed_any = kill_some(path)?;
        children(path)?.iter().try_for_each(|child| destroy(child))?;
        if !killed_any {
            // A process that has exited is no longer listed, but may not have left yet, and v1
            // has no event for that.
            thread::sleep(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

fn kill_some(path: &Path) -> io::Result<bool> {
    let open = |pid: Pid| Some((pid, pidfd_open(pid, PidfdFlags::empty()).ok()?));
    let mut victims: Vec<_> = processes(path)?.into_iter().take(BATCH).filter_map(open).collect();
    // A pid may have passed to a stranger before we opened it. If it is still listed, it has not.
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
    let listed = or_gone(fs::read_to_string(path.join("cgroup.procs")))?;
    Ok(listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect())
}

pub fn children(path: &Path) -> io::Result<Vec<PathBuf>> {
    let entries: Vec<fs::DirEntry> = or_gone(fs::read_dir(path).and_then(Iterator::collect))?;
    let is_cgroup = |entry: &&fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    Ok(entries.iter().filter(is_cgroup).map(fs::DirEntry::path).collect())
}

/// A cgroup that is gone, or going, has nothing in it.
fn or_gone<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => {
            Ok(T::default())
        }
        result => result,
    }
}
