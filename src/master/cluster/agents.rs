//! Agents once they are registered: their messages, their silence, and what operators do to them.

use std::{collections::BTreeMap, time::Duration};

use super::{AgentRecord, Change, Cluster, SessionId};
use crate::model::{
    AgentMessage, AttemptId, BusyGpus, DEFAULT_QUEUE, MasterMessage, Outcome, Quantities, Reason,
    Relay, Run, TaskId, TaskState, units::format_duration,
};

pub struct Agent {
    pub record: AgentRecord,
    pub session: Option<SessionId>,
    pub attempts: BTreeMap<AttemptId, TaskId>,
    /// The sum of `attempts`.
    pub used: Quantities,
    pub busy_gpus: BusyGpus,
    /// What jobs may have of its resources.
    pub(super) capacity: Quantities,
    pub(super) silent_for: Duration,
    /// Also once that has ended: a registration on an earlier one is out of date.
    pub(super) newest_session: SessionId,
}

impl Agent {
    pub(super) fn new(record: AgentRecord) -> Self {
        Self {
            capacity: record.info.resources.open_to(DEFAULT_QUEUE),
            record,
            session: None,
            attempts: BTreeMap::new(),
            used: Quantities::default(),
            busy_gpus: BusyGpus::new(),
            silent_for: Duration::ZERO,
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

    pub fn holder_of(&self, agent: &Agent, gpu: &String) -> Option<TaskId> {
        let holds = |id: &TaskId| self.task(*id).is_some_and(|task| task.gpus.contains(gpu));
        agent.attempts.values().copied().find(holds)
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
                agent.busy_gpus = busy;
                self.step.may_place = true;
            }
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
        if let Some(agent) =
            self.sessions.remove(&session).and_then(|name| self.agents.get_mut(&name))
        {
            tracing::info!("agent {} disconnected", agent.record.info.name);
            agent.session = None;
        }
    }

    pub(super) fn count_silence(&mut self, elapsed: Duration) {
        let mut silent = Vec::new();
        for (name, agent) in self.agents.iter_mut().filter(|(_, agent)| !agent.record.unreachable) {
            agent.silent_for += elapsed;
            if agent.silent_for > self.agent_timeout {
                agent.record.unreachable = true;
                self.step.effects.changes.push(Change::Agent(agent.record.clone()));
                silent.push((name.clone(), agent.session));
            }
        }
        for (name, session) in silent {
            let message =
                format!("agent {name} has been silent for {}", format_duration(self.agent_timeout));
            tracing::warn!("{message}");
            session.into_iter().for_each(|session| self.disconnect(session));
            for task in self.tasks_on(&name) {
                self.enter(task, TaskState::Unreachable, Outcome::saying(&message), false);
            }
        }
    }

    pub fn change_agent(&mut self, name: &str, change: AgentChange) -> Result<(), AgentError> {
        let agent =
            self.agents.get_mut(name).ok_or_else(|| AgentError::Unknown(name.to_owned()))?;
        self.step.may_place = true;
        if change != AgentChange::Remove {
            agent.record.draining = change == AgentChange::Drain;
            self.step.effects.changes.push(Change::Agent(agent.record.clone()));
            return Ok(());
        }
        let (id, session) = (agent.record.info.id.clone(), agent.session);
        self.give_up_tasks(name, Reason::AgentRemoved, format!("agent {name} was removed"));
        session.into_iter().for_each(|session| self.refuse_removed(session));
        self.agents.remove(name);
        self.removed_agents.insert(id.clone());
        self.step.effects.changes.push(Change::AgentRemoved { name: name.to_owned(), id });
        Ok(())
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

    pub fn open_relay(&mut self, run: &Run, relay: Relay) -> Result<(), AgentError> {
        match self.agents.get(&run.agent) {
            None => Err(AgentError::Unknown(run.agent.clone())),
            Some(agent) if agent.session.is_none() => Err(AgentError::Away(run.agent.clone())),
            Some(_) => {
                self.send(&run.agent, MasterMessage::Relay(relay));
                Ok(())
            }
        }
    }
}
