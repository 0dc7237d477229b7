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
use crate::model::{CachedImage, FetchId, FetchState, ImagePulls, JobId, MonotonicTime};

/// A fetch ahead that failed longer ago than this is tried again once its job has room.
const STALE_FAILURE: Duration = Duration::from_secs(30);
/// Without room it is tried only this often, since a job may wait for days.
const RETRY_AHEAD: Duration = Duration::from_secs(600);
/// An agent's list of its cache may lack an image that it has reported this recently.
const LISTING_DELAY: Duration = Duration::from_secs(30);
/// A pull that has taken longer holds no room. Nobody is charged for that room, and a user may
/// choose a registry as slow as they like.
const MAX_HOLD: Duration = Duration::from_secs(900);

/// How near an agent is to having a job's image. The nearest sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Presence {
    Ready,
    Fetching,
    /// One placement goes there all the same, and fails at once with the fetch's message.
    Failed,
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
    /// As in `Images::cached`.
    image: (u64, u32),
    /// Its job had no room there when it began.
    is_ahead: bool,
    began: MonotonicTime,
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
    /// The failures for which a task has been placed since then.
    spent_failures: Vec<(FetchId, AgentName)>,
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

    pub fn set_cached(&mut self, agent: &str, images: &[CachedImage], now: MonotonicTime) {
        let Some(cached) = self.cached.get_mut(agent) else { return };
        *cached = images.iter().map(|image| (hash(&image.reference), image.uid)).collect();
        let is_evicted = |fetch: &Fetch| {
            fetch.state == FetchState::Done
                && now >= fetch.reported.plus(LISTING_DELAY)
                && !cached.contains(&fetch.image)
        };
        for fetches in self.fetches.values_mut() {
            if fetches.get(agent).is_some_and(is_evicted) {
                fetches.remove(agent);
            }
        }
    }

    /// Ignores a report on a fetch that has been cancelled.
    pub(super) fn on_report(
        &mut self,
        agent: &str,
        id: FetchId,
        state: FetchState,
        now: MonotonicTime,
    ) {
        if let Some(fetch) = self.fetches.get_mut(&id).and_then(|fetches| fetches.get_mut(agent)) {
            (fetch.state, fetch.reported) = (state, now);
        }
    }

    pub(super) fn on_placed(&mut self, job: &Job, agent: &AgentName, now: MonotonicTime) {
        if let Some(need) = job.awaited_image()
            && self.failure(job, agent, now).is_some()
        {
            self.spent_failures.push((need.fetch, agent.clone()));
        }
    }

    /// Call this after each pass, once its launches have been sent.
    pub fn take_orders(&mut self) -> Vec<FetchOrder> {
        // An outage must not fail every waiting job at once, so the next pass asks the registry again.
        for (id, agent) in take(&mut self.spent_failures) {
            if self.fetches.get_mut(&id).and_then(|fetches| fetches.remove(&agent)).is_some() {
                self.orders.push(FetchOrder::Cancel { agent, id });
            }
        }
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
        matches!(self.presence(job, agent, now), Presence::Ready | Presence::Failed)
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
            Fetch { state: FetchState::Failed(why), reported, is_ahead, .. }
                if !is_ahead || now < reported.plus(STALE_FAILURE) =>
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

    /// The first of the pulls of the job's image that are under way, or else one that has failed.
    pub(super) fn describe(&self, job: &Job) -> Option<ImagePulls> {
        let mut under_way = self.under_way(job);
        if let Some((agent, progress)) = under_way.next() {
            let (agent, progress) = (agent.to_string(), progress.to_owned());
            return Some(ImagePulls::UnderWay { agent, progress, others: under_way.count() });
        }
        let mut fetches = self.fetches.get(&job.awaited_image()?.fetch)?.iter();
        let (agent, _) = fetches.find(|(_, fetch)| matches!(fetch.state, FetchState::Failed(_)))?;
        Some(ImagePulls::Failed { agent: agent.to_string() })
    }

    /// When all those agents expect to have the job's image.
    pub(super) fn expected(
        &self,
        job: &Job,
        allocation: &Allocation,
        now: MonotonicTime,
    ) -> MonotonicTime {
        let ends = allocation.iter().filter_map(|(agent, _)| match self.fetch_on(job, agent)? {
            Fetch { state: FetchState::Pulling { remaining, .. }, reported, .. } => {
                Some(reported.plus(*remaining))
            }
            _ => None,
        });
        ends.fold(now, MonotonicTime::max)
    }

    /// Whether any agent has been asked for the job's image.
    pub(super) fn has_fetches(&self, job: &Job) -> bool {
        job.awaited_image().is_some_and(|need| self.fetches.contains_key(&need.fetch))
    }

    /// Whether room on that agent may be kept for the job until its image is there.
    pub(super) fn may_hold(&self, job: &Job, agent: &str, now: MonotonicTime) -> bool {
        self.presence(job, agent, now) != Presence::Fetching
            || self.fetch_on(job, agent).is_some_and(|fetch| now < fetch.began.plus(MAX_HOLD))
    }

    /// Has an agent where the job has room fetch its image, unless it has that or is at it.
    pub(super) fn fetch(&mut self, job: &Job, agent: &AgentName, now: MonotonicTime) {
        if self.presence(job, agent, now) >= Presence::HasLayers {
            self.begin(job, agent, now, false);
        }
    }

    /// The same, for an agent where it has no room yet.
    pub(super) fn fetch_ahead(&mut self, job: &Job, agent: &AgentName, now: MonotonicTime) {
        // A launch of this pass has yet to read a spent failure.
        let is_spent = self.spent_failures.iter().any(|(_, spent_on)| spent_on == agent);
        let is_due = |last: &Fetch| !is_spent && now >= last.reported.plus(RETRY_AHEAD);
        if self.fetch_on(job, agent).is_none_or(is_due)
            && self.presence(job, agent, now) > Presence::Fetching
        {
            self.begin(job, agent, now, true);
        }
    }

    fn begin(&mut self, job: &Job, agent: &AgentName, now: MonotonicTime, is_ahead: bool) {
        let Some(ImageNeed { fetch: id, reference, .. }) = job.awaited_image() else { return };
        let fetch = Fetch {
            state: FetchState::Pulling { progress: String::new(), remaining: Duration::ZERO },
            image: (reference, job.request.uid),
            is_ahead,
            began: now,
            reported: now,
        };
        self.fetches.entry(id).or_default().insert(agent.clone(), fetch);
        self.orders.push(FetchOrder::Begin { agent: agent.clone(), id, job: job.id });
    }
}
