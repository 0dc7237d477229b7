//! Registered agents: their messages, their silence, and what operators do to them.

use std::time::Duration;

use super::{Change, Cluster, SessionId, Settings};
use crate::model::{
    AgentMessage, Gpu, MasterMessage, Notice, OpenTunnel, Outcome, Reason, TaskId, TaskState,
    Update, printable, units::format_duration,
};

#[derive(Clone, Debug, PartialEq)]
pub enum AgentChange {
    Drain { reason: Option<String> },
    Resume,
    Remove,
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("there is no agent named {0}")]
    Unknown(String),
    #[error("agent {0} is not connected")]
    Away(String),
}

#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    #[error("there is no GPU {}\n  help: give a UUID from `berth gpus`", printable(.0))]
    Unknown(String),
    #[error("its agent, {0}, is not connected")]
    Away(String),
    #[error("its agent, {0}, is too old for that\n  help: upgrade it, or drain it")]
    OldAgent(String),
    #[error("it is quarantined already: {0}")]
    Quarantined(String),
}

impl Cluster {
    /// An agent speaks only for its own attempts, and only on its newest session.
    pub fn on_agent_message(&mut self, session: SessionId, message: AgentMessage) {
        let Some(name) = self.sessions.get(&session).cloned() else {
            if let AgentMessage::Register(registration) = message {
                self.register(session, *registration);
            }
            return;
        };
        let Some(agent) = self.agents.get_mut(&name) else { return };
        agent.silent_for = Duration::ZERO;
        match message {
            AgentMessage::Register(_) => {
                tracing::warn!("agent {name} registered twice in a session")
            }
            AgentMessage::Heartbeat => self.send(&name, MasterMessage::Heartbeat),
            AgentMessage::BusyGpus(busy) => {
                if agent.busy_gpus != busy {
                    self.notify_of_quarantines(&name, &busy);
                    self.agents.entry(name.clone()).and_modify(|agent| agent.busy_gpus = busy);
                    self.update_offer(&name);
                }
            }
            AgentMessage::HostProblem(problem) => {
                match &problem {
                    Some(problem) => {
                        tracing::warn!("agent {name} takes no tasks: {}", printable(problem))
                    }
                    None => tracing::info!("agent {name} takes tasks again"),
                }
                if let Some(message) = problem.clone().filter(|_| agent.host_problem.is_none()) {
                    self.batch
                        .effects
                        .notices
                        .push(Notice::AgentSick { agent: name.clone(), message });
                }
                agent.host_problem = problem;
                self.update_offer(&name);
            }
            AgentMessage::Samples(samples) => {
                agent.on_samples(samples);
                self.time_idle_gpus(&name);
            }
            AgentMessage::CachedImages(images) => {
                self.scheduler.images.set_cached(&name, &images, self.now.monotonic);
                self.batch.needs_scheduling = true;
            }
            AgentMessage::FetchReport(id, state) => {
                self.batch.needs_scheduling |=
                    self.scheduler.on_fetch_report(&name, id, state, self.now.monotonic);
            }
            AgentMessage::UnknownUpdate { attempt, uuid } => {
                self.send(&name, MasterMessage::Acknowledge { attempt, uuid });
            }
            AgentMessage::Update(update) => {
                let Update { attempt, uuid, .. } = update;
                // An unknown attempt has ended already, and the acknowledgement was lost.
                if let Some(&task) = agent.attempts.get(&attempt) {
                    self.on_update(task, update);
                }
                self.send(&name, MasterMessage::Acknowledge { attempt, uuid });
            }
        }
    }

    /// Whether the update frees nothing, and no client needs it to begin its output or input.
    pub fn can_defer(&self, session: SessionId, update: &Update) -> bool {
        let agent = self.sessions.get(&session).and_then(|name| self.agents.get(name));
        let job = agent.and_then(|agent| self.job(agent.attempts.get(&update.attempt)?.job));
        job.is_some_and(|job| match update.state {
            TaskState::Starting => !job.spec.task.expects_reader,
            TaskState::Running => !job.spec.task.takes_input,
            _ => false,
        })
    }

    /// Leaves the agent's tasks as they are, since it is most likely only restarting.
    pub fn disconnect(&mut self, session: SessionId) {
        self.batch.effects.closed.push(session);
        if let Some(name) = self.sessions.remove(&session)
            && let Some(agent) = self.agents.get_mut(&name)
        {
            tracing::info!("agent {name} disconnected");
            agent.session = None;
            self.scheduler.images.remove_agent(&name);
            self.update_offer(&name);
            self.tasks_on(&name).into_iter().for_each(|task| self.offer_if_idle(task));
        }
    }

    pub(super) fn count_silence(&mut self, elapsed: Duration) {
        let Settings { agent_timeout, gang_patience, .. } = self.settings;
        let mut newly_unreachable = Vec::new();
        let mut long_unreachable = Vec::new();
        for (name, agent) in &mut self.agents {
            agent.silent_for += elapsed;
            let is_reachable = agent.silent_for <= agent_timeout;
            agent.reachable_for =
                if is_reachable { agent.reachable_for + elapsed } else { Duration::ZERO };
            if agent.silent_for > agent_timeout + gang_patience && !agent.attempts.is_empty() {
                long_unreachable.push(name.clone());
            }
            if !is_reachable && !agent.record.unreachable {
                agent.record.unreachable = true;
                self.batch.effects.changes.push(Change::Agent(agent.record.clone()));
                newly_unreachable.push((name.clone(), agent.session));
            }
        }
        for (name, session) in newly_unreachable {
            let message =
                format!("agent {name} has been silent for {}", format_duration(agent_timeout));
            tracing::warn!("{message}");
            self.batch
                .effects
                .notices
                .push(Notice::AgentLost { agent: name.clone(), message: message.clone() });
            if let Some(session) = session {
                self.disconnect(session);
            }
            for task in self.tasks_on(&name) {
                self.set_task_state(
                    task,
                    TaskState::Unreachable,
                    Outcome::with_message(&message),
                    false,
                );
                self.update_stopping_and_reachable(task);
            }
            self.update_offer(&name);
        }
        for name in long_unreachable {
            self.stop_gangs_on(&name);
        }
    }

    pub fn change_agent(&mut self, name: &str, change: AgentChange) -> Result<(), AgentError> {
        // An agent that has a certificate but has never registered can be removed too.
        let has_only_joined = change == AgentChange::Remove && !self.agents.contains_key(name);
        if let Some(id) = self.joined_as(name).filter(|_| has_only_joined).cloned() {
            self.record_removal(name, id);
            return Ok(());
        }
        let agent =
            self.agents.get_mut(name).ok_or_else(|| AgentError::Unknown(name.to_owned()))?;
        if change != AgentChange::Remove {
            let is_draining = change != AgentChange::Resume;
            agent.record.draining = is_draining;
            agent.record.drain_reason = match change {
                AgentChange::Drain { reason } => reason.or(agent.record.drain_reason.take()),
                _ => None,
            };
            self.batch.effects.changes.push(Change::Agent(agent.record.clone()));
            self.send(name, MasterMessage::Drain(is_draining));
            self.update_offer(name);
            return Ok(());
        }
        let id = agent.record.info.id.clone();
        let session = agent.session;
        self.mark_tasks_gone(name, Reason::AgentRemoved, format!("agent {name} was removed"));
        if let Some(session) = session {
            self.refuse_removed(session);
        }
        self.agents.remove(name);
        self.awaited_agents.remove(name);
        self.scheduler.remove_agent(name);
        self.batch.have_agents_changed = true;
        self.batch.needs_scheduling = true;
        self.record_removal(name, id);
        Ok(())
    }

    /// The GPU, and its agent's name. `uuid` may be only the last part, as `berth show` prints it.
    fn connected_gpu(&self, uuid: &str) -> Result<(Gpu, String), GpuError> {
        let matches = |gpu: &&Gpu| {
            let last_part = gpu.uuid.rsplit('-').next().unwrap_or_default();
            gpu.uuid.eq_ignore_ascii_case(uuid) || last_part.eq_ignore_ascii_case(uuid)
        };
        let found = self
            .agents()
            .find_map(|agent| Some((agent.record.info.gpus.iter().find(matches)?, agent)));
        let (gpu, agent) = found.ok_or_else(|| GpuError::Unknown(uuid.to_owned()))?;
        let name = agent.record.info.name.clone();
        if agent.session.is_some() { Ok((gpu.clone(), name)) } else { Err(GpuError::Away(name)) }
    }

    /// Asks its agent to. Returns the GPU's whole UUID.
    pub fn quarantine_gpu(&mut self, uuid: &str, reason: String) -> Result<String, GpuError> {
        let (gpu, name) = self.connected_gpu(uuid)?;
        if self
            .agent(&name)
            .is_some_and(|agent| agent.record.info.capabilities.protocol_revision == 0)
        {
            return Err(GpuError::OldAgent(name));
        }
        let withheld = self.agent(&name).and_then(|agent| agent.busy_gpus.get(&gpu.uuid));
        if let Some(withheld) = withheld.filter(|withheld| withheld.is_quarantined) {
            return Err(GpuError::Quarantined(withheld.why.clone()));
        }
        self.send(&name, MasterMessage::QuarantineGpu { uuid: gpu.uuid.clone(), reason });
        Ok(gpu.uuid)
    }

    /// Lifts a GPU's quarantine, and says whether it had one.
    pub fn resume_gpu(&mut self, uuid: &str) -> Result<bool, GpuError> {
        let (gpu, name) = self.connected_gpu(uuid)?;
        let Some(agent) = self.agents.get_mut(&name) else { return Ok(false) };
        let mut was_quarantined = false;
        // The GPU and its MIG instances stay withheld until their agent says otherwise.
        for unit in agent.record.info.gpus.iter().filter(|unit| unit.index == gpu.index) {
            if let Some(withheld) = agent.busy_gpus.get_mut(&unit.uuid) {
                was_quarantined |= withheld.is_quarantined;
                withheld.is_quarantined = false;
            }
        }
        self.send(&name, MasterMessage::ResumeGpu(gpu.uuid));
        Ok(was_quarantined)
    }

    fn record_removal(&mut self, name: &str, id: String) {
        self.removed_agents.insert(id.clone());
        self.store(Change::AgentRemoved { name: name.to_owned(), id });
    }

    pub(super) fn mark_tasks_gone(&mut self, agent: &str, reason: Reason, message: String) {
        for task in self.tasks_on(agent) {
            self.end_attempt(task, TaskState::Gone, Outcome::because(reason, &message));
        }
    }

    pub(super) fn tasks_on(&self, agent: &str) -> Vec<TaskId> {
        let tasks = self.agents.get(agent).into_iter().flat_map(|agent| agent.attempts.values());
        let mut tasks: Vec<TaskId> = tasks.copied().collect();
        tasks.sort_unstable();
        tasks
    }

    pub fn close_tunnel(&mut self, agent: &str, id: String) {
        self.send(agent, MasterMessage::CloseTunnel(id));
    }

    pub fn open_tunnel(&mut self, name: &str, open: OpenTunnel) -> Result<(), AgentError> {
        match self.agents.get(name) {
            None => Err(AgentError::Unknown(name.to_owned())),
            Some(agent) if agent.session.is_none() => Err(AgentError::Away(name.to_owned())),
            Some(_) => {
                self.send(name, MasterMessage::OpenTunnel(open));
                Ok(())
            }
        }
    }
}
