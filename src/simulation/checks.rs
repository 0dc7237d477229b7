//! What must hold after every step, and once the cluster has come to rest. The store checks the
//! history, and the hosts check that no attempt starts twice.

use std::collections::BTreeSet;

use super::{
    host::{BROKEN, NO_DIRECTORY},
    workload::{MAX_GPUS_OF_B, THROTTLE_LIMIT},
    world::World,
};
use crate::{
    master::cluster::Effects,
    model::{JobState, Quantities, Reason, Subject, Task, TaskId, TaskState},
};

impl World {
    pub fn check(&self) {
        self.check_hosts();
        self.check_kills();
        self.check_time_limits();
        self.check_sharing();
        self.check_throttle();
        for (id, name) in &self.acknowledged {
            assert!(
                self.store.jobs.get(id).is_some_and(|job| job.spec.name == *name),
                "job {id} is lost"
            );
        }
        for agent in self.master.iter().flat_map(|master| master.agents()) {
            let mut sum = Quantities::default();
            for task in self.store.tasks.values().filter(|task| task.state.is_placed()) {
                if task.current_attempt().unwrap().agent == agent.record.info.name {
                    sum.add(&self.store.jobs[&task.id.job].spec.task.resources);
                }
            }
            assert_eq!(agent.used, sum, "`used` is not the sum of the live tasks");
            assert!(agent.record.info.resources.total().covers(&sum), "an agent is overfilled");
        }
    }

    /// Ports, gangs and the `max` of a queue, as the master has stored them.
    fn check_sharing(&self) {
        let mut gpus_of_b = 0;
        let mut ports = BTreeSet::new();
        for task in self.store.tasks.values() {
            let job = &self.store.jobs[&task.id.job];
            if let Some(attempt) = task.current_attempt().filter(|_| task.state.is_placed()) {
                gpus_of_b +=
                    if job.spec.queue == "root.b" { job.spec.task.resources.gpus() } else { 0 };
                assert!(
                    attempt.ports.iter().all(|port| ports.insert((&attempt.agent, port))),
                    "a port is held twice"
                );
            }
            if job.is_gang() {
                let first = &self.store.tasks[&TaskId { index: 0, ..task.id }];
                let progress =
                    |t: &Task| (t.attempt, t.attempts.len(), t.state == TaskState::Pending);
                assert_eq!(progress(task), progress(first), "gang {} has started in part", job.id);
                let has_failed = first.state.has_ended() && first.state != TaskState::Finished;
                let is_stopping = task.state.has_ended() || task.kill.is_some();
                assert!(!has_failed || is_stopping, "gang {} runs on in part", job.id);
            }
        }
        assert!(gpus_of_b <= MAX_GPUS_OF_B, "a max is passed");
    }

    /// The first live jobs of the throttle are let through, and no others.
    fn check_throttle(&self) {
        let live = self.store.jobs.values().filter(|job| !job.status.state.has_ended());
        for (job, place) in live.filter(|job| job.spec.placement.throttle.is_some()).zip(1..) {
            assert_eq!(job.status.is_throttled, place > THROTTLE_LIMIT.get(), "job {}", job.id);
        }
    }

    /// A kill that an agent has received reaches the executor, even if it came during the launch.
    fn check_kills(&self) {
        for node in self.nodes.iter().filter(|node| node.agent.is_some()) {
            let host = node.host.borrow();
            for id in host.agent.ordered_kills.intersection(&host.agent.linked) {
                assert!(host.live[id].kill.is_some(), "the attempt {id} has missed its kill");
            }
        }
    }

    /// A new time limit reaches the executor, whichever daemon has restarted meanwhile.
    fn check_time_limits(&self) {
        for node in self.nodes.iter().filter(|node| self.is_up_to_date(node)) {
            let host = node.host.borrow();
            for id in &host.agent.linked {
                let Some(attempt) = host.live.get(id).filter(|a| a.has_processes && a.has_executor)
                else {
                    continue;
                };
                let task = &self.store.tasks[&attempt.report.task];
                let spec = &self.store.jobs[&task.id.job].spec;
                let limit = spec.task.time_limit.filter(|_| !spec.is_idle(task.id.index));
                let is_ending =
                    task.kill.is_some() || self.store.removed_agents.contains(&host.info.id);
                assert!(
                    is_ending || attempt.time_limit == limit,
                    "task {} has missed its time limit",
                    task.id
                );
            }
        }
    }

    /// What really runs on the hosts, against what the master believes.
    fn check_hosts(&self) {
        let mut alive = BTreeSet::new();
        for host in self.nodes.iter().map(|node| node.host.borrow()) {
            let mut held: BTreeSet<&String> = host.foreign_claims.iter().collect();
            for report in host.live.values().filter(|a| a.has_processes).map(|a| &a.report) {
                assert_eq!(report.gpus.len(), report.resources.gpus());
                for gpu in &report.gpus {
                    assert!(held.insert(gpu), "{gpu} is held twice");
                }
                // By removing an agent, the operator has declared its tasks dead, rightly or not.
                if !self.store.removed_agents.contains(&host.info.id) {
                    assert!(alive.insert(report.task), "task {} has two copies", report.task);
                    let task = &self.store.tasks[&report.task];
                    let is_counted =
                        task.state.is_placed() && task.current_attempt().unwrap().id == report.id;
                    assert!(
                        is_counted,
                        "task {} runs, and the master has it as {}",
                        task.id, task.state
                    );
                }
            }
        }
    }

    /// No job starts while it is held. No task fails for a broken host, and none for a missing
    /// directory while a host that it has not tried is in service. Call this before `effects` are
    /// committed.
    pub fn check_failures(&self, effects: &Effects) {
        for event in effects.events() {
            // A task is also staging again when its unreachable agent is back.
            if let Subject::Task { state: TaskState::Staging, index, .. } = event.subject
                && let stored = self.store.tasks.get(&TaskId { job: event.job, index })
                && stored.is_none_or(|task| task.state != TaskState::Unreachable)
                && let Some(master) = &self.master
                && let Some(job) = master.job(event.job)
            {
                assert!(
                    job.status.is_ready(),
                    "job {} has started too soon: {:?}",
                    job.id,
                    job.status
                );
            }
            let Subject::Task { index, task_ended: true, .. } = event.subject else { continue };
            let Some(job) = self.store.jobs.get(&event.job) else { continue };
            let task = &self.store.tasks[&TaskId { job: job.id, index }];
            // A gang may be ending for another of its tasks.
            if task.kill.is_some() || job.spec.placement.gang.is_some() {
                continue;
            }
            let message = event.outcome.message.as_deref().unwrap_or_default();
            assert!(!message.ends_with(BROKEN), "task {} has failed for its broken host", task.id);
            if message.ends_with(NO_DIRECTORY) && job.status.started.is_some() {
                let failed_on = &task.current_attempt().unwrap().agent;
                let is_untried = |name: &&String| {
                    *name != failed_on && !job.status.failed_agents.contains(*name)
                };
                let untried = self.store.agents.keys().find(is_untried);
                assert!(untried.is_none(), "task {} has failed with {untried:?} untried", task.id);
            }
        }
    }

    /// Each attempt is charged once, however often the master has restarted.
    fn check_ledger(&self) {
        let mut granted_seconds = 0.0;
        for task in self.store.tasks.values() {
            let job = &self.store.jobs[&task.id.job];
            for attempt in task.attempts.iter().filter(|attempt| attempt.started) {
                let held = attempt.ended.unwrap().since(attempt.placed.max(job.status.submitted));
                let resources =
                    attempt.ran_with.as_ref().map_or(&job.spec.task.resources, |w| &w.resources);
                granted_seconds += resources.gpus() as f64 * held.as_secs_f64();
            }
        }
        let charged: f64 = self.store.ledger.values().map(|time| time.granted_seconds).sum();
        assert!((charged - granted_seconds).abs() < 0.01, "{charged} s for {granted_seconds} s");
    }

    pub fn check_at_rest(&self) {
        self.check_ledger();
        for job in self.store.jobs.values() {
            let first = &self.store.tasks[&TaskId { job: job.id, index: 0 }];
            assert!(first.resumes_used <= job.spec.resumes, "job {} is resumed too often", job.id);
            let has_completed = job.status.state == JobState::Completed;
            assert!(
                !has_completed || first.state == TaskState::Finished,
                "job {} never finished",
                job.id
            );
        }
        assert!(
            self.master
                .iter()
                .flat_map(|m| m.agents())
                .all(|agent| agent.used == Quantities::default())
        );
        assert!(
            self.store.jobs.values().all(|job| !job.spec.name.starts_with("adopted")),
            "an ended attempt is adopted"
        );
        for task in self.store.tasks.values() {
            for attempt in &task.attempts {
                let (state, outcome) = &self.store.ends[&(task.id, attempt.number)];
                let true_end = self
                    .nodes
                    .iter()
                    .find_map(|node| node.host.borrow().true_ends.get(&attempt.id).cloned());
                match true_end.flatten() {
                    _ if *state == TaskState::Gone => {}
                    // For a kill, the master stores its own reason and not the executor's.
                    Some(end) if end.state == TaskState::Killed => assert_eq!(*state, end.state),
                    // In a gang, one task's time limit counts for the others that fail then.
                    Some(end)
                        if end.outcome.reason == Some(Reason::ExitCode)
                            && outcome.reason == Some(Reason::TimeLimit) =>
                    {
                        let spec = &self.store.jobs[&task.id.job].spec;
                        assert!(spec.placement.gang.is_some() && spec.task.time_limit.is_some());
                    }
                    Some(end) => {
                        // In a fleet, the master adds on which agent a launch has failed.
                        let added = format!("on {}, ", attempt.agent);
                        let mut outcome = outcome.clone();
                        outcome.message = outcome.message.map(|text| text.replacen(&added, "", 1));
                        assert_eq!((*state, outcome), (end.state, end.outcome), "task {}", task.id)
                    }
                    None => {
                        assert_ne!(*state, TaskState::Finished, "task {} never finished", task.id)
                    }
                }
            }
        }
    }
}
