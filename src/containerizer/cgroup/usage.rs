//! What a cgroup's processes have used. `None` where the kernel does not say.

use std::fs::read_to_string;

use procfs_core::{FromRead, process::Stat};

use super::{Cgroups, Controller, Version, teardown::processes};

impl Cgroups {
    /// `None` on v2 before Linux 5.19.
    pub fn peak_memory_bytes(&self) -> Option<u64> {
        let dir = self.directory_of(Controller::Memory).ok()?;
        let file =
            if dir.version == Version::V1 { "memory.max_usage_in_bytes" } else { "memory.peak" };
        read_to_string(dir.path.join(file)).ok()?.trim().parse().ok()
    }

    pub fn cpu_ms(&self) -> Option<u64> {
        let of_v2 = self.of_version(Version::V2).find_map(|dir| {
            let stat = read_to_string(dir.path.join("cpu.stat")).ok()?;
            stat.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse::<u64>().ok())
        });
        of_v2.map(|micros| micros / 1000).or_else(|| self.cpu_ms_of_processes())
    }

    /// v1 counts in a hierarchy that we may not be in. Each process counts the children it has reaped.
    fn cpu_ms_of_processes(&self) -> Option<u64> {
        let pids = processes(&self.0.first()?.path).ok().filter(|pids| !pids.is_empty())?;
        let stats =
            pids.into_iter().filter_map(|pid| Stat::from_file(format!("/proc/{pid}/stat")).ok());
        let ticks: u64 =
            stats.map(|s| s.utime + s.stime + (s.cutime + s.cstime).unsigned_abs()).sum();
        Some(ticks * 1000 / rustix::param::clock_ticks_per_second())
    }
}
