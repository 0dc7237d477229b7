//! `--fence`: denies the managed GPUs to cgroups that are not Berth's, such as those of logins.
//!
//! Each fence is a BPF device program that is named after its agent. It stays attached until it is
//! lifted or its cgroup is removed. Berth keeps no record of fences: it asks the kernel.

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
    systemd_scope,
};
use crate::{gpu::DeviceNode, sys::bpf};

/// This and an agent's short id fill the 15 characters that a BPF program's name may have.
const NAME_PREFIX: &str = "berth_f";

/// The fences of one agent.
pub struct Fences {
    program_name: String,
    denied: Vec<DeviceRule>,
    cgroups: Vec<FencedCgroup>,
}

struct FencedCgroup {
    directory: PathBuf,
    /// The directory's inode when the current program was attached. A cgroup that is removed and
    /// made again has another.
    fenced_inode: Option<u64>,
}

impl Fences {
    /// Denies `gpus` to each cgroup in `wanted`. None of those may contain the agent, or overlap
    /// `task_cgroups`.
    pub(super) fn attach(
        wanted: &[PathBuf],
        agent: &str,
        gpus: &[DeviceNode],
        task_cgroups: &[PathBuf],
    ) -> Result<Self, Error> {
        let mut cgroups = Vec::new();
        for path in wanted {
            let directory = directory_of(path)?;
            check_can_fence(path, &directory, task_cgroups)?;
            cgroups.push(FencedCgroup { directory, fenced_inode: None });
        }
        let program_name = format!("{NAME_PREFIX}{agent}");
        let mut fences = Self { program_name, denied: rules(gpus), cgroups };
        fences.renew()?;
        Ok(fences)
    }

    /// Changes which GPUs are denied, after the agent's inventory has changed.
    pub fn set_denied_gpus(&mut self, gpus: &[DeviceNode]) -> Result<(), Error> {
        let denied = rules(gpus);
        if denied != self.denied {
            self.denied = denied;
            for cgroup in &mut self.cgroups {
                cgroup.fenced_inode = None;
            }
        }
        self.renew()
    }

    /// Fences each cgroup that was created since the last call: a service gets a new one at each
    /// start. A failure does not stop the others from being fenced. The first is returned, and the
    /// next call tries again.
    pub fn renew(&mut self) -> Result<(), Error> {
        let mut result = Ok(());
        for cgroup in &mut self.cgroups {
            match cgroup.attach_if_new(&self.program_name, &self.denied) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                attached if result.is_ok() => {
                    result = attached.context(|| format!("fence {}", cgroup.directory.display()));
                }
                _ => {}
            }
        }
        result
    }

    /// Lifts this agent's fence from each directory in `earlier` that is no longer to be fenced.
    pub fn lift_others(&self, earlier: &[PathBuf]) -> Result<(), Error> {
        let wanted = self.directories();
        for directory in earlier.iter().filter(|directory| !wanted.contains(directory)) {
            if visit(directory, &self.program_name, bpf::detach)? {
                tracing::info!("lifted the fence from {}", directory.display());
            }
        }
        Ok(())
    }

    pub fn directories(&self) -> Vec<PathBuf> {
        self.cgroups.iter().map(|cgroup| cgroup.directory.clone()).collect()
    }
}

impl FencedCgroup {
    fn attach_if_new(&mut self, program_name: &str, denied: &[DeviceRule]) -> io::Result<()> {
        let cgroup = File::open(&self.directory)?;
        let inode = cgroup.metadata()?.ino();
        if self.fenced_inode == Some(inode) {
            return Ok(());
        }
        // Attach the new program before detaching the old, so that the GPUs are never open.
        let old_programs = attached(&cgroup, program_name)?;
        bpf::attach(cgroup.as_fd(), program_name, &bpf_program::deny_only(denied))?;
        for program in &old_programs {
            bpf::detach(cgroup.as_fd(), program)?;
        }
        self.fenced_inode = Some(inode);
        tracing::info!("fenced {}", self.directory.display());
        Ok(())
    }
}

/// `path` is the cgroup as the operator wrote it, and `directory` is where it is mounted.
fn check_can_fence(path: &Path, directory: &Path, task_cgroups: &[PathBuf]) -> Result<(), Error> {
    let refuse = |why: &str| Err(Error::Fence { cgroup: path.to_owned(), why: why.to_owned() });
    let agent_cgroup = cgroup::v2_directory(Path::new(""))?;
    if agent_cgroup.is_some_and(|own| own.starts_with(directory)) {
        return refuse(
            "it holds this agent\n  help: fence a smaller cgroup, or start the agent outside it, \
             as a service is outside user.slice",
        );
    }
    if task_cgroups.iter().any(|own| own.starts_with(directory) || directory.starts_with(own)) {
        return refuse("it holds this agent's tasks\n  help: fence a cgroup beside them");
    }
    if directory.is_dir() {
        return Ok(());
    }
    // A systemd unit has a cgroup only while it runs.
    let unit = path.file_name().unwrap_or_default().to_string_lossy();
    let Some(unit_cgroup) = systemd_scope::cgroup_of(&unit) else {
        return refuse(
            "there is no such cgroup, and no such unit is installed\n  \
             help: give a path in the v2 tree, such as user.slice",
        );
    };
    if directory_of(&unit_cgroup)? != directory {
        return refuse(&format!(
            "there is no such cgroup\n  help: write {}",
            unit_cgroup.display()
        ));
    }
    tracing::info!("{unit} is not running, and will be fenced when it starts");
    Ok(())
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

/// Lifts every agent's fence from that cgroup and all beneath it. Returns those that had one.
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

/// Calls `action` on each fence at or beneath `top`. Returns the cgroups that have any.
fn visit_tree(top: PathBuf, action: Action) -> Result<Vec<PathBuf>, Error> {
    let mut unvisited = vec![top];
    let mut fenced = Vec::new();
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

/// Calls `action` on each of the cgroup's programs whose name has that prefix. Returns whether
/// there were any.
fn visit(directory: &Path, prefix: &str, action: Action) -> Result<bool, Error> {
    let each = || -> io::Result<bool> {
        let cgroup = File::open(directory)?;
        let programs = attached(&cgroup, prefix)?;
        programs.iter().try_for_each(|program| action(cgroup.as_fd(), program))?;
        Ok(!programs.is_empty())
    };
    match each() {
        // The cgroup has been removed meanwhile.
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
