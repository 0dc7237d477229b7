//! A scheduling pass: tries the waiting jobs in order. Each one is placed, preempts, or waits.

use super::{
    backfill::Backfill,
    dominant_share::ShareScale,
    job::{AgentName, Allocation, Job, Placed},
    order::JobOrder,
    preemption::PreemptionPlanner,
    state::Scheduler,
    user_queue::{Blocker, UserQueueId},
};
use crate::model::{JobId, MonotonicTime, Quantities, TaskId};

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// Start one task, or a whole gang. The scheduler has already counted them as placed.
    Place(Vec<(TaskId, Placed)>),
    /// Stop the victims. The scheduler has already counted them as stopping, and has promised their
    /// room to `preemptor`.
    Evict { victims: Vec<TaskId>, preemptor: JobId },
}

/// The state that lasts for one pass.
struct Pass<'a> {
    now: MonotonicTime,
    scale: &'a ShareScale,
    decisions: Vec<Decision>,
    preemption: PreemptionPlanner<'a>,
    backfill: Backfill,
    /// The earliest time at which a job that this pass has left waiting may preempt, if it gets a victim.
    may_preempt_at: Option<MonotonicTime>,
}

/// What came of trying a job.
enum Outcome {
    /// The job was placed, was promised room or was parked, so the order has moved on.
    Handled,
    /// The job must wait, and the pass must skip it. If it fits, `blocker` is why it may not start.
    Waits { blocker: Option<Blocker> },
}

impl Scheduler {
    /// Runs one pass.
    pub fn schedule(&mut self, now: MonotonicTime) -> Vec<Decision> {
        let scale = ShareScale::new(&self.nodes.total);
        let mut pass = Pass {
            now,
            scale: &scale,
            decisions: Vec::new(),
            preemption: PreemptionPlanner::new(now, &scale),
            backfill: Backfill::default(),
            may_preempt_at: None,
        };
        self.now = now;
        self.next_wake = self.next_change_of_reservations();
        self.place_preemptors(&mut pass);
        let mut order = JobOrder::new(self, &scale);
        while let Some(id) = order.next(self, &scale) {
            if let Outcome::Waits { blocker } = self.try_job(id, &mut pass) {
                let job = &self.jobs[&id];
                self.tree.edit_user_queue(UserQueueId::of(job), |queue| {
                    queue.set_blocker(job.shape(), blocker)
                });
                order.skip(job);
            }
        }
        pass.backfill.fetch_ahead(self, now, &scale);
        pass.decisions
    }

    /// A job that has been promised room goes before all others, and starts as soon as it fits
    /// anywhere. Its promise is dropped if it can no longer be kept, as when the agent has closed
    /// or a quota has been lowered.
    fn place_preemptors(&mut self, pass: &mut Pass) {
        for (id, promised) in std::mem::take(&mut self.promises) {
            self.undo_promise(id, &promised);
            let job = &self.jobs[&id];
            if !job.needs_placement() {
                continue;
            }
            let with_image = |agent: &AgentName, count| {
                if self.images.allows(job, agent, pass.now) { count } else { 0 }
            };
            if let Some(allocation) = self.find_room_limited(job, with_image) {
                pass.decisions.push(Decision::Place(self.place(id, &allocation, pass.now, &[])));
            } else if self.will_fit_quotas(job)
                && self.images.allows_all(job, &promised, pass.now)
                && promised.iter().all(|(agent, count)| self.projected_fit(job, agent) >= *count)
            {
                self.promise(id, promised);
            }
        }
    }

    fn try_job(&mut self, id: JobId, pass: &mut Pass) -> Outcome {
        let job = &self.jobs[&id];
        if let Some(allocation) = self.find_room(job) {
            return self.try_backfill(id, allocation, pass);
        }
        if !self.fits_idle_cluster(job) {
            let user_queue = UserQueueId::of(job);
            let shape = &job.request.shape;
            self.tree.edit_user_queue(user_queue, |queue| queue.set_parked(shape, true));
            self.parked.push((user_queue, shape.clone()));
            return Outcome::Handled;
        }
        if let Some(victims) = pass.preemption.preempt_for(self, id) {
            if !victims.is_empty() {
                pass.decisions.push(Decision::Evict { victims, preemptor: id });
            }
            return Outcome::Handled;
        }
        let job = &self.jobs[&id];
        if self.may_come_to_preempt(job) && self.preemption_scope(job).is_none() {
            let time = self.may_preempt_at(job);
            pass.may_preempt_at = Some(pass.may_preempt_at.map_or(time, |other| other.min(time)));
        }
        pass.backfill.request_hold(id);
        Outcome::Waits { blocker: None }
    }

    /// Whether the job's quotas and the open agents would take it if nothing else ran.
    fn fits_idle_cluster(&self, job: &Job) -> bool {
        let demand = job.demand();
        let nothing = Quantities::default();
        self.tree.quotas(job).all(|quota| quota.allows_beside(&nothing, &demand))
            && self.nodes.could_run(job)
    }

    /// Places a job that fits at `first_choice`, unless it would delay an earlier job that waits.
    /// In that case it looks for other agents. If they lack its image, it only gets a hold on them.
    fn try_backfill(&mut self, id: JobId, first_choice: Allocation, pass: &mut Pass) -> Outcome {
        let now = pass.now;
        let backfill = &mut pass.backfill;
        backfill.make_requested_holds(self, now, pass.scale);

        let job = &self.jobs[&id];
        let deadline = job.deadline_from(now);
        let mut blockers = backfill.blockers_in_quotas(self, job, deadline);
        let mut allocation = if !blockers.is_empty() {
            None
        } else if backfill.holds_no_agent() {
            Some(first_choice)
        } else {
            self.find_room_limited(job, |agent, count| {
                backfill.limit_on_agent(self, agent, job, deadline, count, &mut blockers)
            })
        };

        // Holds do not keep a job off an agent where it could preempt. Its guarantee entitles it to
        // run there, and taking idle room is better than evicting.
        let mut may_preempt_at = None;
        if allocation.is_none() && self.scope_of_guarantees(job).is_some() {
            may_preempt_at = Some(self.may_preempt_at(job));
            allocation = self.find_room_limited(job, |agent: &AgentName, count| {
                if self.could_preempt_on(job, agent, now) { count } else { 0 }
            });
        }
        if let Some(time) = may_preempt_at.filter(|time| *time > now) {
            self.wake_by(time);
        }
        self.protect(&blockers);

        let Some(allocation) = allocation else {
            return Outcome::Waits { blocker: blockers.first().copied() };
        };
        let job = &self.jobs[&id];
        if !self.images.allows_all(job, &allocation, now) {
            let room = self.fetch_for_waiting_tasks(id, allocation);
            backfill.hold_for_image(self, id, room, now);
            return Outcome::Waits { blocker: None };
        }
        let passed = backfill.holders(self, job, &allocation);
        backfill.count_placement(self, job, deadline, &allocation);
        pass.decisions.push(Decision::Place(self.place(id, &allocation, now, &passed)));
        // This task may be the first victim of a job that has been tried already.
        if let Some(time) = pass.may_preempt_at {
            self.wake_by(time.max(now));
        }
        Outcome::Handled
    }

    /// Protects each of those jobs that is not protected yet.
    fn protect(&mut self, blockers: &[Blocker]) {
        for blocker in blockers {
            self.sequence += 1;
            if let Some(job) = self.jobs.get_mut(&blocker.job) {
                job.protection_order.get_or_insert(self.sequence);
            }
        }
    }
}
