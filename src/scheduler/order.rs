//! Fair share: the order in which a pass tries the waiting jobs. It picks a queue, then a user in
//! that queue, and then that user's first job.
//!
//! Each rank below is compared field by field, and the lowest goes first.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{
    dominant_share::{Share, ShareScale},
    job::{Job, SortKey},
    queue_tree::QueueState,
    state::Scheduler,
    user_queue::UserQueueId,
};
use crate::model::{JobId, Quantities, Scalar};

/// How many more shapes of one user queue a pass tries after the first that must wait.
const MAX_SKIPPED_SHAPES: usize = 64;

/// The rank of a job that has no `Job::protection_order`.
const UNPROTECTED: u64 = u64::MAX;

/// How a queue's use compares with its guarantee.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum GuaranteeRank {
    /// It would be within its guarantee even with its next job.
    Within,
    /// It is below its guarantee, but its next job would exceed it.
    Below,
    /// It has used up its guarantee, or has none for what its next job wants.
    Borrowing,
}

/// The rank of a queue among its siblings.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct QueueRank {
    guarantee: GuaranteeRank,
    protection_order: u64,
    is_starved: Reverse<bool>,
    weighted_share: Share,
    last_served: u64,
    index: usize,
}

/// The rank of a user queue among those of its queue, going by its next job.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct UserRank {
    priority: Reverse<i32>,
    protection_order: u64,
    is_starved: Reverse<bool>,
    share: Share,
    last_served: u64,
    job: JobId,
}

/// How far a pass has got in one user queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    user_queue: UserQueueId,
    /// This job must wait, and so must all before it.
    last_skipped: Option<SortKey>,
    skipped_shapes: usize,
}

/// The order of one pass.
///
/// Ranks get worse as the pass places tasks, so a stored rank may be too good. It is computed again
/// when it comes to the top, which is cheaper than ranking everything after each placement.
pub(super) struct JobOrder {
    /// The leaf queues that have jobs to try, sorted by the ranks of their ancestors, root first.
    leaves: BTreeSet<(Vec<QueueRank>, usize)>,
    /// For each queue, by its index, the user queues that have jobs to try.
    users: Vec<BTreeSet<(UserRank, Cursor)>>,
}

impl JobOrder {
    pub fn new(scheduler: &Scheduler, scale: &ShareScale) -> Self {
        let ranked = |&user_queue: &UserQueueId| {
            let cursor = Cursor { user_queue, last_skipped: None, skipped_shapes: 0 };
            Some((user_rank(scheduler, scale, cursor)?, cursor))
        };
        let users_of = |queue: &QueueState| queue.user_queues.keys().filter_map(ranked).collect();
        let users: Vec<BTreeSet<_>> = scheduler.tree.queues.iter().map(users_of).collect();
        // An empty list of ranks sorts first, so `next` ranks every leaf before it returns a job.
        let with_jobs = (0..users.len()).filter(|&leaf| !users[leaf].is_empty());
        Self { leaves: with_jobs.map(|leaf| (Vec::new(), leaf)).collect(), users }
    }

    /// The job to try next. It is returned again until it has been served or skipped.
    pub fn next(&mut self, scheduler: &Scheduler, scale: &ShareScale) -> Option<JobId> {
        loop {
            let (stored_rank, leaf) = self.leaves.pop_first()?;
            let Some(job) = self.next_in_leaf(scheduler, scale, leaf) else { continue };
            let rank = path_rank(scheduler, scale, &scheduler.jobs[&job]);
            // It is still first if its rank is no worse than before, or beats the runner-up's.
            let is_first =
                rank <= stored_rank || self.leaves.first().is_none_or(|(next, _)| rank < *next);
            self.leaves.insert((rank, leaf));
            if is_first {
                return Some(job);
            }
        }
    }

    fn next_in_leaf(
        &mut self,
        scheduler: &Scheduler,
        scale: &ShareScale,
        leaf: usize,
    ) -> Option<JobId> {
        let users = &mut self.users[leaf];
        loop {
            let (_, cursor) = users.pop_first()?;
            let Some(rank) = user_rank(scheduler, scale, cursor) else { continue };
            let job = rank.job;
            let is_first = users.first().is_none_or(|(next, _)| rank <= *next);
            users.insert((rank, cursor));
            if is_first {
                return Some(job);
            }
        }
    }

    /// Moves past the job that `next` returned, and past the rest of its shape in its user queue.
    pub fn skip(&mut self, job: &Job) {
        let users = &mut self.users[job.leaf];
        let Some((rank, mut cursor)) = users.pop_first() else { return };
        if cursor.skipped_shapes < MAX_SKIPPED_SHAPES {
            cursor.last_skipped = Some(job.sort_key());
            cursor.skipped_shapes += 1;
            users.insert((rank, cursor));
        }
    }
}

/// `None` if the user queue has no job left to try.
fn user_rank(scheduler: &Scheduler, scale: &ShareScale, cursor: Cursor) -> Option<UserRank> {
    let id = cursor.user_queue;
    let (_, priority, job) = scheduler.tree.user_queue(id)?.head_after(cursor.last_skipped)?;
    let account = scheduler.tree.queues[id.leaf].users.get(&id.uid)?;
    Some(UserRank {
        priority,
        protection_order: scheduler.jobs[&job].protection_order.unwrap_or(UNPROTECTED),
        is_starved: Reverse(account.is_starved(&scheduler.jobs[&job], scheduler.now)),
        share: scale.share(&account.counted()),
        last_served: account.last_served,
        job,
    })
}

/// The rank of each queue on the way from the root to the job's leaf. The root has no siblings, and
/// so no rank.
fn path_rank(scheduler: &Scheduler, scale: &ShareScale, job: &Job) -> Vec<QueueRank> {
    let demand = job.demand();
    let mut guarantee = GuaranteeRank::Borrowing;
    let mut ranks = Vec::new();
    for (index, queue) in scheduler.tree.path_to_root(job.leaf) {
        if queue.config.parent.is_none() {
            break;
        }
        // A queue with no guarantee takes the rank of its child on this path.
        guarantee = guarantee_rank(queue, &demand).unwrap_or(guarantee);
        ranks.push(QueueRank {
            guarantee,
            protection_order: job.protection_order.unwrap_or(UNPROTECTED),
            is_starved: Reverse(queue.total.is_starved(job, scheduler.now)),
            weighted_share: scale.weighted_share(&queue.total.counted(), queue.config.weight),
            last_served: queue.total.last_served,
            index,
        });
    }
    ranks.reverse();
    ranks
}

/// `None` if the queue has no guarantee.
fn guarantee_rank(queue: &QueueState, demand: &Quantities) -> Option<GuaranteeRank> {
    if queue.config.guaranteed.is_empty() {
        None
    } else if !queue.guarantees_some_of(demand) {
        Some(GuaranteeRank::Borrowing)
    } else if queue.guarantee_covers(demand) {
        Some(GuaranteeRank::Within)
    } else if is_below_guarantee(queue) {
        Some(GuaranteeRank::Below)
    } else {
        Some(GuaranteeRank::Borrowing)
    }
}

/// Whether the queue is guaranteed more than zero of something, and uses less than that of each.
fn is_below_guarantee(queue: &QueueState) -> bool {
    let mut guaranteed =
        queue.config.guaranteed.iter().filter(|(_, amount)| *amount > Scalar::ZERO).peekable();
    guaranteed.peek().is_some()
        && guaranteed.all(|(resource, amount)| queue.total.projected.get(resource) < amount)
}
