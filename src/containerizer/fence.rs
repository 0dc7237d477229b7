//! `--fence`: denies the managed GPUs to cgroups that are not Berth's, such as those of logins.
//!
//! The kernel is the only record. Each fence is a BPF program named after its agent, and stays
//! attached until it is lifted or its cgroup goes.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use super::{
    Error,
    cgroup::{self, DeviceRule, bpf_program},
    error::Context,
    scope,
};
use crate::{gpu::DeviceNode, sys::bpf};

/// With an agent's short id, this fills the 15 characters that a program's name may have.
const NAME_PREFIX: &str = "berth_f";

pub struct Fences {
    name: String,
    denied: Vec<DeviceRule>,
    /// Each directory, and the inode that it had when it was fenced.
    cgroups: Vec<(PathBuf, Option<u64>)>,
}

impl Fences {
    /// Fences `wanted`, and lifts this agent's fences from everywhere else. No cgroup in `wanted`
    /// may hold the agent or any of `ours`.
    pub(super) fn raise(
        wanted: &[PathBuf],
        agent: &str,
        gpus: &[DeviceNode],
        ours: &[PathBuf],
    ) -> Result<Self, Error> {
        let mut fences = Self {
            name: format!("{NAME_PREFIX}{agent}"),
            denied: rules(gpus),
            cgroups: Vec::new(),
        };
        for path in wanted {
            let refuse =
                |why: &str| Err(Error::Fence { cgroup: path.clone(), why: why.to_owned() });
            let directory = directory_of(path)?;
            let unit = path.file_name().unwrap_or_default().to_string_lossy();
            if cgroup::v2_directory(Path::new(""))?.is_some_and(|own| own.starts_with(&directory)) {
                return refuse(
                    "it holds this agent\n  help: fence a smaller cgroup, or start the agent outside it, as a service is outside user.slice",
                );
            } else if ours
                .iter()
                .any(|own| own.starts_with(&directory) || directory.starts_with(own))
            {
                return refuse("it holds this agent's tasks\n  help: fence a cgroup beside them");
            } else if !directory.is_dir() {
                match scope::cgroup_of(&unit) {
                    Some(own) if directory_of(&own)? == directory => {
                        tracing::info!("{unit} is not running, and will be fenced when it starts");
                    }
                    Some(own) => {
                        return refuse(&format!(
                            "there is no such cgroup\n  help: write {}",
                            own.display()
                        ));
                    }
                    None => {
                        return refuse(
                            "there is no such cgroup, and no such unit is installed\n  help: give a path in the v2 tree, such as user.slice",
                        );
                    }
                }
            }
            fences.cgroups.push((directory, None));
        }
        fences.renew()?;
        Ok(fences)
    }

    /// For when the agent has found other GPUs.
    pub fn deny(&mut self, gpus: &[DeviceNode]) -> Result<(), Error> {
        if std::mem::replace(&mut self.denied, rules(gpus)) != self.denied {
            self.cgroups.iter_mut().for_each(|(_, fenced)| *fenced = None);
        }
        self.renew()
    }

    /// Fences the cgroups that are new since the last time: a service gets one at each start.
    pub fn renew(&mut self) -> Result<(), Error> {
        let mut result = Ok(());
        for (directory, fenced) in &mut self.cgroups {
            let mut replace = || -> io::Result<()> {
                let cgroup = File::open(&directory)?;
                let inode = Some(cgroup.metadata()?.ino());
                if *fenced != inode {
                    // The new one goes up before the old one comes down.
                    let old = attached(&cgroup, &self.name)?;
                    bpf::attach(cgroup.as_fd(), &self.name, &bpf_program::denying(&self.denied))?;
                    old.iter().try_for_each(|program| bpf::detach(cgroup.as_fd(), program))?;
                    *fenced = inode;
                    tracing::info!("fenced {}", directory.display());
                }
                Ok(())
            };
            // One that fails is tried again next time, and does not keep the others open.
            match replace() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                replaced => {
                    result =
                        result.and(replaced.context(|| format!("fence {}", directory.display())))
                }
            }
        }
        result
    }

    /// Lifts this agent's fence from those of `earlier` that are no longer wanted.
    pub fn lift_others(&self, earlier: &[PathBuf]) -> Result<(), Error> {
        for directory in earlier.iter().filter(|directory| !self.directories().contains(directory))
        {
            if visit(directory, &self.name, bpf::detach)? {
                tracing::info!("lifted the fence from {}", directory.display());
            }
        }
        Ok(())
    }

    pub fn directories(&self) -> Vec<PathBuf> {
        self.cgroups.iter().map(|(directory, _)| directory.clone()).collect()
    }
}

fn rules(gpus: &[DeviceNode]) -> Vec<DeviceRule> {
    gpus.iter().map(|node| DeviceRule { major: node.major, minor: Some(node.minor) }).collect()
}

/// The cgroups that any agent has fenced.
pub fn find() -> Result<Vec<PathBuf>, Error> {
    match cgroup::v2_directory(Path::new("/"))? {
        Some(root) => visit_tree(root, |_, _| Ok(())),
        None => Ok(Vec::new()),
    }
}

/// Lifts every agent's fence from that cgroup and all beneath it, and says where there were any.
pub fn lift(path: &Path) -> Result<Vec<PathBuf>, Error> {
    match directory_of(path) {
        Err(_) if cgroup::v2_directory(Path::new("/"))?.is_none() => Ok(Vec::new()),
        Err(error) => Err(error),
        Ok(top) if top.is_dir() => visit_tree(top, bpf::detach),
        _ => Err(io::Error::other("there is no such cgroup"))
            .context(|| format!("unfence {}", path.display())),
    }
}

type Action = fn(BorrowedFd<'_>, &bpf::Program) -> io::Result<()>;

fn visit_tree(top: PathBuf, action: Action) -> Result<Vec<PathBuf>, Error> {
    let (mut unvisited, mut fenced) = (vec![top], Vec::new());
    while let Some(directory) = unvisited.pop() {
        unvisited.extend(
            cgroup::children(&directory).context(|| format!("list {}", directory.display()))?,
        );
        if visit(&directory, NAME_PREFIX, action)? {
            fenced.push(directory);
        }
    }
    Ok(fenced)
}

/// Does `action` to each fence there whose name has that prefix, and says whether there was any.
fn visit(directory: &Path, prefix: &str, action: Action) -> Result<bool, Error> {
    let each = || -> io::Result<bool> {
        let cgroup = File::open(directory)?;
        let programs = attached(&cgroup, prefix)?;
        programs.iter().try_for_each(|program| action(cgroup.as_fd(), program))?;
        Ok(!programs.is_empty())
    };
    match each() {
        // It has gone meanwhile.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.context(|| format!("reach the fence on {}", directory.display())),
    }
}

fn attached(cgroup: &File, prefix: &str) -> io::Result<Vec<bpf::Program>> {
    let mut programs = bpf::attached(cgroup.as_fd())?;
    programs.retain(|program| program.name.starts_with(prefix));
    Ok(programs)
}

fn directory_of(path: &Path) -> Result<PathBuf, Error> {
    let why =
        "this host has no cgroup v2 tree\n  help: boot with systemd.unified_cgroup_hierarchy=1";
    cgroup::v2_directory(&Path::new("/").join(path))?
        .ok_or(Error::Fence { cgroup: path.to_owned(), why: why.to_owned() })
}
