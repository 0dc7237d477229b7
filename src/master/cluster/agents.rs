//! Agents once they are registered: their messages, their silence, and what operators do to them.

use std::{collections::BTreeMap, time::Duration};

use super::{AgentRecord, Change, Cluster, SessionId, gpus::Observed};
use crate::model::{
    AgentMessage, AttemptId, BusyGpus, MasterMessage, OpenTunnel, Outcome, Quantities, Reason,
    TaskId, TaskState, units::format_duration,
};

pub struct Agent {
    pub record: AgentRecord,
    pub session: Option<SessionId>,
    pub attempts: BTreeMap<AttemptId, TaskId>,
    /// The sum of `attempts`.
    pub used: Quantities,
    pub busy_gpus: BusyGpus,
    pub observed: Observed,
    pub(super) master_address: Option<String>,
    pub(super) silent_for: Duration,
    /// Since it last registered; zero while it is unreachable.
    pub(super) in_reach_for: Duration,
    /// Also once that has ended: a registration on an earlier one is out of date.
    pub(super) newest_session: SessionId,
}

impl Agent {
    pub(super) fn new(record: AgentRecord) -> Self {
        Self {
            record,
            session: None,
            attempts: BTreeMap::new(),
            used: Quantities::default(),
            busy_gpus: BusyGpus::new(),
            observed: Observed::default(),
            master_address: None,
            silent_for: Duration::ZERO,
            in_reach_for: Duration::ZERO,
            newest_session: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AgentChange {
    Drain,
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

impl Cluster {
    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.agents.values()
    }

    /// An agent speaks only for its own attempts, and only on its newest session.
    pub fn hear(&mut self, session: SessionId, message: AgentMessage) {
        let name = self.sessions.get(&session).cloned();
        let Some((agent, name)) = name.and_then(|name| Some((self.agents.get_mut(&name)?, name)))
        else {
            if let AgentMessage::Register(registration) = message {
                self.register(session, *registration);
            }
            return;
        };
        agent.silent_for = Duration::ZERO;
        match message {
            AgentMessage::Register(_) => {
                tracing::warn!("agent {name} registered twice in a session")
            }
            AgentMessage::Heartbeat => self.send(&name, MasterMessage::Heartbeat),
            AgentMessage::BusyGpus(busy) => {
                if std::mem::replace(&mut agent.busy_gpus, busy) != agent.busy_gpus {
                    self.offer_agent(&name);
                }
            }
            AgentMessage::Samples(samples) => agent.observe(samples),
            AgentMessage::UnknownUpdate { attempt, uuid } => {
                self.send(&name, MasterMessage::Acknowledge { attempt, uuid });
            }
            AgentMessage::Update(update) => {
                let (attempt, uuid) = (update.attempt, update.uuid);
                // An attempt that we do not know has ended, and the acknowledgement was lost.
                if let Some(&task) = agent.attempts.get(&attempt) {
                    self.apply_update(task, update);
                }
                self.send(&name, MasterMessage::Acknowledge { attempt, uuid });
            }
        }
    }

    /// Its tasks are not touched: most likely it is only restarting.
    pub fn disconnect(&mut self, session: SessionId) {
        self.step.effects.closed.push(session);
        if let Some(name) = self.sessions.remove(&session)
            && let Some(agent) = self.agents.get_mut(&name)
        {
            tracing::info!("agent {name} disconnected");
            agent.session = None;
            self.offer_agent(&name);
        }
    }

    pub(super) fn count_silence(&mut self, elapsed: Duration) {
        let super::Settings { agent_timeout, gang_patience, .. } = self.settings;
        let (mut silent, mut long_silent) = (Vec::new(), Vec::new());
        for (name, agent) in &mut self.agents {
            agent.silent_for += elapsed;
            let is_in_reach = agent.silent_for <= agent_timeout;
            agent.in_reach_for =
                if is_in_reach { agent.in_reach_for + elapsed } else { Duration::ZERO };
            if agent.silent_for > agent_timeout + gang_patience && !agent.attempts.is_empty() {
                long_silent.push(name.clone());
            }
            if !is_in_reach && !agent.record.unreachable {
                agent.record.unreachable = true;
                self.step.effects.changes.push(Change::Agent(agent.record.clone()));
                silent.push((name.clone(), agent.session));
            }
        }
        for (name, session) in silent {
            let message =
                format!("agent {name} has been silent for {}", format_duration(agent_timeout));
            tracing::warn!("{message}");
            session.into_iter().for_each(|session| self.disconnect(session));
            for task in self.tasks_on(&name) {
                self.enter(task, TaskState::Unreachable, Outcome::saying(&message), false);
                self.update_outlook(task);
            }
            self.offer_agent(&name);
        }
        long_silent.iter().for_each(|name| self.stop_gangs_on(name));
    }

    pub fn change_agent(&mut self, name: &str, change: AgentChange) -> Result<(), AgentError> {
        let has_only_joined = change == AgentChange::Remove && !self.agents.contains_key(name);
        if let Some(id) = self.joined_as(name).filter(|_| has_only_joined).cloned() {
            self.note_removal(name, id);
            return Ok(());
        }
        let agent =
            self.agents.get_mut(name).ok_or_else(|| AgentError::Unknown(name.to_owned()))?;
        if change != AgentChange::Remove {
            agent.record.draining = change == AgentChange::Drain;
            self.step.effects.changes.push(Change::Agent(agent.record.clone()));
            self.send(name, MasterMessage::Drain(change == AgentChange::Drain));
            self.offer_agent(name);
            return Ok(());
        }
        let (id, session) = (agent.record.info.id.clone(), agent.session);
        self.give_up_tasks(name, Reason::AgentRemoved, format!("agent {name} was removed"));
        session.into_iter().for_each(|session| self.refuse_removed(session));
        self.agents.remove(name);
        self.awaited_agents.remove(name);
        self.scheduler.remove_agent(name);
        self.step.may_place = true;
        self.note_removal(name, id);
        Ok(())
    }

    fn note_removal(&mut self, name: &str, id: String) {
        self.removed_agents.insert(id.clone());
        self.step.effects.changes.push(Change::AgentRemoved { name: name.to_owned(), id });
    }

    pub(super) fn give_up_tasks(&mut self, agent: &str, reason: Reason, message: String) {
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
