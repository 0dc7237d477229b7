//! The agents' side of fetching images, and the check that no task with GPUs is placed before that.

use std::time::Duration;

use super::world::World;
use crate::{
    master::cluster::Effects,
    model::{AgentMessage, CachedImage, FetchState, MasterMessage, Subject, TaskId, TaskState},
};

impl World {
    pub(super) fn on_fetch_order(&mut self, n: usize, order: &MasterMessage) {
        let fetches = &mut self.nodes[n].host.borrow_mut().agent.fetches;
        match order {
            MasterMessage::FetchImage(fetch) => {
                _ = fetches.insert(fetch.id, fetch.image.source.to_string())
            }
            MasterMessage::CancelFetch(id) => _ = fetches.remove(id),
            _ => {}
        }
    }

    /// One of the node's fetches goes on, fails or succeeds.
    pub(super) fn fetch_advances(&mut self, n: usize) {
        let host = self.nodes[n].host.clone();
        let Some((id, reference)) = self.random.choice(host.borrow().agent.fetches.clone()) else {
            return;
        };
        let state = match self.random.u32(..8) {
            0 => FetchState::Failed("no such image".into()),
            1..3 => FetchState::Pulling {
                progress: "pulling".into(),
                remaining: Duration::from_secs(self.random.u64(..120)),
            },
            _ => FetchState::Done,
        };
        let mut messages = vec![AgentMessage::FetchReport(id, state.clone())];
        if state == FetchState::Done && self.random.bool() {
            let cached =
                CachedImage { reference: reference.clone(), uid: super::workload::user().uid };
            messages.push(AgentMessage::CachedImages(vec![cached]));
        }
        if !matches!(state, FetchState::Pulling { .. }) {
            host.borrow_mut().agent.fetches.remove(&id);
            self.nodes[n].fetched.insert(reference);
        }
        self.in_agent(n, |agent| {
            if agent.is_registered() {
                host.borrow_mut().agent.outbox.extend(messages)
            }
        });
    }

    pub(super) fn check_images_come_first(&mut self, effects: &Effects) {
        let is_placed_now = |id: TaskId| {
            effects.events().any(|event| {
            event.job == id.job && event.outcome.message.as_ref().is_some_and(|text| text.starts_with("on "))
                && matches!(event.subject, Subject::Task { index, state: TaskState::Staging, .. } if index == id.index)
        })
        };
        for (session, message) in &effects.messages {
            let MasterMessage::Launch(launch) = message else { continue };
            let Some(image) =
                launch.spec.image.as_ref().filter(|_| launch.spec.gpu_units().is_some())
            else {
                continue;
            };
            let node = self.node_of_session(*session);
            if is_placed_now(launch.task) && node.host.borrow().info.capabilities.can_fetch_images()
            {
                assert!(
                    node.fetched.contains(&image.source.to_string()),
                    "task {} holds GPUs during its pull",
                    launch.task
                );
                self.cases_checked.insert("placed after a fetch");
            }
        }
    }
}
