//! What the agent does with news of its GPUs, and the samples that it sends the master.

use std::time::Instant;

use super::{
    Agent, real_host::RealHost, startup, state_machine::Host, tasks::usage_meter::Idleness,
};
use crate::{
    gpu::nvml::NvmlEvent,
    model::{AgentInfo, AgentMessage, GpuSample, Samples},
};

impl Agent {
    pub(super) fn hear_of_gpus(&mut self, news: NvmlEvent) {
        let care = &mut self.machine.host.care;
        let is_answer = matches!(news, NvmlEvent::Surveyed(_));
        match news {
            _ if care.is_paused() => return,
            NvmlEvent::Surveyed(readings) => {
                care.surveyed(readings);
                care.is_fresh = true;
            }
            NvmlEvent::Listed(listing) => {
                care.listed(listing);
                self.follow_inventory();
            }
            NvmlEvent::Down(failure) => {
                care.down(failure);
                self.follow_inventory();
            }
            NvmlEvent::Xid(xid) => {
                care.xid(xid).into_iter().for_each(|(gpus, note)| self.machine.note(&gpus, &note))
            }
        }
        self.machine.tick();
        self.machine.host.care.is_fresh = false;
        if is_answer && std::mem::take(&mut self.is_sample_due) {
            self.end_round();
        }
    }

    /// The master learns of other GPUs from a new registration.
    fn follow_inventory(&mut self) {
        let care = &self.machine.host.care;
        let info = AgentInfo {
            resources: startup::with_detected(self.config.resources.clone(), &care.inventory),
            gpus: care.inventory.units().cloned().collect(),
            gpu_problem: care.problem(),
            ..self.machine.info().clone()
        };
        if !self.config.fences.is_empty() {
            let nodes = care.inventory.nodes_to_fence().map_err(|error| error.to_string());
            if let Err(error) =
                nodes.and_then(|nodes| self.fences.deny(&nodes).map_err(|e| e.to_string()))
            {
                tracing::error!("cannot bring the fence up to date: {error}");
            }
        }
        if self.machine.set_info(info, care.inventory.topology.clone()) {
            self.machine.host.master = None;
            self.register_anew.notify_one();
        }
    }

    pub(super) fn take_samples(&mut self) {
        let care = &self.machine.host.care;
        // One that is due already has waited a whole round for NVML.
        self.is_sample_due = !care.is_paused() && care.ask_for_survey() && !self.is_sample_due;
        if !self.is_sample_due {
            self.end_round();
        }
    }

    fn end_round(&mut self) {
        let RealHost { live, care, .. } = &mut self.machine.host;
        for (&id, live) in live.iter_mut().filter(|(_, live)| !live.has_ended) {
            let gpus: Vec<_> =
                live.gpus.iter().filter_map(|uuid| care.inventory.readings.get(uuid)).collect();
            live.meter.sample(id, &live.cgroups, &gpus, live.is_share);
        }
        self.send_samples(Samples::default());
    }

    /// Meters nothing, since each reading of a mean must stand for the same time.
    pub(super) fn tell_of_pulls(&mut self) {
        if !self.machine.host.pulls().is_empty() {
            self.send_samples(Samples { is_interim: true, ..Samples::default() });
        }
    }

    fn send_samples(&mut self, mut samples: Samples) {
        let host @ RealHost { care, .. } = &self.machine.host;
        let running = host.live.iter().filter(|(_, live)| !live.has_ended);
        samples.attempts = running.map(|(&id, live)| (id, live.meter.latest.clone())).collect();
        for (found, unit) in
            care.inventory.found.iter().flat_map(|f| f.units().map(move |unit| (f, unit)))
        {
            let reading = care.inventory.readings.get(&unit.uuid).cloned().unwrap_or_default();
            let holder = host
                .live
                .iter()
                .find(|(_, live)| live.gpus.contains(&unit.uuid))
                .map(|(id, _)| *id);
            let earlier = self.idle.remove(&unit.uuid).filter(|idle| Some(idle.holder) == holder);
            let idle = holder.filter(|_| reading.utilization == Some(0));
            let idle =
                idle.map(|holder| earlier.unwrap_or(Idleness { holder, since: Instant::now() }));
            let sample = GpuSample {
                utilization: reading.utilization,
                memory_used_mib: reading.memory_used_mib,
                idle_ms: idle.as_ref().map(|idle| idle.since.elapsed().as_millis() as u64),
                note: care.notes.get(&found.gpu.uuid).cloned(),
            };
            self.idle.extend(idle.map(|idle| (unit.uuid.clone(), idle)));
            samples.gpus.insert(unit.uuid.clone(), sample);
        }
        let mut pulls = self.machine.host.pulls();
        for (id, sample) in &mut samples.attempts {
            sample.note = pulls.remove(id).or_else(|| self.machine.note_on(*id));
        }
        if self.machine.is_registered() {
            self.machine.host.send(AgentMessage::Samples(samples));
        }
    }
}
