//! An agent registers with all that it runs, and the master reconciles that with what it stored.

use std::collections::BTreeSet;

use super::{Agent, AgentRecord, Change, Cluster, SessionId, credentials::name_taken};
use crate::model::{
    AttemptId, AttemptReport, DEFAULT_GRACE, Gpu, GpuGrant, GpuWish, JobSpec, MasterMessage,
    Outcome, Reason, Registration, TaskId, TaskSpec, TaskState,
};

/// An id above this in a report is nonsense, and is not allowed to use up ours.
const MAX_REPORTED_JOB: u64 = 1 << 40;

impl Cluster {
    pub(super) fn register(&mut self, session: SessionId, registration: Registration) {
        if self.removed_agents.contains(&registration.info.id) {
            return self.refuse_removed(session);
        } else if let Some(objection) = self.objection_to(session, &registration) {
            return self.refuse(session, objection, false);
        }
        let Registration { info, busy_gpus, attempts, master_address, .. } = registration;
        let name = info.name.clone();
        let known = self.agents.get(&name);
        let stored = known.map(|agent| agent.record.clone());
        known.and_then(|agent| agent.session).into_iter().for_each(|old| self.disconnect(old));
        if stored.as_ref().is_some_and(|stored| stored.info.boot_id != info.boot_id) {
            self.give_up_tasks(
                &name,
                Reason::AgentRebooted,
                format!("the host of agent {name} rebooted"),
            );
        }

        let draining = stored.as_ref().is_some_and(|stored| stored.draining);
        let record = AgentRecord { info, draining, unreachable: false };
        // Nothing is written for an agent that has not changed, so it can return on a full disk.
        if stored.as_ref() != Some(&record) {
            self.step.effects.changes.push(Change::Agent(record.clone()));
        }
        let mut agent = Agent {
            session: Some(session),
            newest_session: session,
            busy_gpus,
            master_address,
            ..Agent::new(record)
        };
        if let Some(before) = self.agents.remove(&name) {
            (agent.attempts, agent.used, agent.observed) =
                (before.attempts, before.used, before.observed);
        }
        self.agents.insert(name.clone(), agent);
        self.sessions.insert(session, name.clone());
        self.offer_agent(&name);
        tracing::info!("agent {name} registered");
        let (term, timeout) = (self.head.term(), Some(self.settings.agent_timeout));
        self.send(&name, MasterMessage::Registered { term, timeout });
        self.send(&name, MasterMessage::Drain(draining));

        let reported: BTreeSet<AttemptId> = attempts.iter().map(|report| report.id).collect();
        for task in self.tasks_on(&name) {
            self.reconcile(task, &reported);
        }
        // No adopted task may get the id that another still goes by.
        let jobs = attempts.iter().filter(|report| !report.ended).map(|report| report.task.job);
        self.head.last_job =
            jobs.filter(|&job| job <= MAX_REPORTED_JOB).fold(self.head.last_job, u64::max);
        attempts
            .into_iter()
            .filter(|report| !report.ended)
            .for_each(|report| self.adopt(&name, report));
    }

    fn objection_to(&self, session: SessionId, registration: &Registration) -> Option<String> {
        let Registration { info, cluster_id, attempts, .. } = registration;
        let name = &info.name;
        let is_foreign = cluster_id.as_ref().is_some_and(|id| *id != self.head.cluster_id);
        let namesake = self.agents.get(name);
        let is_in_use = |agent: &Agent| agent.session.is_some() || !agent.attempts.is_empty();
        if is_foreign && attempts.iter().any(|report| !report.ended) {
            Some("it still runs tasks of another cluster, and can join once they have ended".into())
        } else if namesake.is_some_and(|other| other.record.info.id != info.id && is_in_use(other))
        {
            Some(name_taken(name))
        } else if namesake.is_some_and(|agent| agent.newest_session > session) {
            Some("it has had a newer session".into())
        } else if namesake.is_some_and(|agent| agent.record.info.id == info.id) {
            None
        } else {
            self.objection_to_name(name, &info.id)
        }
    }

    pub fn refuse_removed(&mut self, session: SessionId) {
        self.refuse(session, "an operator removed this agent".to_owned(), true);
    }

    pub fn refuse(&mut self, session: SessionId, message: String, removed: bool) {
        self.step.effects.messages.push((session, MasterMessage::Refused { message, removed }));
        self.disconnect(session);
    }

    fn reconcile(&mut self, id: TaskId, reported: &BTreeSet<AttemptId>) -> Option<()> {
        let task = self.task(id)?;
        let (run, kill, state) = (task.current_run()?.clone(), task.kill, task.last_reachable);
        if task.state == TaskState::Unreachable {
            self.enter(id, state, Outcome::saying(format!("agent {} is back", run.agent)), false);
            self.update_outlook(id);
        }
        let is_reported = reported.contains(&run.id);
        if !is_reported && state != TaskState::Staging {
            self.send(&run.agent, MasterMessage::Recall(run.id));
        } else if let Some(kill) = kill {
            self.send(&run.agent, MasterMessage::Kill(run.id, kill));
        } else if !is_reported {
            self.send_launch(id);
        }
        Some(())
    }

    /// An attempt that we have no record of, as after a restore from a backup, runs on as a job of
    /// its own, so that it is counted and seen, and can be killed.
    fn adopt(&mut self, agent: &str, report: AttemptReport) {
        if self.agents.get(agent).is_none_or(|agent| agent.attempts.contains_key(&report.id)) {
            return;
        }
        let gpus = self.agents.get(agent).into_iter().flat_map(|agent| &agent.record.info.gpus);
        let held = gpus.filter(|gpu| gpu.mig_profile.is_none() && report.gpus.contains(&gpu.uuid));
        let kinds = held.map(Gpu::kind).collect();
        let task = TaskSpec {
            resources: report.resources,
            gpu: GpuWish { is_share: report.share_group.is_some(), ..GpuWish::default() },
            grace: DEFAULT_GRACE,
            ..TaskSpec::default()
        };
        let name = format!("adopted-{}", report.task);
        let spec = JobSpec { requeue: false, queue: report.queue, ..JobSpec::new(name, task) };
        let id = TaskId { job: self.submit(report.user, spec, None), index: 0 };
        tracing::warn!("adopting task {} of agent {agent} as task {id}", report.task);
        let grant = GpuGrant { share_group: report.share_group, kinds };
        self.assign(id, agent, report.id, (Vec::new(), grant));
        self.occupy(id);
        if let Some(task) = self.edit_task(id) {
            task.gpus = report.gpus;
        }
        self.recount_busy_gpus(id);
    }
}
