//! What executors, agents and their hosts do.

use super::{host::SimulatedHost, world::World};
use crate::model::{AttemptId, TaskState};

impl World {
    pub(super) fn random_attempt(&mut self, n: usize) -> Option<AttemptId> {
        self.random.choice(self.nodes[n].host.borrow().live.keys().copied())
    }

    pub(super) fn executor_advances(&mut self, n: usize) {
        if let Some(id) = self.random_attempt(n) {
            let attempt_runs = |host: &SimulatedHost| {
                host.live[&id].kill.is_none()
                    && host.live[&id]
                        .journal
                        .last()
                        .is_some_and(|last| last.state == TaskState::Running)
            };
            if self.has_long_tasks
                && attempt_runs(&self.nodes[n].host.borrow())
                && !self.is_healing
                && self.random.u32(..30) > 0
            {
                return;
            }
            self.nodes[n].host.borrow_mut().advance_executor(id, self.random.u32(..4) > 0);
        }
    }

    /// The attempt's processes live on until the agent has torn it down.
    pub(super) fn executor_crashes(&mut self, n: usize) {
        if let Some(id) = self.random_attempt(n) {
            self.nodes[n].host.borrow_mut().live.get_mut(&id).unwrap().has_executor = false;
        }
    }

    pub(super) fn agent_receives_updates(&mut self, n: usize) {
        let Some(id) = self.random_attempt(n) else { return };
        let host = self.nodes[n].host.borrow();
        if !host.agent.linked.contains(&id) {
            return;
        }
        let journal = host.live[&id].journal.clone();
        let has_executor = host.live[&id].has_executor;
        drop(host);
        self.in_agent(n, |agent| {
            for update in journal {
                agent.on_update(update);
            }
            if !has_executor {
                agent.on_executor_gone(id, None);
            }
        });
    }

    /// Runs some of the agent's jobs, and delivers some of their completions. Both are chosen at
    /// random, so any can be late and any can pass another.
    pub(super) fn agent_jobs_advance(&mut self, n: usize) {
        let host = self.nodes[n].host.clone();
        for _ in 0..2 * self.batch_size() {
            if self.nodes[n].agent.is_none() {
                return;
            }
            let jobs = host.borrow().agent.jobs.len();
            let completions = host.borrow().agent.completions.len();
            let Some(pick) = self.random.choice(0..jobs + completions) else { return };
            if pick < jobs {
                host.borrow_mut().run_job(pick);
                let expired = std::mem::take(&mut host.borrow_mut().agent.expired);
                // In this call the agent may crash, with the job done and its completion undelivered.
                self.in_agent(n, |agent| agent.on_expired(&expired));
            } else {
                let completion = host.borrow_mut().take_completion(pick - jobs);
                self.in_agent(n, |agent| agent.on_completion(completion));
            }
        }
    }

    /// Another agent on the host claims a free GPU, or releases one that it has.
    pub(super) fn foreign_claim_changes(&mut self, n: usize) {
        let mut host = self.nodes[n].host.borrow_mut();
        let gpu = self.random.choice(&host.info.gpus).unwrap().uuid.clone();
        let is_claimed = host
            .live
            .values()
            .any(|a| (a.has_executor || a.has_processes) && a.report.gpus.contains(&gpu));
        if !host.foreign_claims.remove(&gpu) && !is_claimed {
            host.foreign_claims.insert(gpu);
        }
    }

    pub(super) fn host_breaks_or_recovers(&mut self, n: usize) {
        let mut host = self.nodes[n].host.borrow_mut();
        let fate = self.random.u32(..4);
        host.is_broken = fate == 0;
        host.lacks_directory = fate == 1;
    }

    /// The agent is killed now, or in the middle of what it does next.
    pub(super) fn agent_crashes(&mut self, n: usize) {
        self.nodes[n].host.borrow_mut().agent.effects_until_crash = Some(self.random.u32(..5));
        self.in_agent(n, |_| ());
    }

    pub(super) fn reboot(&mut self, n: usize) {
        self.nodes[n].agent = None;
        self.nodes[n].link = None;
        self.nodes[n].host.borrow_mut().reboot();
    }
}
