//! Which agents have which images, and the fetches that bring an image to an agent before its job
//! is placed there.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    time::Duration,
};

use super::{
    image_need::{ImageNeed, hash},
    job::{AgentName, Allocation, Job},
};
use crate::model::{CachedImage, FetchId, FetchState, JobId, MonotonicTime};

/// After this long, a fetch that has failed says nothing about the next one.
const FAILURE_LIFETIME: Duration = Duration::from_secs(30);

/// How near an agent is to having a job's image. The nearest sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Presence {
    Ready,
    /// The task is placed all the same, and fails at once with the fetch's message.
    Failed,
    Fetching,
    /// The agent has pulled that reference, but for another user or before a `--pull`.
    HasLayers,
    Missing,
}

#[derive(Debug, PartialEq)]
pub enum FetchOrder {
    Begin { agent: AgentName, id: FetchId, job: JobId },
    Cancel { agent: AgentName, id: FetchId },
}

struct Fetch {
    state: FetchState,
    reported: MonotonicTime,
}

#[derive(Default)]
pub struct Images {
    /// For each agent that can fetch, the hash of each cached reference with its user's uid. Any
    /// other agent pulls once a task is placed, and so counts as having every image.
    cached: BTreeMap<AgentName, BTreeSet<(u64, u32)>>,
    fetches: BTreeMap<FetchId, BTreeMap<AgentName, Fetch>>,
    /// How many jobs with pending tasks need each.
    needed_by: BTreeMap<FetchId, usize>,
    /// Those whose count has reached zero since the last `take_orders`.
    unneeded: Vec<FetchId>,
    orders: Vec<FetchOrder>,
}

impl Images {
    /// For an agent that can fetch, when its session begins.
    pub fn add_agent(&mut self, agent: &str) {
        self.cached.insert(agent.into(), BTreeSet::new());
    }

    /// For when an agent's session ends.
    pub fn remove_agent(&mut self, agent: &str) {
        self.cached.remove(agent);
        self.fetches.values_mut().for_each(|fetches| _ = fetches.remove(agent));
    }

    pub fn set_cached(&mut self, agent: &str, images: &[CachedImage]) {
        if let Some(cached) = self.cached.get_mut(agent) {
            *cached = images.iter().map(|image| (hash(&image.reference), image.uid)).collect();
        }
    }

    /// Ignores a report on a fetch that has been cancelled.
    pub fn on_report(&mut self, agent: &str, id: FetchId, state: FetchState, now: MonotonicTime) {
        if let Some(fetch) = self.fetches.get_mut(&id).and_then(|fetches| fetches.get_mut(agent)) {
            *fetch = Fetch { state, reported: now };
        }
    }

    /// Call this after each pass, once its launches have been sent.
    pub fn take_orders(&mut self) -> Vec<FetchOrder> {
        for id in take(&mut self.unneeded) {
            if !self.needed_by.contains_key(&id) {
                let agents = self.fetches.remove(&id).unwrap_or_default().into_keys();
                self.orders.extend(agents.map(|agent| FetchOrder::Cancel { agent, id }));
            }
        }
        take(&mut self.orders)
    }

    /// Call this when the job gets its first pending task, or loses its last.
    pub(super) fn recount(&mut self, job: &Job) {
        let Some(ImageNeed { fetch, .. }) = job.shape().image else { return };
        let count = self.needed_by.entry(fetch).or_default();
        *count = if job.pending.is_empty() { count.saturating_sub(1) } else { *count + 1 };
        if *count == 0 {
            self.needed_by.remove(&fetch);
            self.unneeded.extend(self.fetches.contains_key(&fetch).then_some(fetch));
        }
    }

    fn fetch_on(&self, job: &Job, agent: &str) -> Option<&Fetch> {
        self.fetches.get(&job.awaited_image()?.fetch)?.get(agent)
    }

    pub(super) fn presence(&self, job: &Job, agent: &str, now: MonotonicTime) -> Presence {
        let Some(need) = job.awaited_image() else { return Presence::Ready };
        let Some(cached) = self.cached.get(agent) else { return Presence::Ready };
        match self.fetch_on(job, agent).map(|fetch| &fetch.state) {
            _ if !need.pulls_anew && cached.contains(&(need.reference, job.request.uid)) => {
                Presence::Ready
            }
            Some(FetchState::Done) => Presence::Ready,
            Some(FetchState::Pulling { .. }) => Presence::Fetching,
            _ if self.failure(job, agent, now).is_some() => Presence::Failed,
            _ => match cached.range((need.reference, 0)..=(need.reference, u32::MAX)).next() {
                Some(_) => Presence::HasLayers,
                None => Presence::Missing,
            },
        }
    }

    /// Whether the job may be placed there with no wait for its image.
    pub(super) fn allows(&self, job: &Job, agent: &str, now: MonotonicTime) -> bool {
        self.presence(job, agent, now) <= Presence::Failed
    }

    pub(super) fn allows_all(
        &self,
        job: &Job,
        allocation: &Allocation,
        now: MonotonicTime,
    ) -> bool {
        allocation.iter().all(|(agent, _)| self.allows(job, agent, now))
    }

    pub(super) fn failure(&self, job: &Job, agent: &str, now: MonotonicTime) -> Option<&str> {
        match self.fetch_on(job, agent)? {
            Fetch { state: FetchState::Failed(why), reported }
                if now < reported.plus(FAILURE_LIFETIME) =>
            {
                Some(why)
            }
            _ => None,
        }
    }

    /// The agents that are pulling the job's image, each with its progress.
    pub(super) fn under_way(&self, job: &Job) -> impl Iterator<Item = (&AgentName, &str)> {
        let fetches = job.awaited_image().and_then(|need| self.fetches.get(&need.fetch));
        fetches.into_iter().flatten().filter_map(|(agent, fetch)| match &fetch.state {
            FetchState::Pulling { progress, .. } => Some((agent, progress.as_str())),
            _ => None,
        })
    }

    /// When all those agents expect to have the job's image.
    pub(super) fn expected(
        &self,
        job: &Job,
        allocation: &Allocation,
        now: MonotonicTime,
    ) -> MonotonicTime {
        let ends = allocation.iter().filter_map(|(agent, _)| match self.fetch_on(job, agent)? {
            Fetch { state: FetchState::Pulling { remaining, .. }, reported } => {
                Some(reported.plus(*remaining))
            }
            _ => None,
        });
        ends.fold(now, MonotonicTime::max)
    }

    /// Has the agent fetch the job's image, unless it has that or is at it.
    pub(super) fn fetch(&mut self, job: &Job, agent: &AgentName, now: MonotonicTime) {
        if let Some(ImageNeed { fetch: id, .. }) = job.awaited_image()
            && self.presence(job, agent, now) > Presence::Fetching
        {
            let state = FetchState::Pulling { progress: String::new(), remaining: Duration::ZERO };
            self.fetches
                .entry(id)
                .or_default()
                .insert(agent.clone(), Fetch { state, reported: now });
            self.orders.push(FetchOrder::Begin { agent: agent.clone(), id, job: job.id });
        }
    }

    /// Like `fetch`, but only once: a job may wait for days, and must not ask a registry all that time.
    pub(super) fn fetch_ahead(&mut self, job: &Job, agent: &AgentName, now: MonotonicTime) {
        if self.fetch_on(job, agent).is_none() {
            self.fetch(job, agent, now);
        }
    }
}
