//! An agent registers with all that it runs, and the master reconciles that with what it stored.

use std::collections::BTreeSet;

use super::{Agent, AgentRecord, Change, Cluster, SessionId, joining::name_taken};
use crate::model::{
    Attempt, AttemptId, AttemptReport, DEFAULT_GRACE, Gpu, GpuGrant, GpuRequest, JobSpec,
    MasterMessage, Outcome, Placement, Reason, Registration, TaskId, TaskSpec, TaskState,
};

/// A reported job id above this is ignored, so that a faulty agent cannot use up the ids.
const MAX_REPORTED_JOB: u64 = 1 << 40;

impl Cluster {
    pub(super) fn register(&mut self, session: SessionId, registration: Registration) {
        if self.removed_agents.contains(&registration.info.id) {
            return self.refuse_removed(session);
        } else if let Some(problem) = self.why_refused(session, &registration) {
            return self.refuse(session, problem, false);
        }
        let Registration { info, busy_gpus, attempts, master_address, .. } = registration;
        let name = info.name.clone();
        let known = self.agents.get(&name);
        let stored = known.map(|agent| agent.record.clone());
        if let Some(old_session) = known.and_then(|agent| agent.session) {
            self.disconnect(old_session);
        }
        if stored.as_ref().is_some_and(|stored| stored.info.boot_id != info.boot_id) {
            self.mark_tasks_gone(
                &name,
                Reason::AgentRebooted,
                format!("the host of agent {name} rebooted"),
            );
        }

        self.notify_of_quarantines(&name, &busy_gpus);
        let draining = stored.as_ref().is_some_and(|stored| stored.draining);
        let drain_reason = stored.as_ref().and_then(|stored| stored.drain_reason.clone());
        if info.capabilities.can_fetch_images() {
            self.scheduler.images.add_agent(&name);
        }
        let record = AgentRecord { info, draining, drain_reason, unreachable: false };
        // Nothing is written for an agent that has not changed, so it can return on a full disk.
        if stored.as_ref() != Some(&record) {
            self.store(Change::Agent(record.clone()));
        }
        let mut agent = Agent {
            session: Some(session),
            newest_session: session,
            busy_gpus,
            master_address,
            ..Agent::new(record)
        };
        if let Some(before) = self.agents.remove(&name) {
            agent.attempts = before.attempts;
            agent.used = before.used;
            agent.observed = before.observed;
        }
        self.agents.insert(name.clone(), agent);
        self.sessions.insert(session, name.clone());
        self.update_offer(&name);
        tracing::info!("agent {name} registered");
        let timeout = Some(self.settings.agent_timeout);
        self.send(
            &name,
            MasterMessage::Registered {
                term: self.head.term(),
                timeout,
                requeues_host_faults: true,
                fetches_images: true,
            },
        );
        self.send(&name, MasterMessage::Drain(draining));

        let reported: BTreeSet<AttemptId> = attempts.iter().map(|report| report.id).collect();
        for task in self.tasks_on(&name) {
            self.reconcile(task, &reported);
        }
        // An adopted task gets a new id, which must not be one that another running task still has.
        let jobs = attempts.iter().filter(|report| !report.ended).map(|report| report.task.job);
        self.head.last_job =
            jobs.filter(|&job| job <= MAX_REPORTED_JOB).fold(self.head.last_job, u64::max);
        for report in attempts.into_iter().filter(|report| !report.ended) {
            self.adopt(&name, report);
        }
    }

    fn why_refused(&self, session: SessionId, registration: &Registration) -> Option<String> {
        let Registration { info, cluster_id, attempts, .. } = registration;
        let name = &info.name;
        let is_foreign = cluster_id.as_ref().is_some_and(|id| *id != self.head.cluster_id);
        let same_name = self.agents.get(name);
        let is_in_use = |agent: &Agent| agent.session.is_some() || !agent.attempts.is_empty();
        if is_foreign && attempts.iter().any(|report| !report.ended) {
            Some("it still runs tasks of another cluster, and can join once they have ended".into())
        } else if same_name.is_some_and(|other| other.record.info.id != info.id && is_in_use(other))
        {
            Some(name_taken(name))
        } else if same_name.is_some_and(|agent| agent.newest_session > session) {
            Some("it has had a newer session".into())
        } else if same_name.is_some_and(|agent| agent.record.info.id == info.id) {
            None
        } else {
            self.why_name_is_refused(name, &info.id)
        }
    }

    pub fn refuse_removed(&mut self, session: SessionId) {
        self.refuse(session, "an operator removed this agent".to_owned(), true);
    }

    pub fn refuse(&mut self, session: SessionId, message: String, removed: bool) {
        self.batch.effects.messages.push((session, MasterMessage::Refused { message, removed }));
        self.disconnect(session);
    }

    /// Sends again what the agent may have missed about one of its tasks.
    fn reconcile(&mut self, id: TaskId, reported: &BTreeSet<AttemptId>) {
        let Some(task) = self.task(id) else { return };
        let Some(attempt) = task.current_attempt().cloned() else { return };
        let kill = task.kill;
        let state = task.last_reachable;
        if task.state == TaskState::Unreachable {
            let outcome = Outcome::with_message(format!("agent {} is back", attempt.agent));
            self.set_task_state(id, state, outcome, false);
            self.update_stopping_and_reachable(id);
        }
        let is_reported = reported.contains(&attempt.id);
        if !is_reported && state != TaskState::Staging {
            self.send(&attempt.agent, MasterMessage::Recall(attempt.id));
        } else if let Some(kill) = kill {
            self.send(&attempt.agent, MasterMessage::Kill(attempt.id, kill));
        } else if !is_reported {
            self.send_launch(id);
        } else {
            self.send_time_limit(id);
        }
    }

    /// An attempt that the master has no record of, as after a restore from a backup, becomes a job
    /// of its own, so that it is counted and seen, and can be killed.
    fn adopt(&mut self, agent: &str, report: AttemptReport) {
        if self.agents.get(agent).is_none_or(|agent| agent.attempts.contains_key(&report.id)) {
            return;
        }
        let gpus = self.agents.get(agent).into_iter().flat_map(|agent| &agent.record.info.gpus);
        let held = gpus.filter(|gpu| gpu.mig_profile.is_none() && report.gpus.contains(&gpu.uuid));
        let kinds = held.map(Gpu::kind).collect();
        let task = TaskSpec {
            resources: report.resources,
            gpu: GpuRequest { is_share: report.share_group.is_some(), ..GpuRequest::default() },
            grace: DEFAULT_GRACE,
            ..TaskSpec::default()
        };
        let name = format!("adopted-{}", report.task);
        let ports = report.ports.len().try_into().unwrap_or(u16::MAX);
        let placement = Placement { ports, ..Placement::default() };
        let spec =
            JobSpec { requeue: false, queue: report.queue, placement, ..JobSpec::new(name, task) };
        let id = TaskId { job: self.submit(report.user, spec, None), index: 0 };
        tracing::warn!("adopting task {} of agent {agent} as task {id}", report.task);
        let grant = GpuGrant { share_group: report.share_group, kinds };
        // Its executor may be older than its agent.
        let attempt = Attempt {
            ports: report.ports,
            grant,
            can_change_time_limit: false,
            ..self.new_attempt(report.id, agent)
        };
        self.assign(id, attempt);
        self.occupy(id);
        if let Some(task) = self.task_mut(id) {
            task.gpus = report.gpus;
        }
        self.recount_busy_gpus(id);
    }
}
