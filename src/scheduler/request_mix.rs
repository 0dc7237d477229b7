//! What tasks have lately asked for, and how many of an agent's free GPUs such tasks could not use.
//! Placement keeps that number low. The idea is from "Beware of Fragmentation" (Weng and others,
//! USENIX ATC 2023), where the mix is known beforehand.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::model::{CPUS, GPUS, MEM, Quantities};

/// Only the most frequent kinds of request count.
const KINDS_COUNTED: usize = 32;
/// At this many requests all counts are halved, so that the mix follows a change in the work.
const MAX_REQUESTS: u64 = 8192;
/// After the first so many requests, the typical ones are worked out only once in so many.
const REFRESH_INTERVAL: u64 = 64;
const WHOLE_GPU: u64 = 1000;
/// To begin on an unused host counts as stranding this part of its other GPUs, which keeps hosts whole
/// even before a job has asked for one.
const COST_OF_OPENING: (u64, u64) = (13, 100);
/// Smaller hosts are not worth keeping whole.
const MIN_GPUS_KEPT_WHOLE: u64 = 4;

/// In thousandths, like all amounts here.
#[derive(Clone, Copy, Default)]
pub(super) struct Amounts {
    pub gpus: u64,
    pub cpus: u64,
    pub mem: u64,
}

/// What is free on one agent.
#[derive(Clone)]
pub(super) struct Free {
    /// Its `gpus` are the whole ones.
    pub amounts: Amounts,
    /// What is left of each shared GPU.
    pub fractions: Vec<u64>,
}

#[derive(Clone, Default)]
pub(super) struct RequestMix {
    /// The count and the sum of each kind. Requests are of one kind if they have the same GPUs, and
    /// CPUs within a factor of two.
    kinds: BTreeMap<(u64, u32), (u64, Amounts)>,
    requests: u64,
    /// The count and the mean of the most frequent kinds.
    typical: Vec<(u64, Amounts)>,
}

impl From<&Quantities> for Amounts {
    fn from(amounts: &Quantities) -> Self {
        let [gpus, cpus, mem] = [GPUS, CPUS, MEM].map(|name| amounts.get(name).thousandths());
        Self { gpus, cpus, mem }
    }
}

impl Amounts {
    fn combine(self, other: Self, with: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            gpus: with(self.gpus, other.gpus),
            cpus: with(self.cpus, other.cpus),
            mem: with(self.mem, other.mem),
        }
    }

    fn divided_by(self, count: u64) -> Self {
        self.combine(self, |amount, _| amount / count)
    }
}

impl RequestMix {
    pub fn learn(&mut self, request: Amounts) {
        if request.gpus == 0 {
            return;
        }
        let (count, sum) =
            self.kinds.entry((request.gpus, request.cpus.max(1).ilog2())).or_default();
        *count += 1;
        *sum = sum.combine(request, u64::saturating_add);
        self.requests += 1;
        if self.requests == MAX_REQUESTS {
            self.requests /= 2;
            self.kinds.retain(|_, (count, sum)| {
                *sum =
                    sum.divided_by(*count).combine(*sum, |mean, _| mean.saturating_mul(*count / 2));
                *count /= 2;
                *count > 0
            });
        }
        if self.requests < REFRESH_INTERVAL || self.requests.is_multiple_of(REFRESH_INTERVAL) {
            self.typical =
                self.kinds.values().map(|&(count, sum)| (count, sum.divided_by(count))).collect();
            self.typical.sort_by_key(|&(count, _)| Reverse(count));
            self.typical.truncate(KINDS_COUNTED);
        }
    }

    /// How much more would be stranded on an agent if it took `request`. It is only good for comparing.
    /// `joins` says that it is a fraction, and that its user shares a GPU there that has room.
    pub fn cost(&self, free: Free, is_unused: bool, request: Amounts, joins: bool) -> i128 {
        let opens_host = is_unused && free.amounts.gpus >= MIN_GPUS_KEPT_WHOLE * WHOLE_GPU;
        let before = self.stranded(&free);
        let after = free.without(request, joins);
        let opened =
            if opens_host { after.amounts.gpus * COST_OF_OPENING.0 / COST_OF_OPENING.1 } else { 0 };
        let requests: u64 = self.typical.iter().map(|(count, _)| count).sum();
        self.stranded(&after) - before + i128::from(opened) * i128::from(requests)
    }

    fn stranded(&self, free: &Free) -> i128 {
        self.typical
            .iter()
            .map(|&(count, request)| i128::from(count) * i128::from(free.stranded_for(request)))
            .sum()
    }
}

impl Free {
    /// A fraction that `joins` goes on the fullest shared GPU that it fits on.
    fn without(mut self, mut request: Amounts, joins: bool) -> Self {
        if (1..WHOLE_GPU).contains(&request.gpus) {
            let fraction = request.gpus;
            request.gpus = 0;
            match self.fractions.iter_mut().filter(|left| joins && **left >= fraction).min() {
                Some(left) => *left -= fraction,
                None => {
                    self.fractions.push(WHOLE_GPU - fraction);
                    request.gpus = WHOLE_GPU;
                }
            }
        }
        self.amounts = self.amounts.combine(request, u64::saturating_sub);
        self
    }

    /// The free GPUs that one such request could not take, plus twice those that would be left if such
    /// requests filled the agent.
    fn stranded_for(&self, request: Amounts) -> u64 {
        let Amounts { gpus: whole, cpus, mem } = self.amounts;
        let fitting = |free: u64, wanted: u64| free.checked_div(wanted).unwrap_or(u64::MAX);
        let usable_fractions = self.fractions.iter().filter(|left| **left >= request.gpus);
        let on_whole = match request.gpus {
            ..WHOLE_GPU => whole / WHOLE_GPU * fitting(WHOLE_GPU, request.gpus),
            _ => fitting(whole, request.gpus),
        };
        let by_gpus = on_whole
            + usable_fractions.clone().map(|&left| fitting(left, request.gpus)).sum::<u64>();
        let tasks = by_gpus.min(fitting(cpus, request.cpus)).min(fitting(mem, request.mem));
        let all = whole + self.fractions.iter().sum::<u64>();
        let in_reach = if tasks == 0 { 0 } else { whole + usable_fractions.sum::<u64>() };
        (all - in_reach) + 2 * (all - tasks * request.gpus)
    }
}
