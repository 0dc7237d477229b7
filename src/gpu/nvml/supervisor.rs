//! Decides which GPUs have a child, and turns the children's reports into the agent's news.

use std::{mem, sync::Arc, time::Duration};

use tokio::{
    sync::{
        Notify,
        mpsc::{UnboundedSender, unbounded_channel},
        watch,
    },
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    Failure, HealthProblem, Listing, NvmlEvent, Quarantined, Readings, SURVEY_TIMEOUT, Xid,
    library_folder::LibraryFolder,
    links::LinkFinder,
    monitor::Orders,
    prober,
    process::{Probe, Report},
    slot::{self, HANGS, Slot, State},
    worker::{Reports, Worker},
};
use crate::gpu::{Config, selection};

/// The first listing waits this long for all GPUs, so that a healthy host is listed once, whole.
const FIRST_LISTING_WAIT: Duration = Duration::from_secs(2);

/// It lasts from one pause to the next.
pub struct Supervisor {
    config: Config,
    news: UnboundedSender<NvmlEvent>,
    reports: Reports,
    probe_now: Arc<Notify>,
    quarantined: Quarantined,
    /// In the order of their indexes.
    slots: Vec<Slot>,
    unidentified: Vec<Failure>,
    driver_version: Option<String>,
    /// As the last probe saw it, if that succeeded.
    library_folder: Option<LibraryFolder>,
    /// Whether the last probe succeeded. Only then are children started and listings sent.
    is_driver_up: bool,
    last_worker_id: u64,
    /// Those that are still opening then count as hung. The driver may wake one GPU at a time, so
    /// this moves whenever one has opened.
    opening_deadline: Instant,
    links: LinkFinder,
    /// They wait for the listing that has their GPUs.
    xids: Vec<Xid>,
    has_changed: bool,
    first_readings: Readings,
    first_listing_deadline: Option<Instant>,
    /// Whether a listing or a failure has been sent. No survey is answered before.
    has_reported: bool,
    survey: Option<Survey>,
    last_survey_number: u64,
}

struct Survey {
    deadline: Instant,
    readings: Readings,
    /// The driver may have been upgraded, and no task must start before that is known.
    awaits_probe: bool,
}

impl Supervisor {
    pub async fn run(
        config: Config,
        mut orders: watch::Receiver<Orders>,
        mut surveys: watch::Receiver<()>,
        news: UnboundedSender<NvmlEvent>,
    ) -> Option<()> {
        // Kept through a pause, so that a GPU which fails after it is still known by its UUID.
        let mut slots = Vec::new();
        loop {
            let Orders { pauses, quarantined, .. } =
                orders.wait_for(|orders| !orders.is_paused).await.ok()?.clone();
            let (reports, mut worker_reports) = unbounded_channel();
            let (probe_results, mut probes) = unbounded_channel();
            let mut this = Self::new(config.clone(), news.clone(), reports, quarantined, slots);
            let prober = prober::run(config.clone(), this.probe_now.clone(), probe_results);
            let _prober = JoinSet::from_iter([prober]);
            loop {
                let deadline = this.next_deadline();
                tokio::select! {
                    biased;
                    changed = orders.changed() => {
                        changed.ok()?;
                        let orders = orders.borrow_and_update().clone();
                        if orders.pauses != pauses {
                            break;
                        }
                        this.quarantined = orders.quarantined;
                        this.has_changed = true;
                    }
                    Some(result) = probes.recv() => {
                        this.on_probe(result);
                        this.probe_if_upgraded();
                    }
                    Some((worker, report)) = worker_reports.recv() => this.on_report(worker, report),
                    Some(()) = this.links.query_ended() => this.has_changed = true,
                    Ok(()) = surveys.changed(), if this.has_reported && this.survey.is_none() => {
                        this.begin_survey();
                    }
                    () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
                }
                this.open_and_close();
                this.give_up_on_hung();
                this.query_links();
                this.send_listing();
                this.send_xids();
                this.send_survey();
            }
            slots = this.slots;
            slots.iter_mut().for_each(Slot::close);
        }
    }

    fn new(
        config: Config,
        news: UnboundedSender<NvmlEvent>,
        reports: Reports,
        quarantined: Quarantined,
        slots: Vec<Slot>,
    ) -> Self {
        Self {
            config,
            news,
            reports,
            probe_now: Arc::default(),
            quarantined,
            slots,
            unidentified: Vec::new(),
            driver_version: None,
            library_folder: None,
            is_driver_up: false,
            last_worker_id: 0,
            opening_deadline: Instant::now(),
            links: LinkFinder::default(),
            xids: Vec::new(),
            has_changed: false,
            first_readings: Readings::new(),
            first_listing_deadline: None,
            has_reported: false,
            survey: None,
            last_survey_number: 0,
        }
    }

    fn send(&self, news: NvmlEvent) {
        self.news.send(news).ok();
    }

    fn is_any_opening(&self) -> bool {
        self.slots.iter().any(|slot| slot.state == State::Opening)
    }

    fn next_deadline(&self) -> Option<Instant> {
        let opening = self.is_any_opening().then_some(self.opening_deadline);
        let survey = self.survey.as_ref().map(|survey| survey.deadline);
        [opening, survey, self.first_listing_deadline].into_iter().flatten().min()
    }

    fn on_probe(&mut self, result: Result<Probe, Failure>) {
        let Probe { library_folder, driver_version, cards, unidentified } = match result {
            Ok(probe) => probe,
            Err(failure) => {
                self.is_driver_up = false;
                self.library_folder = None;
                self.first_listing_deadline = None;
                self.has_reported = true;
                return self.send(NvmlEvent::Down(failure));
            }
        };
        self.library_folder = library_folder;
        if !self.is_driver_up {
            self.is_driver_up = true;
            self.has_changed = true;
            self.first_listing_deadline = Some(Instant::now() + FIRST_LISTING_WAIT);
            // They need not sit out their pause before the next try.
            self.slots.iter_mut().filter(|slot| !slot.is_open()).for_each(Slot::close);
        }
        if self.driver_version != driver_version {
            self.driver_version = driver_version;
            self.slots.iter_mut().for_each(Slot::close);
        }
        self.links.allow_retry();
        let Some(cards) = cards else { return };
        let before: Vec<_> = self.slots.iter().map(|slot| slot.card.clone()).collect();
        let unidentified = slot::update(&mut self.slots, cards, unidentified);
        let were_unidentified = mem::replace(&mut self.unidentified, unidentified);
        self.has_changed |= self.unidentified != were_unidentified
            || !self.slots.iter().map(|slot| &slot.card).eq(&before);
    }

    fn on_report(&mut self, worker: u64, report: Report) {
        let is_its_slot = |slot: &&mut Slot| slot.worker.as_ref().is_some_and(|w| w.id == worker);
        let Some(slot) = self.slots.iter_mut().find(is_its_slot) else { return };
        match report {
            Report::Opened(opened) => {
                if !slot.is_open() {
                    self.opening_deadline = Instant::now() + self.config.nvml_timeout;
                }
                self.first_readings.extend(slot.on_opened(*opened));
                self.has_changed = true;
            }
            Report::Surveyed(readings) => {
                let answered = mem::replace(&mut slot.state, State::Open);
                let fault = readings.values().find_map(|reading| match &reading.trouble {
                    Some(HealthProblem::Fault(why)) => Some(why.clone()),
                    _ => None,
                });
                match (&mut self.survey, fault) {
                    (Some(survey), _) if answered == State::Surveying(self.last_survey_number) => {
                        survey.readings.extend(readings);
                    }
                    // The answer is late, and of use only if it tells of a fault.
                    (_, Some(cause)) => {
                        slot.state = State::Failed { cause, is_lost: true };
                        self.has_changed = true;
                    }
                    (Some(_), None) => Self::ask(slot, self.last_survey_number),
                    (None, None) => {}
                }
            }
            Report::Failed(failure) => {
                if self.is_driver_up && slot.is_open() && failure.index().is_none() {
                    self.probe_now.notify_one();
                }
                let before = slot.problem();
                slot.on_failed(failure);
                self.has_changed |= slot.problem() != before;
            }
            Report::Xid(xid) => self.xids.push(xid),
            Report::Probed(_) | Report::Links(_) => {}
        }
    }

    fn open_and_close(&mut self) {
        let Config { devices, count, nvml_timeout, .. } = &self.config;
        for slot in &mut self.slots {
            slot.recognise(&self.quarantined);
            let is_wanted = selection::may_include(&slot.card, devices.as_ref(), *count)
                && !self.quarantined.contains_key(&slot.found.gpu.uuid);
            if !is_wanted && slot.worker.is_some() {
                slot.close();
                self.has_changed = true;
            } else if is_wanted && slot.worker.is_none() && self.is_driver_up {
                self.last_worker_id += 1;
                let id = self.last_worker_id;
                slot.worker = Some(Worker::start(id, &self.config, slot.card.minor, &self.reports));
                slot.state = State::Opening;
                self.opening_deadline = Instant::now() + *nvml_timeout;
                self.has_changed = true;
            }
        }
    }

    /// Their children go on waiting, and the GPUs serve as soon as they answer.
    fn give_up_on_hung(&mut self) {
        if Instant::now() >= self.opening_deadline {
            for slot in self.slots.iter_mut().filter(|slot| slot.state == State::Opening) {
                slot.state = State::Failed { cause: HANGS.to_owned(), is_lost: false };
                self.has_changed = true;
            }
        }
    }

    fn query_links(&mut self) {
        self.links.release_closed(&self.slots);
        let waits_for_all = self.first_listing_deadline.is_some() && self.is_any_opening();
        if self.is_driver_up && !waits_for_all {
            self.links.cover(&self.slots, &self.config);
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
        self.first_listing_deadline.take_if(|deadline| is_complete || Instant::now() >= *deadline);
        if !self.has_changed || !self.is_driver_up || self.first_listing_deadline.is_some() {
            return;
        }
        self.has_changed = false;
        self.has_reported = true;
        let problems = self.slots.iter().filter_map(Slot::problem);
        let sleepers = self.slots.iter().filter(|slot| slot.sleeps);
        let listing = Listing {
            found: self.slots.iter().map(|slot| slot.found.clone()).collect(),
            topology: self.links.topology(&self.slots),
            problems: problems.chain(self.unidentified.clone()).collect(),
            driver_version: self.driver_version.clone(),
            readings: mem::take(&mut self.first_readings),
            sleeping: sleepers.map(|slot| slot.card.index).collect(),
            is_complete,
        };
        self.send(NvmlEvent::Listed(listing));
    }

    fn ask(slot: &mut Slot, survey_number: u64) {
        if let Some(worker) = &slot.worker {
            worker.survey();
            slot.state = State::Surveying(survey_number);
        }
    }

    /// A GPU that has yet to answer an earlier survey is neither asked nor waited for.
    fn begin_survey(&mut self) {
        self.last_survey_number += 1;
        let deadline = Instant::now() + SURVEY_TIMEOUT.min(self.config.nvml_timeout / 2);
        self.survey = Some(Survey { deadline, readings: Readings::new(), awaits_probe: false });
        self.probe_if_upgraded();
        for slot in self.slots.iter_mut().filter(|slot| slot.state == State::Open) {
            Self::ask(slot, self.last_survey_number);
        }
    }

    fn probe_if_upgraded(&mut self) {
        let Some(survey) = &mut self.survey else { return };
        survey.awaits_probe = self.library_folder.as_ref().is_some_and(LibraryFolder::has_changed);
        if survey.awaits_probe {
            self.probe_now.notify_one();
        }
    }

    fn send_survey(&mut self) {
        let awaited = State::Surveying(self.last_survey_number);
        let have_all_answered = self.slots.iter().all(|slot| slot.state != awaited);
        let is_over = |survey: &mut Survey| {
            (have_all_answered && !survey.awaits_probe) || Instant::now() >= survey.deadline
        };
        let Some(Survey { mut readings, .. }) = self.survey.take_if(is_over) else { return };
        for slot in self.slots.iter().filter(|slot| matches!(slot.state, State::Surveying(_))) {
            readings.extend(slot.late_readings());
        }
        self.send(NvmlEvent::Surveyed(readings));
    }
}
