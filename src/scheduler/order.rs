//! Whose turn it is: first which queue, and then which job in it.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{
    Scheduler,
    job::{Job, Place},
    line::LineKey,
    share::{Scale, Share},
    tree::Branch,
};
use crate::model::{JobId, Quantities, Scalar};

/// How many shapes of one line are tried in a pass after the first that must wait.
const SEARCH_DEPTH: usize = 64;

/// The lowest goes first, here and below.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    /// It is below its guarantee, and would be within it with its next job too.
    Within,
    Below,
    Borrowing,
}

/// A queue among its siblings.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct QueueRank {
    standing: Standing,
    seniority: u64,
    share: Share,
    turn: u64,
    index: usize,
}

/// A line among those of its queue.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LineRank {
    priority: Reverse<i32>,
    seniority: u64,
    share: Share,
    turn: u64,
    job: JobId,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    key: LineKey,
    /// All up to here must wait.
    passed: Option<Place>,
    skips: usize,
}

/// Ranks worsen as a pass places tasks. So each is worked out anew only when it comes to the top.
pub(super) struct Order {
    queues: BTreeSet<(Vec<QueueRank>, usize)>,
    lines: Vec<BTreeSet<(LineRank, Cursor)>>,
}

impl Order {
    pub fn new(scheduler: &Scheduler, scale: &Scale) -> Self {
        let lines_of = |(leaf, branch): (usize, &Branch)| {
            let cursors = branch.lines.keys().map(|&key| Cursor { key, passed: None, skips: 0 });
            cursors.filter_map(|at| Some((line_rank(scheduler, scale, leaf, at)?, at))).collect()
        };
        let lines: Vec<BTreeSet<_>> =
            scheduler.tree.branches.iter().enumerate().map(lines_of).collect();
        let busy = (0..lines.len()).filter(|&leaf| !lines[leaf].is_empty());
        // An empty rank is the best, and so is put right before any job is given out.
        Self { queues: busy.map(|leaf| (Vec::new(), leaf)).collect(), lines }
    }

    /// It stays the next until it is placed, or skipped.
    pub fn next(&mut self, scheduler: &Scheduler, scale: &Scale) -> Option<JobId> {
        loop {
            let (stale, leaf) = self.queues.pop_first()?;
            let Some(job) = self.next_in(scheduler, scale, leaf) else { continue };
            let rank = queue_rank(scheduler, scale, &scheduler.jobs[&job]);
            let is_first =
                rank <= stale || self.queues.first().is_none_or(|(next, _)| rank < *next);
            self.queues.insert((rank, leaf));
            if is_first {
                return Some(job);
            }
        }
    }

    fn next_in(&mut self, scheduler: &Scheduler, scale: &Scale, leaf: usize) -> Option<JobId> {
        let lines = &mut self.lines[leaf];
        loop {
            let (_, cursor) = lines.pop_first()?;
            let Some(rank) = line_rank(scheduler, scale, leaf, cursor) else { continue };
            let (job, is_first) = (rank.job, lines.first().is_none_or(|(next, _)| rank <= *next));
            lines.insert((rank, cursor));
            if is_first {
                return Some(job);
            }
        }
    }

    /// The job that `next` gave must wait, and with it all of its shape in its line.
    pub fn skip(&mut self, job: &Job) {
        let lines = &mut self.lines[job.leaf];
        if let Some((rank, cursor)) = lines.pop_first().filter(|(_, at)| at.skips < SEARCH_DEPTH) {
            lines.insert((
                rank,
                Cursor { passed: Some(job.place()), skips: cursor.skips + 1, ..cursor },
            ));
        }
    }
}

fn line_rank(scheduler: &Scheduler, scale: &Scale, leaf: usize, at: Cursor) -> Option<LineRank> {
    let (priority, job) = scheduler.tree.line((leaf, at.key))?.head_after(at.passed)?;
    let account = scheduler.tree.branches[leaf].users.get(&at.key.0)?;
    let seniority = scheduler.jobs[&job].seniority.unwrap_or(u64::MAX);
    Some(LineRank {
        priority,
        seniority,
        share: scale.share(&account.soon),
        turn: account.turn,
        job,
    })
}

/// From the root down. A queue with no guarantee stands as the one beneath it does.
fn queue_rank(scheduler: &Scheduler, scale: &Scale, job: &Job) -> Vec<QueueRank> {
    let (wanted, mut standing) = (job.wanted(), Standing::Borrowing);
    let path = scheduler.tree.path(job.leaf).filter(|(_, branch)| branch.queue.parent.is_some());
    let rank = |(index, branch): (usize, &Branch)| {
        standing = own_standing(branch, &wanted).unwrap_or(standing);
        let share = scale.weighted_share(&branch.all.soon, branch.queue.weight);
        let seniority = job.seniority.unwrap_or(u64::MAX);
        QueueRank { standing, seniority, share, turn: branch.all.turn, index }
    };
    let mut ranks: Vec<QueueRank> = path.map(rank).collect();
    ranks.reverse();
    ranks
}

fn own_standing(branch: &Branch, wanted: &Quantities) -> Option<Standing> {
    let (guaranteed, used) = (&branch.queue.guaranteed, &branch.all.soon);
    let mut named = guaranteed.iter().filter(|(_, amount)| *amount > Scalar::ZERO).peekable();
    if guaranteed.is_empty() {
        None
    } else if !branch.guarantees_some_of(wanted) {
        Some(Standing::Borrowing)
    } else if branch.guarantee_covers(wanted) {
        Some(Standing::Within)
    } else if named.peek().is_some() && named.all(|(name, amount)| used.get(name) < amount) {
        Some(Standing::Below)
    } else {
        Some(Standing::Borrowing)
    }
}
