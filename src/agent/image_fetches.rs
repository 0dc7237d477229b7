//! Pulls the images of jobs that have yet to be placed, and tells the master what the cache has.
//!
//! Each fetch has a thread, because a pull touches the disk. The rest is on the event loop's thread.

use std::{
    collections::BTreeMap,
    fmt::Display,
    thread,
    time::{Duration, Instant},
};

use tokio::sync::{mpsc::UnboundedSender, oneshot, watch};

use super::{event::Event, tasks::local_user};
use crate::{
    image::{self, ImagePull, PinnedImage, PullProgress},
    model::{AgentMessage, CachedImage, FetchId, FetchImage, FetchState, Term},
};

/// How long a fetch goes on in a new session, unless the master asks for it again.
const UNCONFIRMED_LIFETIME: Duration = Duration::from_secs(30);
/// How long an image is safe from eviction after its fetch. Its job may wait for days, or start
/// elsewhere, and the disk is needed meanwhile.
const PIN_LIFETIME: Duration = Duration::from_secs(600);
/// A guess at the rest of a pull is at most this many times what it has taken so far. Jobs start on
/// the strength of the guess, and the first bytes say little.
const MAX_REMAINING_FACTOR: f64 = 10.0;

pub struct ImageFetches {
    config: image::Config,
    events: UnboundedSender<Event>,
    /// That of the last master, if it fetches images.
    term: Option<Term>,
    cached: Vec<CachedImage>,
    fetches: BTreeMap<FetchId, Fetch>,
}

/// Dropping it ends the pull, and lets the image be evicted.
struct Fetch {
    stage: watch::Receiver<Stage>,
    began: Instant,
    expires: Option<Instant>,
}

/// `Ok(None)` if the pull could not begin. The launch then meets that fault itself, and knows whose it is.
type Pulled = Result<Option<PinnedImage>, String>;

enum Stage {
    Pulling(PullProgress),
    Ended(Pulled, Instant),
}

impl ImageFetches {
    pub fn new(config: image::Config, events: UnboundedSender<Event>) -> Self {
        Self { config, events, term: None, cached: Vec::new(), fetches: BTreeMap::new() }
    }

    /// `term` is `None` for a master that does not fetch. Returns the message to send.
    pub fn on_registered(&mut self, term: Option<Term>) -> Option<AgentMessage> {
        for fetch in self.fetches.values_mut() {
            fetch.expires.get_or_insert(Instant::now() + UNCONFIRMED_LIFETIME);
        }
        self.term = term;
        self.cache_report().filter(|_| !self.cached.is_empty())
    }

    pub fn on_cache_listed(&mut self, cached: Vec<CachedImage>) -> Option<AgentMessage> {
        let has_changed = cached != self.cached;
        self.cached = cached;
        self.cache_report().filter(|_| has_changed)
    }

    fn cache_report(&self) -> Option<AgentMessage> {
        self.term.as_ref().map(|_| AgentMessage::CachedImages(self.cached.clone()))
    }

    pub fn begin(&mut self, order: FetchImage) -> Option<AgentMessage> {
        let id = order.id;
        if let Some(fetch) = self.fetches.get_mut(&id)
            && !matches!(fetch.state(), FetchState::Failed(_))
        {
            fetch.expires = None;
            return self.report(id);
        }
        let checks_user = order.checks_user;
        let pull = ImagePull::for_fetch(&self.config, self.term.as_ref()?, order);
        let (sender, stage) = watch::channel(Stage::Pulling(PullProgress::default()));
        self.fetches.insert(id, Fetch { stage, began: Instant::now(), expires: None });
        let events = self.events.clone();
        tokio::spawn(async move {
            let pulled = tokio::select! {
                pulled = pull_as_local_user(pull, checks_user, sender.clone()) => pulled,
                () = sender.closed() => return,
            };
            sender.send(Stage::Ended(pulled, Instant::now())).ok();
            events.send(Event::FetchEnded(id)).ok();
        });
        None
    }

    pub fn cancel(&mut self, id: FetchId) {
        self.fetches.remove(&id);
    }

    /// `None` if the master has not asked for that fetch in this session.
    pub fn report(&self, id: FetchId) -> Option<AgentMessage> {
        let fetch = self.fetches.get(&id).filter(|fetch| fetch.expires.is_none())?;
        Some(AgentMessage::FetchReport(id, fetch.state()))
    }

    /// Returns a report on each pull that is under way.
    pub fn on_tick(&mut self) -> Vec<AgentMessage> {
        self.fetches.retain(|_, fetch| !fetch.has_expired());
        let under_way = self
            .fetches
            .iter()
            .filter(|(_, fetch)| matches!(*fetch.stage.borrow(), Stage::Pulling(_)));
        under_way.filter_map(|(id, _)| self.report(*id)).collect()
    }
}

impl Fetch {
    fn has_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= Instant::now())
            || matches!(*self.stage.borrow(), Stage::Ended(_, at) if at.elapsed() > PIN_LIFETIME)
    }

    fn state(&self) -> FetchState {
        match &*self.stage.borrow() {
            Stage::Pulling(PullProgress { text, fraction }) => FetchState::Pulling {
                progress: text.clone(),
                remaining: remaining_time(self.began.elapsed(), *fraction),
            },
            Stage::Ended(Ok(_), _) => FetchState::Done,
            Stage::Ended(Err(why), _) => FetchState::Failed(why.clone()),
        }
    }
}

/// Until there is any progress, the guess is that half the time has passed.
fn remaining_time(elapsed: Duration, fraction: f64) -> Duration {
    let factor =
        if fraction > 0.0 { (1.0 / fraction - 1.0).clamp(0.0, MAX_REMAINING_FACTOR) } else { 1.0 };
    elapsed.mul_f64(factor)
}

async fn pull_as_local_user(
    mut pull: ImagePull,
    checks_user: bool,
    stage: watch::Sender<Stage>,
) -> Pulled {
    if checks_user {
        match local_user::find(&pull.user).await {
            Ok(user) => pull.user = user,
            Err(error) => return cannot_begin(format!("this host {error}")),
        }
    }
    let (sender, pulled) = oneshot::channel();
    let thread =
        thread::Builder::new().spawn(move || _ = sender.send(pull_blocking(&pull, &stage)));
    if let Err(error) = thread {
        return cannot_begin(error);
    }
    pulled.await.unwrap_or(Ok(None))
}

fn cannot_begin(error: impl Display) -> Pulled {
    tracing::warn!("cannot fetch an image, so its task will pull it: {error}");
    Ok(None)
}

fn pull_blocking(pull: &ImagePull, stage: &watch::Sender<Stage>) -> Pulled {
    if let Some(image) = pull.find_cached() {
        return Ok(Some(image));
    }
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return cannot_begin(error),
    };
    let on_progress = |progress: &PullProgress| _ = stage.send(Stage::Pulling(progress.clone()));
    runtime.block_on(async {
        tokio::select! {
            pulled = pull.pull(on_progress) => pulled.map(Some),
            () = stage.closed() => Ok(None),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guess_follows_the_rate_so_far_within_a_bound() {
        let guess = |fraction| remaining_time(Duration::from_secs(60), fraction).as_secs();
        assert_eq!(
            [0.0, 0.001, 0.25, 0.5, 1.0, 7.0, f64::NAN].map(guess),
            [60, 600, 180, 60, 0, 0, 60]
        );
    }
}
