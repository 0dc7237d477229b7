//! Estimates of when jobs will start, made when a client asks and off the engine's thread. They get
//! a fixed share of the time, and beyond that the last ones are served again.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};
use tonic::Status;

use crate::{
    master::engine::{Core, Handle},
    model::{JobId, Now, Time},
    scheduler::{Estimates, Estimator},
};

/// Each second of estimating is paid for with this many of rest.
const REST_FACTOR: u32 = 30;
/// So much rest may be owed before anyone has to wait for it. A small cluster never owes that.
const MAX_DEBT: Duration = Duration::from_secs(5);
/// One run gives up after this long, since a client waits for it.
const MAX_RUN_TIME: Duration = Duration::from_millis(250);
/// Older estimates are made again, even if trials have used up the time.
const MAX_AGE: Duration = Duration::from_secs(60);

/// Estimates, with the clocks as they stood when the scheduler was copied.
pub struct TimedEstimates {
    pub estimates: Estimates,
    now: Now,
    made: Instant,
}

/// What a client is told of one job.
#[derive(Default)]
pub struct JobEstimate {
    pub position: Option<u32>,
    pub start: Option<Time>,
    /// Why there is no `start`, unless the job's own message says that.
    pub why_unknown: Option<String>,
}

impl TimedEstimates {
    pub fn of(&self, job: JobId) -> JobEstimate {
        let Some(estimate) = self.estimates.by_job.get(&job) else {
            let why_unknown = self.estimates.is_cut_short.then(|| "it is too far back".to_owned());
            return JobEstimate { why_unknown, ..JobEstimate::default() };
        };
        JobEstimate {
            position: Some(estimate.position),
            start: estimate.start.ok().map(|at| self.now.wall.plus(at.since(self.now.monotonic))),
            why_unknown: estimate.start.err().map(|job| format!("job {job} has no time limit")),
        }
    }
}

#[derive(Default)]
pub struct EstimateCache(Mutex<State>);

#[derive(Default)]
struct State {
    latest: Option<Arc<TimedEstimates>>,
    /// When all the rest that is owed will have been taken.
    rested_at: Option<Instant>,
}

impl EstimateCache {
    /// `None` if the engine does not answer, so that a listing still succeeds.
    pub async fn get(&self, engine: &Handle) -> Option<Arc<TimedEstimates>> {
        let mut state = self.0.lock().await;
        let is_stale = state.latest.as_ref().is_none_or(|latest| latest.made.elapsed() > MAX_AGE);
        if is_stale || state.time_to_rest().is_zero() {
            let copy = |core: &mut Core| Ok(((), core.cluster.estimator()));
            state.latest = state.run(engine, copy).await.ok().map(|((), new)| Arc::new(new));
        }
        state.latest.clone()
    }

    /// For an estimator that differs from the cluster as it is. It waits for its turn.
    pub async fn run_trial<T: Send + 'static>(
        &self,
        engine: &Handle,
        prepare: impl FnOnce(&mut Core) -> Result<(T, Estimator), Status> + Send + 'static,
    ) -> Result<(T, TimedEstimates), Status> {
        let mut state = loop {
            let state = self.0.lock().await;
            let rest = state.time_to_rest();
            if rest.is_zero() {
                break state;
            }
            drop(state);
            sleep(rest).await;
        };
        state.run(engine, prepare).await
    }
}

impl State {
    fn time_to_rest(&self) -> Duration {
        let debt = self.rested_at.map(|at| at.saturating_duration_since(Instant::now()));
        debt.unwrap_or_default().saturating_sub(MAX_DEBT)
    }

    fn owe_rest_for(&mut self, work: Duration) {
        let now = Instant::now();
        self.rested_at = Some(self.rested_at.map_or(now, |at| at.max(now)) + work * REST_FACTOR);
    }

    async fn run<T: Send + 'static>(
        &mut self,
        engine: &Handle,
        prepare: impl FnOnce(&mut Core) -> Result<(T, Estimator), Status> + Send + 'static,
    ) -> Result<(T, TimedEstimates), Status> {
        // The longest run is paid for in advance, in case the caller leaves in the middle.
        let before = self.rested_at;
        self.owe_rest_for(MAX_RUN_TIME);
        let timed = move |core: &mut Core| {
            let began = Instant::now();
            let prepared = prepare(core);
            Ok((prepared, core.cluster.now(), began.elapsed()))
        };
        let (prepared, now, copy_time) = engine.call(timed).await?;
        let run = spawn_blocking(move || {
            let began = Instant::now();
            let result = prepared.map(|(value, estimator)| {
                let estimates = estimator.run(|| began.elapsed() < MAX_RUN_TIME);
                (value, TimedEstimates { estimates, now, made: began })
            });
            (result, began.elapsed())
        });
        let (result, run_time) =
            run.await.map_err(|error| Status::unavailable(error.to_string()))?;
        self.rested_at = before;
        self.owe_rest_for(copy_time + run_time);
        result
    }
}
