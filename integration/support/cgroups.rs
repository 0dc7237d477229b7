//! A cgroup for each test, beneath our own. All that the test starts is inside it, so that nothing
//! can be overlooked or left behind. It shares no code with the product that it checks.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use super::Process;

/// Our own cgroup in that v1 controller's hierarchy or, for "", in the v2 one.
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

fn own_directories() -> BTreeSet<PathBuf> {
    ["", "devices", "cpu", "memory", "pids"].into_iter().filter_map(own_directory).collect()
}

pub fn are_writable() -> bool {
    let is_writable =
        |dir: &PathBuf| nix::unistd::access(dir, nix::unistd::AccessFlags::W_OK).is_ok();
    !own_directories().is_empty() && own_directories().iter().all(is_writable)
}

#[derive(Clone)]
pub struct TestCgroups(pub Vec<PathBuf>);

impl TestCgroups {
    pub fn create() -> Self {
        let name = format!("berth-test-{:08x}", fastrand::u32(..));
        let dirs: Vec<PathBuf> = own_directories().iter().map(|own| own.join(&name)).collect();
        dirs.iter().for_each(|dir| fs::create_dir(dir).unwrap());
        Self(dirs)
    }

    /// A new process writes 0 to each of these. `tasks` is the quick way on v1.
    pub fn entrances(&self) -> Vec<PathBuf> {
        let entrance = |dir: &PathBuf| {
            Some(dir.join("tasks")).filter(|f| f.exists()).unwrap_or(dir.join("cgroup.procs"))
        };
        self.0.iter().map(entrance).collect()
    }

    /// Deepest first.
    pub fn descendants(&self) -> Vec<PathBuf> {
        fn visit(dir: &Path, found: &mut Vec<PathBuf>) {
            for entry in
                fs::read_dir(dir).into_iter().flatten().flatten().filter(|e| e.path().is_dir())
            {
                visit(&entry.path(), found);
                found.push(entry.path());
            }
        }
        let mut found = Vec::new();
        self.0.iter().for_each(|dir| visit(dir, &mut found));
        found
    }

    fn pids(&self) -> BTreeSet<i32> {
        let lists = self.descendants().into_iter().chain(self.0.clone());
        let lists = lists.filter_map(|dir| fs::read_to_string(dir.join("cgroup.procs")).ok());
        lists
            .flat_map(|list| list.lines().map(|pid| pid.parse().unwrap()).collect::<Vec<_>>())
            .collect()
    }

    pub fn processes(&self) -> Vec<Process> {
        let mut processes: Vec<Process> =
            self.pids().into_iter().filter_map(Process::open).collect();
        let still_ours = self.pids();
        processes.retain(|process| still_ours.contains(&process.pid));
        processes
    }

    pub fn kill_all(&self) {
        while let processes @ [_, ..] = &self.processes()[..] {
            processes.iter().for_each(Process::kill);
            processes.iter().for_each(|process| _ = process.exits());
        }
    }

    pub fn remove(&self) {
        // A process that has exited leaves its cgroup a moment later, and v1 has no event for that.
        for _ in 0..100_000 {
            self.kill_all();
            self.descendants().iter().chain(&self.0).for_each(|dir| drop(fs::remove_dir(dir)));
            if !self.0.iter().any(|dir| dir.exists()) {
                return;
            }
        }
        eprintln!("cannot remove {:?}", self.0);
    }
}
