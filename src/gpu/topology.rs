//! How GPUs are connected to each other, and which set of them is best for a task.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};

/// The kind of connection between two GPUs, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(clippy::enum_variant_names)]
pub enum Link {
    NvLink,
    OneSwitch,
    Switches,
    HostBridge,
    NumaNode,
    /// Across NUMA nodes, or unknown.
    Far,
}

const LINK_KINDS: usize = Link::Far as usize + 1;

/// How good a set of GPUs is. Lower is better, and the fields are compared in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    /// The worst link between two GPUs of the set.
    worst_link: Option<Link>,
    /// How many links of each kind are inside the set. More good ones are better.
    inner_links: Reverse<[usize; LINK_KINDS]>,
    /// How many links of each kind lead to other free GPUs, which later tasks could have used.
    broken_links: [usize; LINK_KINDS],
}

/// The link for each pair of GPU indexes, keyed by the lower index and then the higher.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology(BTreeMap<u32, BTreeMap<u32, Link>>);

impl Topology {
    pub fn connect(&mut self, a: u32, b: u32, link: Link) {
        self.0.entry(a.min(b)).or_default().insert(a.max(b), link);
    }

    fn link(&self, a: u32, b: u32) -> Link {
        self.0.get(&a.min(b)).and_then(|links| links.get(&a.max(b))).copied().unwrap_or(Link::Far)
    }

    /// Picks `count` of the `free` GPUs, with the lowest [`Cost`] that a greedy search finds.
    /// `None` if too few are free.
    pub fn choose(&self, free: &[u32], count: usize) -> Option<Vec<u32>> {
        let first = free.get(..count)?.to_vec();
        if self.0.is_empty() || count == 0 {
            return Some(first);
        }
        let candidates = free.iter().filter_map(|&seed| self.grow_from(seed, free, count));
        let mut best = candidates.min_by_key(|set| self.cost(set, free))?;
        best.sort_unstable();
        Some(best)
    }

    /// Starts with `seed`, and keeps adding the free GPU that gives the lowest cost.
    fn grow_from(&self, seed: u32, free: &[u32], count: usize) -> Option<Vec<u32>> {
        let mut set = vec![seed];
        while set.len() < count {
            let others = free.iter().filter(|gpu| !set.contains(gpu));
            let larger_sets = others.map(|&gpu| [&set[..], &[gpu]].concat());
            set = larger_sets.min_by_key(|larger| self.cost(larger, free))?;
        }
        Some(set)
    }

    fn cost(&self, set: &[u32], free: &[u32]) -> Cost {
        let mut worst_link = None;
        let mut inner_links = [0; LINK_KINDS];
        let mut broken_links = [0; LINK_KINDS];
        for &a in set {
            for &b in free.iter().filter(|&&b| b != a) {
                let link = self.link(a, b);
                if set.contains(&b) {
                    worst_link = worst_link.max(Some(link));
                    inner_links[link as usize] += 1;
                } else {
                    broken_links[link as usize] += 1;
                }
            }
        }
        Cost { worst_link, inner_links: Reverse(inner_links), broken_links }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grouped(groups: &[(Link, &[u32])]) -> Topology {
        let mut topology = Topology::default();
        for (link, members) in groups {
            for &a in *members {
                for &b in *members {
                    topology.connect(a, b, *link);
                }
            }
        }
        topology
    }

    #[test]
    fn nvlink_is_preferred_to_a_pcie_switch_and_a_switch_to_a_numa_node() {
        let topology = grouped(&[
            (Link::NumaNode, &[0, 2]),
            (Link::OneSwitch, &[1, 4]),
            (Link::NvLink, &[3, 5]),
        ]);
        for (free, best) in
            [(&[0, 1, 2, 3, 4, 5][..], [3, 5]), (&[0, 1, 2, 3, 4], [1, 4]), (&[0, 1, 2, 3], [0, 2])]
        {
            assert_eq!(topology.choose(free, 2).unwrap(), best);
        }
        assert_eq!(topology.choose(&[0], 2), None);
    }

    #[test]
    fn a_small_task_takes_gpus_from_a_group_that_is_already_partly_used() {
        let topology = grouped(&[(Link::NvLink, &[0, 1, 2, 3]), (Link::NvLink, &[4, 5, 6, 7])]);
        assert_eq!(topology.choose(&[0, 1, 2, 3, 6, 7], 1).unwrap(), [6]);
        assert_eq!(topology.choose(&[0, 1, 2, 3, 6, 7], 2).unwrap(), [6, 7]);
        assert_eq!(topology.choose(&[0, 1, 5, 6, 7], 3).unwrap(), [5, 6, 7]);
    }
}
