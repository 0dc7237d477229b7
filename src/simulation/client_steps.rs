//! What users and operators ask of the master.

use super::{
    job_changes::JobChange,
    workload::{self},
    world::{Node, World},
};
use crate::{
    master::cluster::AgentChange,
    model::{JobUpdate, Target, TaskState, Time, User},
};

impl World {
    pub(super) fn submit(&mut self, _: usize) {
        let is_old = |node: &Node| node.host.borrow().info.capabilities.protocol_revision == 0;
        let has_old_agent = self.nodes.iter().any(is_old);
        let spec = workload::job(&mut self.random, &self.store, self.now.wall, has_old_agent);
        let answer = self
            .in_master(|master| (master.submit(workload::user(), spec.clone(), None), spec.name));
        self.acknowledged.extend(answer);
    }

    pub(super) fn kill(&mut self, _: usize) {
        if let Some(job) = self.random.choice(self.live_jobs()) {
            let target = Target { job, index: self.random.bool().then_some(0) };
            self.in_master(|master| master.kill(target, None));
        }
    }

    pub(super) fn change_job(&mut self, _: usize) {
        let Some(job) = self.random.choice(self.live_jobs()) else { return };
        let change = JobChange::random(&mut self.random, self.now.wall);
        let caller = if self.random.u32(..4) == 0 { User::root() } else { workload::user() };
        self.in_master(|master| change.apply(master, job, &caller));
    }

    pub(super) fn let_all_jobs_begin(&mut self) {
        let begin_now =
            JobChange::Update(JobUpdate { begin: Some(Time(0)), ..JobUpdate::default() });
        for job in self.live_jobs() {
            let status = &self.store.jobs[&job].status;
            let change = match (status.hold, status.begin) {
                (Some(_), _) => &JobChange::Release,
                (_, Some(_)) => &begin_now,
                _ => continue,
            };
            self.in_master(|master| change.apply(master, job, &User::root()));
        }
    }

    /// From any state, an estimate comes to its end by itself, and is only for jobs that wait.
    pub(super) fn estimate(&mut self, _: usize) {
        let Some(master) = &self.master else { return };
        for job in master.estimator().run(|| true).by_job.keys() {
            let waits = master.tasks(*job).iter().any(|task| task.state == TaskState::Pending);
            assert!(waits, "job {job} has an estimate, and does not wait");
        }
    }

    pub(super) fn change_agent(&mut self, n: usize, change: AgentChange) {
        self.in_master(|master| master.change_agent(&format!("node{n}"), change));
    }

    pub(super) fn drain(&mut self, n: usize) {
        let change = if self.random.u32(..3) == 0 {
            AgentChange::Drain { reason: None }
        } else {
            AgentChange::Resume
        };
        self.change_agent(n, change);
    }

    pub(super) fn remove(&mut self, n: usize) {
        self.change_agent(n, AgentChange::Remove);
    }
}
