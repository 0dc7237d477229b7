//! The samples that the agent sends the master: what each GPU and each attempt is using, and how
//! far each slow launch has come.
//!
//! A sample takes three steps: NVML reads the GPUs, a blocking thread reads the attempts' cgroups,
//! and the event loop sends the result.

use std::{collections::BTreeMap, mem, time::Instant};

use tokio::task::spawn_blocking;

use super::{
    event::Event,
    real_host::RealHost,
    state_machine::{Host, StateMachine},
    storage::{AttemptDir, Storage},
    tasks::usage_meter::CgroupUsage,
};
use crate::{
    gpu::nvml::SampleScope,
    model::{AgentMessage, AttemptId, GpuSample, Samples},
    spool,
};

/// It has at most one read of each kind under way, so a stuck read takes only one thread.
#[derive(Default)]
pub struct Sampler {
    awaits_sample: bool,
    is_reading_usage: bool,
    is_reading_launches: bool,
    /// The last progress that was read of each launch.
    launches: BTreeMap<AttemptId, String>,
    /// What each running task that is blocked waits for.
    waits: BTreeMap<AttemptId, String>,
    /// The GPUs that are granted and unused, by UUID.
    idle_gpus: BTreeMap<String, IdleGpu>,
}

struct IdleGpu {
    holder: AttemptId,
    since: Instant,
}

impl Sampler {
    pub fn on_sample_due(&mut self, machine: &mut StateMachine<RealHost>) {
        let health = &machine.host.gpus.health;
        let will_be_sampled = !health.is_paused() && health.request_sample(SampleScope::All);
        // If NVML has not answered in a whole interval, go on with the old readings.
        let is_nvml_late = self.awaits_sample;
        self.awaits_sample = will_be_sampled && !is_nvml_late;
        if !self.awaits_sample {
            self.read_usage(machine);
        }
    }

    pub fn on_gpus_sampled(&mut self, machine: &mut StateMachine<RealHost>) {
        if mem::take(&mut self.awaits_sample) {
            self.read_usage(machine);
        }
    }

    fn read_usage(&mut self, machine: &mut StateMachine<RealHost>) {
        let running = machine.host.tasks.running();
        let cgroups: Vec<_> = running.map(|(id, live)| (id, live.cgroups.clone())).collect();
        if cgroups.is_empty() || self.is_reading_usage {
            return self.send(machine, Samples::default());
        }
        self.is_reading_usage = true;
        let events = machine.host.events.clone();
        let storage = machine.host.storage.clone();
        spawn_blocking(move || {
            let usage = cgroups.iter().map(|(id, cgroups)| {
                (*id, CgroupUsage::read(cgroups), read_progress(&storage, *id))
            });
            events.send(Event::UsageRead(usage.collect())).ok();
        });
    }

    pub fn on_usage_read(
        &mut self,
        machine: &mut StateMachine<RealHost>,
        usage: Vec<(AttemptId, CgroupUsage, Option<String>)>,
    ) {
        self.is_reading_usage = false;
        let RealHost { tasks, gpus, .. } = &mut machine.host;
        self.waits.clear();
        for (id, cgroup_usage, wait) in usage {
            if let Some(live) = tasks.live.get_mut(&id)
                && !live.has_ended
            {
                let readings: Vec<_> =
                    live.gpus.iter().filter_map(|uuid| gpus.health.reading_of(uuid)).collect();
                live.meter.add_sample(id, cgroup_usage, &readings, live.is_share);
                self.waits.extend(wait.filter(|_| !live.is_starting).map(|wait| (id, wait)));
            }
        }
        self.send(machine, Samples::default());
    }

    /// Reads the progress file of each attempt whose command has yet to run.
    pub fn read_launches(&mut self, host: &RealHost) {
        let starting = host.tasks.running().filter(|(_, live)| live.is_starting);
        let attempts: Vec<AttemptId> = starting.map(|(id, _)| id).collect();
        if attempts.is_empty() {
            self.launches.clear();
        } else if !self.is_reading_launches {
            self.is_reading_launches = true;
            let storage = host.storage.clone();
            let events = host.events.clone();
            spawn_blocking(move || {
                let read = |id| Some((id, read_progress(&storage, id)?));
                let launches = attempts.into_iter().filter_map(read).collect();
                events.send(Event::LaunchesRead(launches)).ok();
            });
        }
    }

    /// The progress goes out with the old readings. New ones would skew the means, in which each
    /// reading must stand for the same length of time.
    pub fn on_launches_read(
        &mut self,
        machine: &mut StateMachine<RealHost>,
        launches: BTreeMap<AttemptId, String>,
    ) {
        self.is_reading_launches = false;
        self.launches = launches;
        if !self.launches.is_empty() {
            self.send(machine, Samples { is_interim: true, ..Samples::default() });
        }
    }

    fn send(&mut self, machine: &mut StateMachine<RealHost>, mut samples: Samples) {
        samples.gpus = self.sample_gpus(&machine.host);
        for (id, live) in machine.host.tasks.running() {
            let progress =
                if live.is_starting { self.launches.get(&id) } else { self.waits.get(&id) };
            let mut sample = live.meter.latest().clone();
            sample.note = progress.cloned().or_else(|| machine.gpu_note_of(id));
            samples.attempts.insert(id, sample);
        }
        if machine.is_registered() {
            machine.host.send(AgentMessage::Samples(samples));
        }
    }

    fn sample_gpus(&mut self, host: &RealHost) -> BTreeMap<String, GpuSample> {
        let health = &host.gpus.health;
        let mut samples = BTreeMap::new();
        for whole in &health.inventory().gpus {
            for unit in whole.units() {
                let reading = health.reading_of(&unit.uuid);
                let utilization = reading.and_then(|reading| reading.utilization);
                let holder =
                    host.tasks.live.iter().find(|(_, live)| live.gpus.contains(&unit.uuid));
                let idle_holder = holder.map(|(id, _)| *id).filter(|_| utilization == Some(0));
                let sample = GpuSample {
                    utilization,
                    memory_used_mib: reading.and_then(|reading| reading.memory_used_mib),
                    idle_ms: self.update_idle_time(&unit.uuid, idle_holder),
                    note: health.note_on(&whole.gpu.uuid).cloned(),
                };
                samples.insert(unit.uuid.clone(), sample);
            }
        }
        samples
    }

    /// Returns for how many milliseconds `idle_holder` has held the GPU without using it.
    fn update_idle_time(&mut self, gpu: &str, idle_holder: Option<AttemptId>) -> Option<u64> {
        let earlier = self.idle_gpus.remove(gpu);
        let holder = idle_holder?;
        let since = match earlier {
            Some(earlier) if earlier.holder == holder => earlier.since,
            _ => Instant::now(),
        };
        self.idle_gpus.insert(gpu.to_owned(), IdleGpu { holder, since });
        Some(since.elapsed().as_millis() as u64)
    }
}

fn read_progress(storage: &Storage, attempt: AttemptId) -> Option<String> {
    let file = storage.dir(AttemptDir::Live, attempt).join(spool::PROGRESS);
    std::fs::read_to_string(file).ok().filter(|progress| !progress.is_empty())
}
