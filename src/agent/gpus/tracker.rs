//! Gathers what is known of the GPUs, and runs the background work that keeps it up to date.
//!
//! This runs on the event loop's thread and touches no file.

use std::sync::Arc;

use tokio::{
    sync::{
        mpsc::{UnboundedReceiver, UnboundedSender},
        watch,
    },
    task::{JoinHandle, JoinSet, spawn_blocking},
};

use super::{claim_cache::ClaimCache, claims::Claims, fence, health::GpuHealth, readings};
use crate::{
    agent::event::Event,
    containerizer::Fences,
    gpu::{Inventory, nvml::NvmlEvent},
    model::BusyGpus,
};

pub struct GpuTracker {
    pub health: GpuHealth,
    pub claims: ClaimCache,
    claim_files: Claims,
    periodic_scan: Option<JoinHandle<()>>,
    /// The inventory whose GPUs `--fence` should deny.
    fenced_inventory: watch::Sender<Arc<Inventory>>,
    events: UnboundedSender<Event>,
    /// They end when this is dropped.
    _background: JoinSet<()>,
}

impl GpuTracker {
    pub fn start(
        health: GpuHealth,
        nvml_events: Option<UnboundedReceiver<NvmlEvent>>,
        claim_files: Claims,
        fences: Fences,
        events: UnboundedSender<Event>,
    ) -> Self {
        let mut background = JoinSet::new();
        if let Some(mut nvml_events) = nvml_events {
            let ignored: Arc<[String]> = health.inventory().config().ignored_programs[..].into();
            let events = events.clone();
            background.spawn(async move {
                while let Some(event) = nvml_events.recv().await
                    && let Ok(event) = readings::with_process_owners(event, ignored.clone()).await
                {
                    events.send(Event::Gpu(event)).ok();
                }
            });
        }
        let fenced_inventory = watch::Sender::new(health.inventory().clone());
        if !fences.directories().is_empty() {
            background.spawn(fence::maintain(fences, fenced_inventory.subscribe()));
        }
        Self {
            health,
            claims: ClaimCache::default(),
            claim_files,
            periodic_scan: None,
            fenced_inventory,
            events,
            _background: background,
        }
    }

    /// The GPUs that cannot be granted, or shared further. No attempt of this agent holds `unheld`.
    pub fn withheld(&self, unheld: &[String]) -> BusyGpus {
        self.health.withheld(unheld, self.claims.claimed_among(unheld))
    }

    /// Begins a scan for claims on `gpus`, unless the last such scan is still under way.
    pub fn scan_claims(&mut self, gpus: Vec<String>) {
        if gpus.is_empty() || self.periodic_scan.as_ref().is_some_and(|scan| !scan.is_finished()) {
            return;
        }
        let scan = self.claims.begin_scan(gpus);
        let files = self.claim_files.clone();
        let events = self.events.clone();
        self.periodic_scan = Some(spawn_blocking(move || {
            events.send(Event::ClaimsScanned(scan.run(&files))).ok();
        }));
    }

    /// For startup only, so that the first registration names the GPUs that are claimed.
    pub fn scan_claims_blocking(&mut self, gpus: Vec<String>) {
        let finished = self.claims.begin_scan(gpus).run(&self.claim_files);
        self.claims.on_scan_finished(finished);
    }

    /// Call this when the inventory has changed.
    pub fn update_fence(&self) {
        self.fenced_inventory.send_replace(self.health.inventory().clone());
    }
}
