//! How well GPUs reach each other, and which of them a task should get.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};

/// The best is first.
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

const LINKS: usize = Link::Far as usize + 1;

/// By the GPUs' indexes, the lower first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology(BTreeMap<u32, BTreeMap<u32, Link>>);

impl Topology {
    pub fn connect(&mut self, a: u32, b: u32, link: Link) {
        self.0.entry(a.min(b)).or_default().insert(a.max(b), link);
    }

    fn link(&self, a: u32, b: u32) -> Link {
        self.0.get(&a.min(b)).and_then(|links| links.get(&a.max(b))).copied().unwrap_or(Link::Far)
    }

    /// The best-connected `count` of `free`; of several such sets, the one that breaks the fewest
    /// good links to the rest. It grows a set from each GPU in turn, and keeps the best.
    pub fn choose(&self, free: &[u32], count: usize) -> Option<Vec<u32>> {
        let first = free.get(..count)?.to_vec();
        if self.0.is_empty() || count == 0 {
            return Some(first);
        }
        let grow = |&seed: &u32| {
            (1..count).try_fold(vec![seed], |set, _| {
                let larger = free
                    .iter()
                    .filter(|gpu| !set.contains(gpu))
                    .map(|&gpu| [&set[..], &[gpu]].concat());
                larger.min_by_key(|larger| self.cost(larger, free))
            })
        };
        let mut best = free.iter().filter_map(grow).min_by_key(|set| self.cost(set, free))?;
        best.sort_unstable();
        Some(best)
    }

    fn cost(
        &self,
        set: &[u32],
        free: &[u32],
    ) -> (Option<Link>, Reverse<[usize; LINKS]>, [usize; LINKS]) {
        let (mut worst, mut within, mut broken) = (None, [0; LINKS], [0; LINKS]);
        for (&a, &b) in
            set.iter().flat_map(|a| free.iter().filter(move |b| a != *b).map(move |b| (a, b)))
        {
            let link = self.link(a, b);
            if set.contains(&b) {
                worst = worst.max(Some(link));
                within[link as usize] += 1;
            } else {
                broken[link as usize] += 1;
            }
        }
        (worst, Reverse(within), broken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grouped(groups: &[(Link, &[u32])]) -> Topology {
        let mut topology = Topology::default();
        for (link, members) in groups {
            members
                .iter()
                .for_each(|&a| members.iter().for_each(|&b| topology.connect(a, b, *link)));
        }
        topology
    }

    #[test]
    fn nvlink_comes_before_a_switch_and_that_before_a_numa_node() {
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
    fn a_small_task_takes_what_is_broken_up_already() {
        let topology = grouped(&[(Link::NvLink, &[0, 1, 2, 3]), (Link::NvLink, &[4, 5, 6, 7])]);
        assert_eq!(topology.choose(&[0, 1, 2, 3, 6, 7], 1).unwrap(), [6]);
        assert_eq!(topology.choose(&[0, 1, 2, 3, 6, 7], 2).unwrap(), [6, 7]);
        assert_eq!(topology.choose(&[0, 1, 5, 6, 7], 3).unwrap(), [5, 6, 7]);
    }
}
