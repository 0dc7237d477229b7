//! Chooses the CPUs of a pinned task: near its GPUs, and in whole cores where it can.

use std::{collections::BTreeSet, fs, path::Path};

/// The kernel's numbers of some CPUs. Each hardware thread is one CPU.
pub type CpuSet = BTreeSet<u32>;

/// Reads a file with a list such as `0-3,8`. A file that cannot be read lists none.
pub fn read_list(file: impl AsRef<Path>) -> CpuSet {
    parse_list(&fs::read_to_string(file).unwrap_or_default())
}

fn parse_list(list: &str) -> CpuSet {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

pub fn format_list(cpus: &CpuSet) -> String {
    cpus.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

/// `gpus` are PCI addresses. Returns `None` if too few CPUs are free.
pub fn choose(free: &CpuSet, count: usize, gpus: &[String]) -> Option<CpuSet> {
    let core_of = |&cpu: &u32| {
        let file = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        read_list(file).into_iter().chain([cpu]).collect()
    };
    let local_cpus = |gpu| read_list(format!("/sys/bus/pci/devices/{gpu}/local_cpulist"));
    let near: Vec<CpuSet> = gpus.iter().map(local_cpus).collect();
    choose_among(&free.iter().map(core_of).collect(), free.clone(), count, &near)
}

/// Takes one core for each GPU in turn. `near` has the CPUs of each GPU's NUMA node.
fn choose_among(
    cores: &BTreeSet<CpuSet>,
    mut free: CpuSet,
    count: usize,
    near: &[CpuSet],
) -> Option<CpuSet> {
    let mut chosen = CpuSet::new();
    let mut turns = near.iter().cycle();
    while chosen.len() < count {
        let missing = count - chosen.len();
        let near = turns.next();
        let rank = |core: &&CpuSet| {
            let is_far = near.is_some_and(|near| near.is_disjoint(core));
            // What is less than a core comes from one that is split already.
            let is_poor_fit = core.is_subset(&free) != (missing >= core.len());
            (is_far, is_poor_fit)
        };
        let core = cores.iter().filter(|core| !core.is_disjoint(&free)).min_by_key(rank)?;
        chosen.extend(core.intersection(&free).take(missing));
        free = &free - &chosen;
    }
    Some(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On two NUMA nodes of four cores, in which CPU n shares its core with CPU n + 8.
    fn chosen(free: &str, count: usize, gpu_nodes: &[usize]) -> Option<String> {
        let cores = (0..8).map(|cpu| [cpu, cpu + 8].into()).collect();
        let near: Vec<CpuSet> =
            gpu_nodes.iter().map(|&node| parse_list(["0-3,8-11", "4-7,12-15"][node])).collect();
        choose_among(&cores, parse_list(free), count, &near).as_ref().map(format_list)
    }

    #[test]
    fn whole_cores_are_taken_and_an_odd_cpu_splits_no_further_core() {
        assert_eq!(chosen("0-15", 4, &[]).unwrap(), "0,1,8,9");
        assert_eq!(chosen("1-15", 2, &[]).unwrap(), "1,9");
        assert_eq!(chosen("0-2,4-15", 3, &[]).unwrap(), "0,8,11");
        assert_eq!(chosen("0-2", 3, &[]).unwrap(), "0,1,2");
        assert_eq!(chosen("0-2", 4, &[]), None);
    }

    #[test]
    fn each_gpu_gets_cores_on_its_own_node_while_that_has_any() {
        assert_eq!(chosen("0-15", 4, &[1]).unwrap(), "4,5,12,13");
        assert_eq!(chosen("0-15", 4, &[0, 1]).unwrap(), "0,4,8,12");
        assert_eq!(chosen("0-4,8-12", 4, &[1]).unwrap(), "0,4,8,12");
    }
}
