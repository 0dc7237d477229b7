//! Reads a cgroup's CPU and memory usage. A figure is `None` if the kernel does not provide it.

use std::fs::read_to_string;

use procfs_core::{FromRead, process::Stat};

use super::{Cgroups, Controller, Version, teardown::processes};

impl Cgroups {
    /// What the task needs now. The kernel can reclaim its file cache, so that is left out.
    pub fn memory_bytes_without_cache(&self) -> Option<u64> {
        let dir = self.directory_of(Controller::Memory).ok()?;
        let stat = read_to_string(dir.path.join("memory.stat")).ok()?;
        let field = |name: &str| {
            stat.lines()
                .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u64>().ok())
        };
        match dir.version {
            Version::V1 => Some(field("total_rss")? + field("total_shmem")?),
            Version::V2 => Some(field("anon")? + field("shmem")?),
        }
    }

    /// With the file cache. `None` on v2 before Linux 5.19.
    pub fn peak_memory_bytes(&self) -> Option<u64> {
        let dir = self.directory_of(Controller::Memory).ok()?;
        let file =
            if dir.version == Version::V1 { "memory.max_usage_in_bytes" } else { "memory.peak" };
        read_to_string(dir.path.join(file)).ok()?.trim().parse().ok()
    }

    pub fn cpu_ms(&self) -> Option<u64> {
        let v2_micros = self.of_version(Version::V2).find_map(|dir| {
            let stat = read_to_string(dir.path.join("cpu.stat")).ok()?;
            stat.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse::<u64>().ok())
        });
        match v2_micros {
            Some(micros) => Some(micros / 1000),
            None => self.cpu_ms_of_processes(),
        }
    }

    /// Sums the CPU time of each process and of the children that it has reaped. v1 keeps its total
    /// in the `cpuacct` hierarchy, which the task may not be in.
    fn cpu_ms_of_processes(&self) -> Option<u64> {
        let pids = processes(&self.0.first()?.path).ok()?;
        if pids.is_empty() {
            return None;
        }
        let mut ticks = 0;
        for pid in pids {
            if let Ok(stat) = Stat::from_file(format!("/proc/{pid}/stat")) {
                ticks += stat.utime + stat.stime + (stat.cutime + stat.cstime).unsigned_abs();
            }
        }
        Some(ticks * 1000 / rustix::param::clock_ticks_per_second())
    }
}
