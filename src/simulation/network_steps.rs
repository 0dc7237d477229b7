//! Sessions that open and break, and the messages on them.

use super::world::{Link, World};
use crate::{
    agent::state_machine::StateMachine,
    model::{AgentMessage, MasterMessage},
};

impl World {
    pub(super) fn agent_connects(&mut self, n: usize) {
        let node = &mut self.nodes[n];
        if self.master.is_some()
            && node.agent.is_some()
            && node.link.is_none()
            && !node.is_partitioned
        {
            node.link = Some(self.links.len());
            self.links.push(Link { node: n, ..Link::default() });
            self.in_agent(n, StateMachine::on_connected);
        }
    }

    pub(super) fn master_receives(&mut self, n: usize) {
        if let Some(link) = self.nodes[n].link {
            self.deliver_to_master(link);
        }
    }

    pub(super) fn deliver_to_master(&mut self, session: usize) {
        let most = self.batch_size();
        let link = &mut self.links[session];
        if !link.is_closed_by_master
            && !self.nodes[link.node].is_partitioned
            && !link.to_master.is_empty()
        {
            let batch: Vec<AgentMessage> =
                link.to_master.drain(..most.min(link.to_master.len())).collect();
            self.in_master(|master| {
                batch
                    .into_iter()
                    .for_each(|message| master.on_agent_message(session as u64, message))
            });
        }
    }

    /// What an agent sent before it dialled again arrives late, or the master sees that stream end.
    pub(super) fn old_session_delivers(&mut self, n: usize) {
        let is_old = |&link: &usize| {
            self.links[link].node == n
                && !self.links[link].is_closed_by_master
                && Some(link) != self.nodes[n].link
        };
        let old: Vec<usize> = (0..self.links.len()).filter(is_old).collect();
        match self.random.choice(old) {
            Some(link) if self.links[link].to_master.is_empty() => {
                self.in_master(|m| m.disconnect(link as u64)).unwrap_or_default()
            }
            Some(link) => self.deliver_to_master(link),
            None => {}
        }
    }

    pub(super) fn agent_receives(&mut self, n: usize) {
        for _ in 0..self.batch_size() {
            let Some(link) = self.nodes[n].link.filter(|_| !self.nodes[n].is_partitioned) else {
                return;
            };
            match self.links[link].to_agent.pop_front() {
                Some(message) => {
                    let is_order = !matches!(
                        message,
                        MasterMessage::Registered { .. }
                            | MasterMessage::Refused { .. }
                            | MasterMessage::Heartbeat
                            // The last one counts, so these rely on the order of their stream.
| MasterMessage::FetchImage(_) | MasterMessage::CancelFetch(_)
                            | MasterMessage::SetTimeLimit(..)
                    );
                    let node = &mut self.nodes[n];
                    if is_order {
                        node.received.push(message.clone());
                    }
                    if let MasterMessage::Kill(id, _) = &message
                        && node.agent.as_ref().is_some_and(StateMachine::is_registered)
                    {
                        node.host.borrow_mut().agent.ordered_kills.insert(*id);
                    }
                    self.on_fetch_order(n, &message);
                    self.in_agent(n, |agent| agent.on_order(message));
                }
                None if self.links[link].is_closed_by_master => return self.link_breaks(n),
                None => return,
            }
        }
    }

    /// Any earlier message comes again, from this session or one long gone.
    pub(super) fn repeat_message(&mut self, n: usize) {
        let node = &self.nodes[n];
        let Some(link) = node.link.map(|link| &mut self.links[link]) else { return };
        link.to_master.extend(self.random.choice(&node.sent).cloned());
        link.to_agent.extend(self.random.choice(&node.received).cloned());
    }

    pub(super) fn link_breaks(&mut self, n: usize) {
        if let Some(link) = self.nodes[n].link.take() {
            let arrives = self.random.usize(..=self.links[link].to_master.len());
            self.links[link].to_master.truncate(arrives);
            self.in_agent(n, StateMachine::on_disconnected);
        }
    }

    pub(super) fn partition(&mut self, n: usize) {
        self.nodes[n].is_partitioned = self.random.u32(..3) == 0;
    }
}
