//! One walk through the waiting jobs, each in its turn.

use super::{
    Decision, Name, Placed, Scheduler, Spots, eviction::Searches, job::Job, order::Order,
    reservation::Reservations, share::Scale,
};
use crate::model::{JobId, Quantities, TaskId, Time};

pub(super) struct Pass {
    pub now: Time,
    pub scale: Scale,
    pub decisions: Vec<Decision>,
    pub searches: Searches,
    reservations: Reservations,
}

enum Verdict {
    /// The job has moved on, or has left the line.
    Settled,
    Waits {
        behind: Option<(JobId, Time)>,
    },
}

impl Scheduler {
    pub fn schedule(&mut self, now: Time) -> Vec<Decision> {
        let mut pass = Pass {
            now,
            scale: Scale::new(&self.nodes.total),
            decisions: Vec::new(),
            searches: Searches::new(),
            reservations: Reservations::default(),
        };
        self.next_wake = None;
        self.keep_promises(&mut pass);
        let mut order = Order::new(self, &pass.scale);
        while let Some(id) = order.next(self, &pass.scale) {
            if let Verdict::Waits { behind } = self.consider(id, &mut pass) {
                let job = &self.jobs[&id];
                self.tree
                    .edit_line(job.line(), |line| line.edit(&job.ask.shape, |g| g.behind = behind));
                order.skip(job);
            }
        }
        pass.decisions
    }

    /// A job that has evicted starts as soon as there is room anywhere. Its promise lapses if its
    /// agent has closed, or a limit has been lowered.
    fn keep_promises(&mut self, pass: &mut Pass) {
        for (id, spots) in std::mem::take(&mut self.promises) {
            self.forget_promise(id, &spots);
            let job = &self.jobs[&id];
            if !job.wants_room() {
            } else if let Some(spots) = self.find_room(job, |_, count| count) {
                self.place(id, spots, pass);
            } else if self.will_fit_quotas(job)
                && spots.iter().all(|(name, count)| self.places_soon(job, name) >= *count)
            {
                self.promise(id, spots);
            }
        }
    }

    fn consider(&mut self, id: JobId, pass: &mut Pass) -> Verdict {
        let job = &self.jobs[&id];
        if let Some(spots) = self.find_room(job, |_, count| count) {
            return self.pass_reservations(id, spots, pass);
        }
        let (wanted, nothing) = (job.wanted(), Quantities::default());
        let is_too_large =
            self.tree.quotas(job).any(|q| q.limits.passed_by(&nothing, &wanted).is_some());
        if is_too_large || !self.nodes.could_run(job) {
            self.tree.edit_line(job.line(), |line| line.set_parked(&job.ask.shape, true));
            self.parked.push((job.line(), job.ask.shape.clone()));
            Verdict::Settled
        } else if self.evict_for(id, pass) {
            Verdict::Settled
        } else {
            pass.reservations.request(id);
            Verdict::Waits { behind: None }
        }
    }

    /// There is room at `spots`, unless a job that came before needs it.
    fn pass_reservations(&mut self, id: JobId, spots: Spots, pass: &mut Pass) -> Verdict {
        let Pass { reservations, now, scale, .. } = pass;
        reservations.lay(self, *now, scale);
        let job = &self.jobs[&id];
        let (end, mut objectors) = (job.end_from(*now), Vec::new());
        reservations.check_quotas(self, job, end, &mut objectors);
        let spots = match objectors.is_empty() {
            true if reservations.holds_no_agent() => Some(spots),
            true => self.find_room(job, |name, count| {
                reservations.spare(self, name, job, end, count, &mut objectors)
            }),
            false => None,
        };
        // A guarantee that could be had by eviction is not put off by leaving the room idle.
        let beside_borrowers =
            |name: &Name, count| if self.outranks_borrower_on(job, name, *now) { count } else { 0 };
        let due = (spots.is_none() && self.claim_of(job).is_some()).then(|| self.evicts_from(job));
        let spots = spots.or_else(|| due.and_then(|_| self.find_room(job, beside_borrowers)));
        if let Some(spots) = &spots {
            reservations.admit(self, job, end, spots);
        }
        due.filter(|due| due > now).into_iter().for_each(|due| self.wake_by(due));
        for (objector, _) in &objectors {
            self.counter += 1;
            self.jobs.get_mut(objector).map(|job| job.seniority.get_or_insert(self.counter));
        }
        match spots {
            Some(spots) => {
                self.place(id, spots, pass);
                Verdict::Settled
            }
            None => Verdict::Waits { behind: objectors.first().copied() },
        }
    }

    /// Where its next placement fits now, leaving what is promised. `allow` may take fewer of the
    /// tasks that an agent has room for.
    pub(super) fn find_room(
        &self,
        job: &Job,
        mut allow: impl FnMut(&Name, u32) -> u32,
    ) -> Option<Spots> {
        let wanted = job.wanted();
        if !self.tree.quotas(job).all(|quota| quota.has_room_for(&wanted)) {
            return None;
        }
        let (mut spots, mut left) = (Spots::new(), job.shape().together);
        for (name, mut count) in self.nodes.fitting(job) {
            let Some(node) = self.node_for(job, name) else { continue };
            if !node.promised.is_empty() {
                count = count.min(self.places_soon(job, name));
            }
            count = allow(name, count.min(left));
            spots.extend((count > 0).then(|| (name.clone(), count)));
            left -= count;
            if left == 0 {
                return Some(spots);
            }
        }
        None
    }

    fn place(&mut self, id: JobId, spots: Spots, pass: &mut Pass) {
        let mut tasks = Vec::new();
        for agent in
            spots.iter().flat_map(|(name, count)| std::iter::repeat_n(name, *count as usize))
        {
            let job = &self.jobs[&id];
            let (Some(&index), Some(node)) = (job.ready.first(), self.nodes.get(agent)) else {
                break;
            };
            let ports = node.offer.pick_ports(job, &node.ports, node.last_port);
            let placed = Placed {
                agent: agent.clone(),
                ports,
                grant: node.offer.pick_gpus(&node.load, job),
                since: pass.now,
            };
            self.occupy(TaskId { job: id, index }, placed.clone());
            tasks.push((TaskId { job: id, index }, placed));
        }
        self.take_turn(id);
        pass.decisions.push(Decision::Place(tasks));
    }

    pub(super) fn take_turn(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        (job.seniority, job.reserved, job.search_pause) = Default::default();
        self.counter += 1;
        self.tree.edit_accounts(job, |account| account.turn = self.counter);
    }
}
