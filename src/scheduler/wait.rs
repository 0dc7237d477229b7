//! Why a job waits. Worked out when asked, from things as they stand.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Name, Scheduler,
    forecast::UNKNOWN,
    job::{Job, Shape},
    nodes::Node,
    tree::Quota,
};
use crate::model::{
    GPUS, GpuKind, JobId, Quantities, Scalar, Time, printable,
    units::{format_amount, format_duration},
};

const MAX_KINDS_NAMED: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub message: String,
    /// The registered agents could not run it even if they were idle.
    pub fits_no_agent: bool,
}

impl Scheduler {
    /// For those of the jobs that have a task waiting for room.
    pub fn explain(&self, jobs: impl Iterator<Item = JobId>, now: Time) -> BTreeMap<JobId, Wait> {
        let mut by_group: BTreeMap<(&str, u32, &Shape), Wait> = BTreeMap::new();
        let waiting = jobs.filter_map(|id| self.jobs.get(&id)).filter(|job| !job.ready.is_empty());
        let mut waits = BTreeMap::new();
        for job @ Job { id, ask, .. } in waiting {
            let plain = |message: String| Wait { message, fits_no_agent: false };
            let wait = if job.promised > 0 {
                plain("waiting for the tasks that make room for it to end".to_owned())
            } else if job.is_throttled() {
                plain(format!("it is at its --max-running of {}", ask.max_running))
            } else {
                let group = by_group.entry((&ask.queue, ask.uid, &ask.shape));
                let mut wait = group.or_insert_with(|| self.obstacle(job, now)).clone();
                let delay = self.evicts_from(job).since(now).as_millis().div_ceil(1000) as u64;
                if delay > 0 && self.nodes.could_run(job) && self.claim_of(job).is_some() {
                    let delay = format_duration(Duration::from_secs(delay));
                    wait.message += &format!("; it may preempt in {delay}");
                }
                wait
            };
            waits.insert(*id, wait);
        }
        waits
    }

    fn obstacle(&self, job: &Job, now: Time) -> Wait {
        let (could_run, wanted) = (self.nodes.could_run(job), job.wanted());
        if let Some(message) = (!could_run).then(|| self.misfit(job)).flatten() {
            return Wait { message, fits_no_agent: true };
        }
        let behind = self.tree.line(job.line()).and_then(|line| line.group(job.shape())?.behind);
        let message =
            if let Some(full) = self.tree.quotas(job).find_map(|q| self.fullness(q, &wanted)) {
                full
            } else if !could_run && self.large_enough(job).next().is_none() {
                "every agent that could fit it is draining or away".to_owned()
            } else if self.find_room(job, |_, count| count).is_none() {
                self.shortage(job)
            } else if let Some((first, start)) = behind {
                let left = Duration::from_secs(start.since(now).as_secs());
                let gap = (start != UNKNOWN && !left.is_zero()).then(|| {
                    format!(
                        "; it could pass if its --time and --grace came to {}",
                        format_duration(left)
                    )
                });
                format!(
                    "waiting behind job {first}, which has reserved the room{}",
                    gap.unwrap_or_default()
                )
            } else {
                "waiting behind its user's earlier jobs".to_owned()
            };
        Wait { message, fits_no_agent: false }
    }

    fn misfit(&self, job: &Job) -> Option<String> {
        let offers = self.nodes.allowed(job).map(|(_, node)| &node.registered);
        let mut left: Vec<Quantities> =
            offers.map(|offer| offer.open_to(&offer.whole(), job)).collect();
        if left.is_empty() {
            let named = job.shape().on.as_ref().map(|on| format!(" as {on}")).unwrap_or_default();
            return Some(format!("no agent is registered{named}"));
        }
        // Narrow the agents one resource at a time, to name the one that leaves none.
        for (resource, amount) in job.footprint.iter() {
            let most = left.iter().map(|offer| offer.get(resource)).max()?;
            if most < amount {
                let needed = describe(job, resource);
                let others =
                    (resource == GPUS).then(|| self.other_kinds(job)).flatten().unwrap_or_default();
                return Some(format!(
                    "no agent can fit it: it needs {needed}, and the most on offer is {most}{others}"
                ));
            }
            left.retain(|offer| offer.get(resource) >= amount);
        }
        let (places, together) =
            (left.iter().map(|o| job.count_in(o)).sum::<u32>(), job.shape().together);
        let spread = if job.shape().one_per_host { ", one to a host" } else { "" };
        (places < together).then(|| {
            format!("no agents can fit it: it has {together} tasks{spread}, and they could hold {places}")
        })
    }

    /// A card that is sold as 80 GB has a little less, so the user needs the true figure.
    fn other_kinds(&self, job: &Job) -> Option<String> {
        let kinds = self.nodes.allowed(job).flat_map(|(_, node)| node.registered.kinds());
        let refused: BTreeSet<&GpuKind> =
            kinds.filter(|kind| !job.shape().gpu.admits(kind)).collect();
        let name = |GpuKind { model, memory_mib }: &GpuKind| {
            let memory = memory_mib.map(|mib| format!(" with {mib} MiB")).unwrap_or_default();
            format!("`{}`{memory}", printable(model))
        };
        let names: Vec<String> =
            refused.into_iter().rev().take(MAX_KINDS_NAMED).map(name).collect();
        (!names.is_empty()).then(|| format!("; there is also {}", names.join(", ")))
    }

    fn fullness(&self, quota: Quota<'_>, wanted: &Quantities) -> Option<String> {
        let passed = |used| Some((used, quota.limits.passed_by(used, wanted)?));
        let (used, (resource, limit)) =
            passed(&quota.account.now).or_else(|| passed(&quota.account.soon))?;
        let queue = &self.tree.branches[quota.scope.0].queue.name;
        let (used, most) = (used.get(resource), format_amount(resource, limit));
        let (holder, limit_name) = match quota.scope.1 {
            None => (format!("queue {queue}"), format!("its max of {most}")),
            Some(_) => {
                ("its user".to_owned(), format!("the max_per_user of {most} in queue {queue}"))
            }
        };
        let needed = wanted.get(resource);
        Some(if needed > limit {
            format!("it cannot start: it needs {needed}, and {holder} is held to {limit_name}")
        } else if used >= limit {
            format!("{holder} is at {limit_name}")
        } else {
            format!("it needs {needed} more, and {holder} uses {used} of {limit_name}")
        })
    }

    /// The open agents that could fit one task if none of their GPUs were busy.
    fn large_enough<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Name> {
        self.nodes.allowed(job).filter_map(move |(name, Node { is_open, registered, .. })| {
            (*is_open && registered.count_in(&registered.whole(), job) > 0).then_some(name)
        })
    }

    fn shortage(&self, job: &Job) -> String {
        let together = job.shape().together;
        if together > 1 {
            let places =
                self.nodes.fitting(job).map(|(_, count)| count).sum::<u32>().min(together - 1);
            let cause = if self.nodes.could_run(job) {
                ""
            } else {
                ", and it needs agents that are draining or away"
            };
            return format!(
                "waiting for room for all {together} tasks at once: there is room for {places}{cause}"
            );
        }
        let nearest = job
            .reserved
            .iter()
            .chain(self.nodes.roomiest(job))
            .chain(self.large_enough(job))
            .find_map(|name| {
                let node = self.nodes.get(name).filter(|node| node.is_open)?;
                let free = node.offer.open_to(&node.offer.room(&node.load), job);
                let resource = free.first_short_of(&job.footprint)?;
                let all: Scalar =
                    node.registered.open_to(&node.registered.whole(), job).get(resource);
                let needed = describe(job, resource);
                let is_share = resource == GPUS && job.shape().gpu.is_share;
                let rule = if is_share { ", and no two users share a GPU" } else { "" };
                Some(format!(
                    "waiting for {needed}: {name} has {} of {all} free{rule}",
                    free.get(resource)
                ))
            });
        nearest.unwrap_or_else(|| "the free room is kept for a job that has preempted".to_owned())
    }
}

/// What one task needs of that resource.
fn describe(job: &Job, resource: &str) -> String {
    let (mut text, wish) = (format_amount(resource, job.footprint.get(resource)), &job.shape().gpu);
    if resource == GPUS {
        text.extend(wish.model.as_ref().map(|model| format!(" of model `{}`", printable(model))));
        text.extend(wish.least_memory_mib.map(|mib| format!(" with {mib} MiB")));
    }
    text
}
