//! Sends SIGTERM to a task's processes in its [`StopOrder`].
//!
//! A program that saves its state on SIGTERM may need its workers to do so. PyTorch's trainer, for
//! one, raises an error as soon as a `DataLoader` worker is killed.

use std::{
    collections::BTreeMap,
    fs, iter,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use procfs_core::{FromRead, process::Stat};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{PidfdFlags, pidfd_open},
};

use crate::model::StopOrder;

pub const EVERYONE: Pid = Pid::from_raw(-1);
/// The most processes between a worker and the one that it works for.
const MAX_HELPERS: usize = 8;
/// A shell runs its trap only after the child that it waits for has ended, so its subshells must
/// not be kept waiting.
const SHELLS: [&str; 11] =
    ["sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"];

/// The processes whose SIGTERM is held back.
#[derive(Default)]
pub struct Stop {
    families: Vec<Family>,
    /// Only the command has had SIGTERM, and the rest gets it when that ends.
    awaits_command: bool,
}

struct Family {
    /// Becomes readable when the parent has ended.
    parent: OwnedFd,
    workers: Vec<Pid>,
}

struct ProcessInfo {
    parent: i32,
    /// `None` for a process of another user.
    program: Option<PathBuf>,
    catches_sigterm: bool,
}

impl Stop {
    /// `command` is `None` if it has ended.
    pub fn begin(order: StopOrder, command: Option<Pid>) -> Self {
        match (order, command) {
            (StopOrder::Command, Some(command)) => {
                terminate(command);
                Self { awaits_command: true, ..Self::default() }
            }
            (StopOrder::WorkersLast, _) => Self::all_but_workers(),
            _ => {
                terminate_everyone();
                Self::default()
            }
        }
    }

    fn all_but_workers() -> Self {
        let processes = list_processes();
        let mut workers_by_parent: BTreeMap<i32, Vec<Pid>> = BTreeMap::new();
        let mut others = Vec::new();
        for (&pid, process) in &processes {
            if is_worker(process, &processes) {
                workers_by_parent.entry(process.parent).or_default().push(Pid::from_raw(pid));
            } else {
                others.push(Pid::from_raw(pid));
            }
        }
        if workers_by_parent.is_empty() {
            // One call for all also reaches a process that has been forked since the listing.
            terminate_everyone();
            return Self::default();
        }
        let mut families = Vec::new();
        for (parent, workers) in workers_by_parent {
            let parent = rustix::process::Pid::from_raw(parent);
            match parent.and_then(|parent| pidfd_open(parent, PidfdFlags::empty()).ok()) {
                Some(parent) => families.push(Family { parent, workers }),
                None => others.extend(workers),
            }
        }
        others.into_iter().for_each(terminate);
        // A parent could wait for ever on a worker that is stopped.
        kill(EVERYONE, Signal::SIGCONT).ok();
        Self { families, ..Self::default() }
    }

    /// When one of these is readable, call [`Self::proceed`].
    pub fn watched(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.families.iter().map(|family| family.parent.as_fd())
    }

    /// Sends SIGTERM to the processes whose turn has come.
    pub fn proceed(&mut self, has_command_ended: bool) {
        if self.awaits_command && has_command_ended {
            self.awaits_command = false;
            terminate_everyone();
        }
        let has_parent_ended = |family: &mut Family| {
            let mut watched = [PollFd::new(&family.parent, PollFlags::IN)];
            poll(&mut watched, Some(&Timespec::default())) == Ok(1)
        };
        self.families.extract_if(.., has_parent_ended).flat_map(|f| f.workers).for_each(terminate);
    }

    pub fn terminate_workers(&mut self) {
        self.families.drain(..).flat_map(|family| family.workers).for_each(terminate);
    }
}

/// A worker may have been forked by a helper that runs the same program, as by Python's fork server.
fn is_worker(process: &ProcessInfo, processes: &BTreeMap<i32, ProcessInfo>) -> bool {
    let Some(program) = &process.program else { return false };
    let parent_of = |child: &&ProcessInfo| processes.get(&child.parent);
    // The listing is not atomic, so reused pids could make a circle.
    let ancestors = iter::successors(parent_of(&process), parent_of).take(MAX_HELPERS + 1);
    !SHELLS.iter().any(|shell| program.ends_with(shell))
        && ancestors
            .take_while(|ancestor| ancestor.program == process.program)
            .any(|ancestor| ancestor.catches_sigterm)
}

/// Every process of the container but init, by pid. It touches no file system but `/proc`.
fn list_processes() -> BTreeMap<i32, ProcessInfo> {
    let describe = |entry: fs::DirEntry| {
        let pid: i32 = entry.file_name().to_str()?.parse().ok().filter(|&pid| pid != 1)?;
        let stat = Stat::from_file(entry.path().join("stat")).ok()?;
        let catches_sigterm = stat.sigcatch & (1 << (libc::SIGTERM - 1)) != 0;
        let program = fs::read_link(entry.path().join("exe")).ok();
        Some((pid, ProcessInfo { parent: stat.ppid, program, catches_sigterm }))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(describe).collect()
}

pub fn terminate_everyone() {
    terminate(EVERYONE);
}

/// An error is ignored: it can only mean that the receiver has exited.
fn terminate(pid: Pid) {
    kill(pid, Signal::SIGTERM).ok();
    // A stopped process cannot handle SIGTERM until it is continued.
    kill(pid, Signal::SIGCONT).ok();
}
