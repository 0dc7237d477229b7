//! Gives each pinned task CPUs of its own, and keeps the agent's other tasks on the remaining ones.
//!
//! The cpuset controller is used only while some task is pinned, so that other launches pay nothing
//! for it. Each pin is a file, which outlives the agent. Executors and the agent change pins and
//! cpusets only while they hold a lock on the files' directory.

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    Cgroups, Controller, Directory, Version,
    cgroups::write,
    teardown::{children, empty_if_removed, processes},
};
use crate::{
    containerizer::{
        Error,
        cpu_choice::{self, CpuSet, format_list},
        error::Context,
    },
    os::if_present,
};

/// Under v1, this ends the name of the one cpuset that all unpinned tasks are in.
const UNPINNED: &str = "unpinned";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cpusets {
    pins_dir: PathBuf,
    /// The cgroup that contains all tasks.
    tasks: Cgroups,
    /// The cgroup beneath which cpusets are made, if they have a v1 hierarchy.
    v1_base: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PinRequest {
    pub cpu_count: usize,
    /// The PCI addresses of the task's GPUs.
    pub gpus: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Pin {
    cpus: CpuSet,
    /// The pin holds for as long as this exists.
    cgroups: Cgroups,
}

/// By the name of the task's cgroup.
type Pins = BTreeMap<String, Pin>;

impl Cpusets {
    pub(in crate::containerizer) fn new(
        pins_dir: PathBuf,
        tasks: Cgroups,
        v1_base: Option<PathBuf>,
    ) -> Self {
        Self { pins_dir, tasks, v1_base }
    }

    /// Chooses a task's CPUs, and moves the other tasks off them. Its cgroups must exist.
    pub(in crate::containerizer) fn pin(
        &self,
        task: &Cgroups,
        request: &PinRequest,
    ) -> Result<(), Error> {
        let step = || "pin CPUs";
        fs_err::create_dir_all(&self.pins_dir).context(step)?;
        let _lock = self.lock().context(step)?;
        self.enable_controller()?;
        let free = self.unpinned_cpus(&self.read_pins().context(step)?.0);
        let too_few = || Error::TooFewCpus { wanted: request.cpu_count, free: free.len() };
        let cpus =
            cpu_choice::choose(&free, request.cpu_count, &request.gpus).ok_or_else(too_few)?;
        let pin = serde_json::to_vec(&Pin { cpus, cgroups: task.clone() });
        fs_err::write(self.pins_dir.join(task.name()), pin.map_err(io::Error::other).context(step)?)
            .and_then(|()| self.apply_pins())
            .context(step)
    }

    /// Puts this process, a task's init, on the task's CPUs. It must be in the task's other cgroups
    /// already: then either it sees a new pin here, or whoever makes that pin sees it there.
    pub(in crate::containerizer) fn join(&self, task: &Cgroups) -> io::Result<()> {
        if !self.has_pins() {
            return Ok(());
        }
        let _lock = self.lock()?;
        let (pins, _) = self.read_pins()?;
        if pins.is_empty() {
            return Ok(());
        }
        let cpuset = self.set_cpus_of(&task.name(), &pins)?;
        if self.v1_base.is_some() { write(&cpuset.join("tasks"), "0") } else { Ok(()) }
    }

    /// Gives the CPUs of pinned tasks whose cgroups are gone back to the other tasks.
    pub fn release_ended(&self) -> io::Result<()> {
        if !self.has_pins() {
            return Ok(());
        }
        let _lock = self.lock()?;
        if self.read_pins()?.1.is_empty() { Ok(()) } else { self.apply_pins() }
    }

    fn has_pins(&self) -> bool {
        std::fs::read_dir(&self.pins_dir).is_ok_and(|mut entries| entries.next().is_some())
    }

    fn lock(&self) -> io::Result<File> {
        let dir = fs_err::File::open(&self.pins_dir)?.into_file();
        dir.lock().map(|()| dir)
    }

    /// Returns the pins that hold, and the names of the rest. A file that is cut short is one of the
    /// rest, since a task starts only after its file has been written.
    fn read_pins(&self) -> io::Result<(Pins, Vec<String>)> {
        let (mut pins, mut ended) = (Pins::new(), Vec::new());
        for entry in fs_err::read_dir(&self.pins_dir)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            match serde_json::from_slice::<Pin>(&fs_err::read(entry.path())?) {
                Ok(pin) if pin.cgroups.exists() => _ = pins.insert(name, pin),
                _ => ended.push(name),
            }
        }
        Ok((pins, ended))
    }

    /// Brings every task's cpuset into line with the pins. It is safe to repeat.
    fn apply_pins(&self) -> io::Result<()> {
        let (pins, ended) = self.read_pins()?;
        let tasks = &self.tasks.directory_of(Controller::Pids)?.path;
        for task in children(tasks)? {
            let name = task.file_name().unwrap_or_default().to_string_lossy();
            match &self.v1_base {
                Some(_) if pins.is_empty() || pins.contains_key(&*name) => {}
                Some(_) => move_processes(&task, &self.set_cpus_of(&name, &pins)?)?,
                None => _ = empty_if_removed(self.set_cpus_of(&name, &pins))?,
            }
        }
        if let Some(base) = &self.v1_base {
            for name in ended.iter().map(String::as_str).chain(pins.is_empty().then_some(UNPINNED))
            {
                dissolve(&self.v1_cpuset(base, name), base)?;
            }
        }
        ended.iter().try_for_each(|name| fs_err::remove_file(self.pins_dir.join(name)))
    }

    /// Returns the directory of the task's cpuset. Under v1 this makes it, if it is missing.
    fn set_cpus_of(&self, task: &str, pins: &Pins) -> io::Result<PathBuf> {
        let pin = pins.get(task);
        let cpus = pin.map_or_else(|| self.unpinned_cpus(pins), |pin| pin.cpus.clone());
        // None is left only if the agent offers more CPUs than it has. A task must run somewhere.
        let cpus = if cpus.is_empty() { self.all_cpus() } else { cpus };
        let cpuset = match &self.v1_base {
            Some(base) => {
                let cpuset = self.v1_cpuset(base, if pin.is_some() { task } else { UNPINNED });
                fs_err::create_dir_all(&cpuset)?;
                let nodes = fs_err::read_to_string(base.join("cpuset.effective_mems"))?;
                write(&cpuset.join("cpuset.mems"), &nodes)?;
                cpuset
            }
            None => self.v2_tasks()?.path.join(task),
        };
        write(&cpuset.join("cpuset.cpus"), &format_list(&cpus)).map(|()| cpuset)
    }

    fn unpinned_cpus(&self, pins: &Pins) -> CpuSet {
        pins.values().fold(self.all_cpus(), |cpus, pin| &cpus - &pin.cpus)
    }

    fn all_cpus(&self) -> CpuSet {
        match (&self.v1_base, self.v2_tasks()) {
            (Some(base), _) => cpu_choice::read_list(base.join("cpuset.effective_cpus")),
            (None, Ok(tasks)) => cpu_choice::read_list(tasks.path.join("cpuset.cpus.effective")),
            (None, Err(_)) => CpuSet::new(),
        }
    }

    fn v1_cpuset(&self, base: &Path, name: &str) -> PathBuf {
        base.join(format!("{}-{name}", self.tasks.name()))
    }

    fn v2_tasks(&self) -> Result<&Directory, Error> {
        self.tasks.of_version(Version::V2).next().ok_or(Error::NoCpusets)
    }

    fn enable_controller(&self) -> Result<(), Error> {
        if self.v1_base.is_none() {
            let tasks = &self.v2_tasks()?.path;
            for cgroup in tasks.parent().into_iter().chain([tasks.as_path()]) {
                let enabled = write(&cgroup.join("cgroup.subtree_control"), "+cpuset");
                if_present(enabled).context(|| "enable cpusets")?.ok_or(Error::NoCpusets)?;
            }
        }
        Ok(())
    }
}

/// Makes sure that each process of `cgroup` is in the v1 cpuset `to`, also one that is forked
/// meanwhile. It gives up on a task that never stops forking, so as not to hold the lock for ever.
fn move_processes(cgroup: &Path, to: &Path) -> io::Result<()> {
    const MAX_PASSES: usize = 100;
    for _ in 0..MAX_PASSES {
        let mut outside = processes(cgroup)?;
        let inside: HashSet<_> = processes(to)?.into_iter().collect();
        outside.retain(|pid| !inside.contains(pid));
        if outside.is_empty() {
            break;
        }
        for pid in outside {
            match write(&to.join("cgroup.procs"), &pid.as_raw_pid().to_string()) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                moved => moved?,
            }
        }
    }
    Ok(())
}

/// Removes a v1 cpuset, and leaves its processes in `base`.
fn dissolve(cpuset: &Path, base: &Path) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(1);
    loop {
        move_processes(cpuset, base)?;
        match std::fs::remove_dir(cpuset) {
            // A process that has exited keeps it busy for a moment, and v1 has no event for that.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                if Instant::now() > deadline {
                    // An empty cpuset that stays does no harm.
                    return Ok(());
                }
                thread::sleep(Duration::from_millis(1));
            }
            removed => return empty_if_removed(removed),
        }
    }
}
