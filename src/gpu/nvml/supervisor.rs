//! Decides which GPUs have an NVML child, and turns the children's reports into the agent's events.

use std::{mem, sync::Arc, time::Duration};

use tokio::{
    sync::{
        Notify,
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
        watch,
    },
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    Failure, HealthProblem, Listing, NvmlEvent, Quarantined, Readings, SampleScope, Xid,
    events::DesiredState,
    failure::HANG_MESSAGE,
    library_dir::LibraryDir,
    links::LinkFinder,
    prober,
    protocol::{Probe, Report},
    timeouts::SAMPLE_TIMEOUT,
    tracked_gpu::{self, State, TrackedGpu},
    worker::{Reports, Worker},
};
use crate::gpu::{Config, selection};

/// The first listing waits up to this long for every GPU to open, so that a healthy host is listed
/// once and completely. A slower GPU has the rest of `--nvml-timeout`, and comes in a later
/// listing.
const FIRST_LISTING_TIMEOUT: Duration = Duration::from_secs(2);

/// A new one is made each time the monitor resumes from a pause.
pub struct Supervisor {
    config: Config,
    events: UnboundedSender<NvmlEvent>,
    reports: Reports,
    probe_now: Arc<Notify>,
    quarantined: Quarantined,
    /// Sorted by index.
    gpus: Vec<TrackedGpu>,
    /// The failures of GPUs of which only the index is known.
    unidentified: Vec<Failure>,
    driver_version: Option<String>,
    /// NVML's directory as the last probe saw it. `None` if that probe failed.
    library_dir: Option<LibraryDir>,
    /// Whether the last probe succeeded. Only then are children started and listings sent.
    is_driver_up: bool,
    last_worker_id: u64,
    /// A GPU that is still opening at this time counts as hung. The driver may wake one GPU at a
    /// time, so the deadline is renewed whenever one has opened.
    opening_deadline: Instant,
    links: LinkFinder,
    /// XIDs that are held back until the first listing, which introduces their GPUs.
    xids: Vec<Xid>,
    /// Whether there is anything for a new listing to report.
    has_changed: bool,
    first_readings: Readings,
    /// `Some` while the first listing is held back: see `FIRST_LISTING_TIMEOUT`.
    first_listing_deadline: Option<Instant>,
    /// Whether a listing or a failure has been sent. No sample is taken before that.
    has_reported: bool,
    sample: Option<Sample>,
    last_sample_number: u64,
}

/// A request for readings that is being answered.
struct Sample {
    scope: SampleScope,
    deadline: Instant,
    readings: Readings,
    /// The driver may have been upgraded. No task may start until a probe has tested it.
    awaits_probe: bool,
}

impl Supervisor {
    /// Runs until the [`Monitor`](super::Monitor) is dropped.
    pub async fn run(
        config: Config,
        mut desired: watch::Receiver<DesiredState>,
        mut sample_requests: UnboundedReceiver<SampleScope>,
        events: UnboundedSender<NvmlEvent>,
    ) -> Option<()> {
        // Kept across a pause, so that a GPU which fails afterwards is still known by its UUID.
        let mut gpus = Vec::new();
        loop {
            let DesiredState { pauses, quarantined, .. } =
                desired.wait_for(|desired| !desired.is_paused).await.ok()?.clone();
            let (reports, mut worker_reports) = unbounded_channel();
            let (probe_results, mut probes) = unbounded_channel();
            let mut supervisor =
                Self::new(config.clone(), events.clone(), reports, quarantined, gpus);
            let prober = prober::run(config.clone(), supervisor.probe_now.clone(), probe_results);
            let _prober = JoinSet::from_iter([prober]);
            loop {
                let deadline = supervisor.next_deadline();
                let wake_at = deadline.unwrap_or_else(Instant::now);
                let can_sample = supervisor.has_reported && supervisor.sample.is_none();
                tokio::select! {
                    biased;
                    changed = desired.changed() => {
                        changed.ok()?;
                        let desired = desired.borrow_and_update().clone();
                        if desired.pauses != pauses {
                            break;
                        }
                        supervisor.quarantined = desired.quarantined;
                        supervisor.has_changed = true;
                    }
                    Some(result) = probes.recv() => {
                        supervisor.on_probe(result);
                        supervisor.probe_if_upgraded().await;
                    }
                    Some((worker, report)) = worker_reports.recv() => {
                        supervisor.on_report(worker, report);
                    }
                    Some(()) = supervisor.links.query_ended() => supervisor.has_changed = true,
                    Some(mut scope) = sample_requests.recv(), if can_sample => {
                        while let Ok(more) = sample_requests.try_recv() {
                            scope.extend(more);
                        }
                        supervisor.begin_sample(scope).await;
                    }
                    () = sleep_until(wake_at), if deadline.is_some() => {}
                }
                supervisor.reconcile_workers();
                supervisor.mark_hung_gpus();
                supervisor.query_links();
                supervisor.send_listing();
                supervisor.send_xids();
                supervisor.send_sample();
            }
            gpus = supervisor.gpus;
            gpus.iter_mut().for_each(TrackedGpu::close);
        }
    }

    fn new(
        config: Config,
        events: UnboundedSender<NvmlEvent>,
        reports: Reports,
        quarantined: Quarantined,
        gpus: Vec<TrackedGpu>,
    ) -> Self {
        Self {
            config,
            events,
            reports,
            probe_now: Arc::default(),
            quarantined,
            gpus,
            unidentified: Vec::new(),
            driver_version: None,
            library_dir: None,
            is_driver_up: false,
            last_worker_id: 0,
            opening_deadline: Instant::now(),
            links: LinkFinder::default(),
            xids: Vec::new(),
            has_changed: false,
            first_readings: Readings::new(),
            first_listing_deadline: None,
            has_reported: false,
            sample: None,
            last_sample_number: 0,
        }
    }

    fn send(&self, event: NvmlEvent) {
        self.events.send(event).ok();
    }

    fn is_any_opening(&self) -> bool {
        self.gpus.iter().any(|tracked| tracked.state == State::Opening)
    }

    fn next_deadline(&self) -> Option<Instant> {
        let opening = self.is_any_opening().then_some(self.opening_deadline);
        let sample = self.sample.as_ref().map(|sample| sample.deadline);
        [opening, sample, self.first_listing_deadline].into_iter().flatten().min()
    }

    fn on_probe(&mut self, result: Result<Probe, Failure>) {
        let Probe { library_dir, driver_version, identities, unidentified } = match result {
            Ok(probe) => probe,
            Err(failure) => {
                self.is_driver_up = false;
                self.library_dir = None;
                self.first_listing_deadline = None;
                self.has_reported = true;
                return self.send(NvmlEvent::Down(failure));
            }
        };
        self.library_dir = library_dir;
        if !self.is_driver_up {
            self.is_driver_up = true;
            self.has_changed = true;
            self.first_listing_deadline = Some(Instant::now() + FIRST_LISTING_TIMEOUT);
            // Restart the workers of failed GPUs now, without their retry delay.
            self.gpus.iter_mut().filter(|tracked| !tracked.is_open()).for_each(TrackedGpu::close);
        }
        if self.driver_version != driver_version {
            self.driver_version = driver_version;
            self.gpus.iter_mut().for_each(TrackedGpu::close);
        }
        self.links.allow_retry();
        let Some(identities) = identities else { return };
        let before: Vec<_> = self.gpus.iter().map(|tracked| tracked.identity.clone()).collect();
        let unidentified = tracked_gpu::merge_probe(&mut self.gpus, identities, unidentified);
        let were_unidentified = mem::replace(&mut self.unidentified, unidentified);
        self.has_changed |= self.unidentified != were_unidentified
            || !self.gpus.iter().map(|tracked| &tracked.identity).eq(&before);
    }

    fn on_report(&mut self, worker: u64, report: Report) {
        let has_worker =
            |tracked: &&mut TrackedGpu| tracked.worker.as_ref().is_some_and(|own| own.id == worker);
        let Some(tracked) = self.gpus.iter_mut().find(has_worker) else { return };
        match report {
            Report::Opened(opened) => {
                if !tracked.is_open() {
                    self.opening_deadline = Instant::now() + self.config.nvml_timeout;
                }
                self.first_readings.extend(tracked.on_opened(*opened));
                self.has_changed = true;
            }
            Report::Sampled(readings) => {
                let is_current = tracked.state == State::Sampling(self.last_sample_number);
                tracked.state = State::Open;
                let fault = readings.values().find_map(|reading| match &reading.problem {
                    Some(HealthProblem::Fault(why)) => Some(why.clone()),
                    _ => None,
                });
                match (&mut self.sample, fault) {
                    (Some(sample), _) if is_current => sample.readings.extend(readings),
                    // This answers an earlier sample, so only a fault in it still matters.
                    (_, Some(cause)) => {
                        tracked.state = State::Failed { cause, is_lost: true };
                        self.has_changed = true;
                    }
                    (Some(_), None) => Self::request_sample(tracked, self.last_sample_number),
                    (None, None) => {}
                }
            }
            Report::Failed(failure) => {
                // A failure that names no GPU may be the whole driver's, so test that now.
                if self.is_driver_up && tracked.is_open() && failure.index().is_none() {
                    self.probe_now.notify_one();
                }
                let before = tracked.problem();
                tracked.on_failed(failure);
                self.has_changed |= tracked.problem() != before;
            }
            Report::Xid(xid) => self.xids.push(xid),
            Report::Probed(_) | Report::Links(_) => {}
        }
    }

    /// Gives a worker to each GPU that is selected and not quarantined, and closes the others.
    fn reconcile_workers(&mut self) {
        let Config { devices, count, nvml_timeout, .. } = &self.config;
        for tracked in &mut self.gpus {
            tracked.adopt_quarantined_uuid(&self.quarantined);
            let is_wanted = selection::may_include(&tracked.identity, devices.as_ref(), *count)
                && !self.quarantined.contains_key(&tracked.found.gpu.uuid);
            if !is_wanted && tracked.worker.is_some() {
                tracked.close();
                self.has_changed = true;
            } else if is_wanted && tracked.worker.is_none() && self.is_driver_up {
                self.last_worker_id += 1;
                let id = self.last_worker_id;
                tracked.worker =
                    Some(Worker::start(id, &self.config, tracked.identity.minor, &self.reports));
                tracked.state = State::Opening;
                self.opening_deadline = Instant::now() + *nvml_timeout;
                self.has_changed = true;
            }
        }
    }

    /// Reports the GPUs that have not opened in time. Their children keep waiting, and each GPU
    /// becomes usable as soon as it answers.
    fn mark_hung_gpus(&mut self) {
        if Instant::now() >= self.opening_deadline {
            for tracked in self.gpus.iter_mut().filter(|tracked| tracked.state == State::Opening) {
                tracked.state = State::Failed { cause: HANG_MESSAGE.to_owned(), is_lost: false };
                self.has_changed = true;
            }
        }
    }

    fn query_links(&mut self) {
        self.links.cancel_if_gpu_closed(&self.gpus);
        let waits_for_all = self.first_listing_deadline.is_some() && self.is_any_opening();
        if self.is_driver_up && !waits_for_all {
            self.links.query_if_needed(&self.gpus, &self.config);
        }
    }

    fn send_xids(&mut self) {
        if self.first_listing_deadline.is_none() {
            for xid in mem::take(&mut self.xids) {
                self.send(NvmlEvent::Xid(xid));
            }
        }
    }

    fn send_listing(&mut self) {
        let is_complete = !self.is_any_opening() && !self.links.is_busy();
        if let Some(deadline) = self.first_listing_deadline
            && (is_complete || Instant::now() >= deadline)
        {
            self.first_listing_deadline = None;
        }
        if !self.has_changed || !self.is_driver_up || self.first_listing_deadline.is_some() {
            return;
        }
        self.has_changed = false;
        self.has_reported = true;
        let problems = self.gpus.iter().filter_map(TrackedGpu::problem);
        let sleepers = self.gpus.iter().filter(|tracked| tracked.sleeps);
        let listing = Listing {
            gpus: self.gpus.iter().map(|tracked| tracked.found.clone()).collect(),
            topology: self.links.topology(&self.gpus),
            problems: problems.chain(self.unidentified.clone()).collect(),
            driver_version: self.driver_version.clone(),
            readings: mem::take(&mut self.first_readings),
            sleeping: sleepers.map(|tracked| tracked.identity.index).collect(),
            is_complete,
        };
        self.send(NvmlEvent::Listed(listing));
    }

    fn request_sample(tracked: &mut TrackedGpu, sample_number: u64) {
        if let Some(worker) = &tracked.worker {
            worker.request_sample();
            tracked.state = State::Sampling(sample_number);
        }
    }

    /// A GPU that still owes the answer to an earlier sample is neither asked nor waited for.
    async fn begin_sample(&mut self, scope: SampleScope) {
        self.last_sample_number += 1;
        let deadline = Instant::now() + SAMPLE_TIMEOUT.min(self.config.nvml_timeout / 2);
        for tracked in self.gpus.iter_mut().filter(|tracked| tracked.state == State::Open) {
            if scope == SampleScope::All || tracked.found.units().any(|u| scope.covers(&u.uuid)) {
                Self::request_sample(tracked, self.last_sample_number);
            }
        }
        self.sample =
            Some(Sample { scope, deadline, readings: Readings::new(), awaits_probe: false });
        self.probe_if_upgraded().await;
    }

    async fn probe_if_upgraded(&mut self) {
        let Some(sample) = &mut self.sample else { return };
        sample.awaits_probe = match &self.library_dir {
            Some(dir) => dir.has_changed().await,
            None => false,
        };
        if sample.awaits_probe {
            self.probe_now.notify_one();
        }
    }

    fn send_sample(&mut self) {
        let awaited = State::Sampling(self.last_sample_number);
        let have_all_answered = self.gpus.iter().all(|tracked| tracked.state != awaited);
        let is_over = |sample: &mut Sample| {
            (have_all_answered && !sample.awaits_probe) || Instant::now() >= sample.deadline
        };
        let Some(Sample { scope, mut readings, .. }) = self.sample.take_if(is_over) else { return };
        for tracked in &self.gpus {
            if matches!(tracked.state, State::Sampling(_)) {
                readings.extend(tracked.late_readings());
            }
        }
        self.send(NvmlEvent::Sampled(scope, readings));
    }
}
