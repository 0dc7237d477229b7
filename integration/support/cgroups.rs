//! A cgroup for each test, beneath the suite's own. Every process that the test starts is inside
//! it, so the harness can find and kill them all. This file shares no code with Berth, so that a
//! bug there cannot hide a leak.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use super::Process;

/// The suite's own cgroup in the hierarchy of that v1 controller, or for "" in the v2 hierarchy.
pub fn own_directory(controller: &str) -> Option<PathBuf> {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    own.lines().find_map(|line| {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let mounts =
            if controller.is_empty() { ["unified", ""] } else { [controllers, controller] };
        let mut found =
            mounts.iter().map(|mount| PathBuf::from(format!("/sys/fs/cgroup/{mount}{path}")));
        let found = found.find(|dir| dir.join("cgroup.procs").exists());
        found.filter(|_| controllers.split(',').any(|name| name == controller))
    })
}

/// Where the tests' cgroups go: beneath the one that the suite was started in.
fn own_directories() -> &'static BTreeSet<PathBuf> {
    static OWN: OnceLock<BTreeSet<PathBuf>> = OnceLock::new();
    OWN.get_or_init(|| {
        ["", "devices", "cpu", "cpuset", "memory", "pids"]
            .into_iter()
            .filter_map(own_directory)
            .collect()
    })
}

pub fn is_pure_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// Under cgroup v2, only a cgroup without processes can enable controllers for its children. So the
/// suite executes itself again in a new systemd scope, and then moves into a child of that scope.
/// systemd removes the scope afterwards.
pub fn prepare_pure_v2() {
    const IS_IN_SCOPE: &str = "BERTH_TEST_SCOPE";
    if std::env::var_os(IS_IN_SCOPE).is_none() {
        let mut rerun = Command::new("systemd-run");
        rerun
            .args(["--quiet", "--scope", "-pDelegate=yes", "-pTasksMax=infinity"])
            .env(IS_IN_SCOPE, "1");
        panic!(
            "on pure cgroup v2 the suite needs systemd: {}",
            rerun.args(std::env::args_os()).exec()
        );
    }
    let own = own_directories().first().unwrap();
    fs::create_dir(own.join("suite")).unwrap();
    fs::write(own.join("suite/cgroup.procs"), "0").unwrap();
    fs::write(own.join("cgroup.subtree_control"), CONTROLLERS).unwrap();
}

const CONTROLLERS: &str = "+cpu +cpuset +memory +pids";
/// On pure v2, the child of a test's cgroup that holds its commands.
const LEAF: &str = "commands";

pub fn are_writable() -> bool {
    let is_writable =
        |dir: &PathBuf| nix::unistd::access(dir, nix::unistd::AccessFlags::W_OK).is_ok();
    !own_directories().is_empty() && own_directories().iter().all(is_writable)
}

/// One test's cgroup in each hierarchy.
#[derive(Clone)]
pub struct TestCgroups(pub Vec<PathBuf>);

impl TestCgroups {
    pub fn create() -> Self {
        let name = format!("berth-test-{:08x}", fastrand::u32(..));
        let dirs: Vec<PathBuf> = own_directories().iter().map(|own| own.join(&name)).collect();
        for dir in &dirs {
            fs::create_dir(dir).unwrap();
            // A new v1 cpuset takes no process until it has CPUs and memory nodes.
            for what in ["cpus", "mems"] {
                if let Ok(all) = fs::read(dir.join(format!("../cpuset.effective_{what}"))) {
                    fs::write(dir.join(format!("cpuset.{what}")), all).unwrap();
                }
            }
        }
        if is_pure_v2() {
            fs::write(dirs[0].join("cgroup.subtree_control"), CONTROLLERS).unwrap();
            fs::create_dir(dirs[0].join(LEAF)).unwrap();
        }
        Self(dirs)
    }

    /// For a child of the test's v2 cgroup: its directory, and its path from the hierarchy's root.
    pub fn in_v2(&self, name: &str) -> (PathBuf, String) {
        let root = if is_pure_v2() { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/unified" };
        let directory: PathBuf = self
            .0
            .iter()
            .find(|dir| dir.starts_with(root))
            .unwrap()
            .join(name)
            .components()
            .collect();
        let path = format!("/{}", directory.strip_prefix(root).unwrap().display());
        (directory, path)
    }

    /// Kills the processes in that cgroup, and removes it with all beneath it.
    pub fn remove_tree(&self, directory: &Path) {
        Self(vec![directory.to_owned()]).remove();
    }

    /// A process joins the test's cgroups by writing `0` to each of these files. Under v1, `tasks`
    /// is faster than `cgroup.procs`.
    pub fn join_files(&self) -> Vec<PathBuf> {
        let join_file = |dir: &PathBuf| {
            Some(dir.join("tasks")).filter(|f| f.exists()).unwrap_or(dir.join("cgroup.procs"))
        };
        self.0
            .iter()
            .map(|dir| join_file(&dir.join(if is_pure_v2() { LEAF } else { "" })))
            .collect()
    }

    /// The cgroups that the test or Berth has made beneath the test's own.
    pub fn descendants(&self) -> Vec<PathBuf> {
        self.all_descendants().into_iter().filter(|dir| !dir.ends_with(LEAF)).collect()
    }

    /// Every cgroup beneath the test's own, the deepest first.
    fn all_descendants(&self) -> Vec<PathBuf> {
        fn visit(dir: &Path, found: &mut Vec<PathBuf>) {
            for entry in
                fs::read_dir(dir).into_iter().flatten().flatten().filter(|e| e.path().is_dir())
            {
                visit(&entry.path(), found);
                found.push(entry.path());
            }
        }
        let mut found = Vec::new();
        for dir in &self.0 {
            visit(dir, &mut found);
        }
        found
    }

    fn pids(&self) -> BTreeSet<i32> {
        let lists = self.all_descendants().into_iter().chain(self.0.clone());
        let lists = lists.filter_map(|dir| fs::read_to_string(dir.join("cgroup.procs")).ok());
        lists
            .flat_map(|list| list.lines().map(|pid| pid.parse().unwrap()).collect::<Vec<_>>())
            .collect()
    }

    pub fn processes(&self) -> Vec<Process> {
        let mut processes: Vec<Process> =
            self.pids().into_iter().filter_map(Process::open).collect();
        // A pid may have been reused before it was opened, so check again that each is in there.
        let still_ours = self.pids();
        processes.retain(|process| still_ours.contains(&process.pid));
        processes
    }

    pub fn kill_all(&self) {
        while let processes @ [_, ..] = &self.processes()[..] {
            for process in processes {
                process.kill();
            }
            for process in processes {
                process.exits();
            }
        }
    }

    pub fn remove(&self) {
        // A process that has exited leaves its cgroup a moment later, and v1 has no event for that.
        for _ in 0..100_000 {
            self.kill_all();
            for dir in self.all_descendants().iter().chain(&self.0) {
                fs::remove_dir(dir).ok();
            }
            if !self.0.iter().any(|dir| dir.exists()) {
                return;
            }
        }
        eprintln!("cannot remove {:?}", self.0);
    }
}
