//! When a task is warned, and when its time is up. The limit can change while the task runs.

use std::time::Duration;

use tokio::time::Instant;

use crate::model::TaskSpec;

pub struct TimeLimit {
    pub limit: Option<Duration>,
    pub warn_at: Option<Instant>,
    pub expire_at: Option<Instant>,
    /// The command has been warned of the limit as it stands.
    has_warned: bool,
    /// The limit that it was last warned of. More time does not undo what it has begun for that.
    warned_until: Option<Instant>,
    warn_before: Option<Duration>,
    /// Set while the command runs and is not being stopped.
    started: Option<Instant>,
}

impl TimeLimit {
    pub fn new(spec: &TaskSpec) -> Self {
        Self {
            limit: spec.time_limit,
            warn_at: None,
            expire_at: None,
            has_warned: false,
            warned_until: None,
            warn_before: spec.warning.map(|warning| warning.before),
            started: None,
        }
    }

    pub fn start(&mut self) {
        self.started = Some(Instant::now());
        self.set_deadlines();
    }

    pub fn on_warned(&mut self) {
        self.has_warned = true;
        self.warned_until = self.expire_at;
    }

    /// Whether a command that gives up now may do so because of its warning.
    pub fn is_warned(&self) -> bool {
        self.has_warned || self.warned_until.is_some_and(|until| Instant::now() <= until)
    }

    /// Once the task is ending, it is neither warned nor stopped again.
    pub fn cancel(&mut self) {
        self.started = None;
        self.set_deadlines();
    }

    pub fn change(&mut self, limit: Duration) {
        if self.limit.replace(limit) != Some(limit) {
            self.set_deadlines();
        }
    }

    fn set_deadlines(&mut self) {
        let running = self.started.zip(self.limit);
        self.expire_at = running.map(|(started, limit)| started + limit);
        let warn_at = running
            .zip(self.warn_before)
            .map(|((started, limit), before)| started + limit.saturating_sub(before));
        // A warning that has been given is given again only if its time has moved into the future.
        self.has_warned &= warn_at.is_none_or(|at| at <= Instant::now());
        self.warn_at = warn_at.filter(|_| !self.has_warned);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Warning;

    #[tokio::test(start_paused = true)]
    async fn the_warning_moves_with_the_limit_and_comes_once_for_each() {
        let seconds = Duration::from_secs;
        let warning = Some(Warning { signal: libc::SIGUSR1, before: seconds(10) });
        let mut time = TimeLimit::new(&TaskSpec { warning, ..TaskSpec::default() });
        time.change(seconds(60));
        assert_eq!(time.expire_at, None);
        let start = Instant::now();
        time.start();
        let deadlines = |time: &TimeLimit| {
            [time.warn_at, time.expire_at].map(|at| Some((at? - start).as_secs()))
        };
        assert_eq!(deadlines(&time), [Some(50), Some(60)]);

        tokio::time::advance(seconds(55)).await;
        time.on_warned();
        time.change(seconds(62));
        assert_eq!((deadlines(&time), time.has_warned), ([None, Some(62)], true));
        time.change(seconds(100));
        assert_eq!((deadlines(&time), time.has_warned), ([Some(90), Some(100)], false));
        assert!(time.is_warned());
        tokio::time::advance(seconds(6)).await;
        assert!(!time.is_warned());
        time.cancel();
        time.change(seconds(200));
        assert_eq!(deadlines(&time), [None, None]);
    }
}
