//! The agent's handle on the NVML supervisor and its children.

use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use super::{
    NvmlEvent, Quarantined, SampleScope, Xid, events::DesiredState, supervisor::Supervisor,
};
use crate::gpu::Config;

/// Dropping it kills the children.
pub struct Monitor {
    desired: watch::Sender<DesiredState>,
    sample_requests: mpsc::UnboundedSender<SampleScope>,
    events: mpsc::UnboundedSender<NvmlEvent>,
    _task: JoinSet<Option<()>>,
}

impl Monitor {
    pub fn start(
        config: &Config,
        quarantined: Quarantined,
    ) -> (Self, mpsc::UnboundedReceiver<NvmlEvent>) {
        let desired = watch::Sender::new(DesiredState { quarantined, ..DesiredState::default() });
        let (sample_requests, requested_samples) = mpsc::unbounded_channel();
        let (events, receiver) = mpsc::unbounded_channel();
        let task =
            Supervisor::run(config.clone(), desired.subscribe(), requested_samples, events.clone());
        (Self { desired, sample_requests, events, _task: JoinSet::from_iter([task]) }, receiver)
    }

    /// Queues an XID again that was received before the agent was ready to handle it.
    pub fn requeue(&self, xid: Xid) {
        self.events.send(NvmlEvent::Xid(xid)).ok();
    }

    /// Asks for fresh readings of the open GPUs. They come as an event, unless the monitor is
    /// paused.
    pub fn request_sample(&self, scope: SampleScope) {
        self.sample_requests.send(scope).ok();
    }

    /// While paused, no child has the driver open. Resuming lists the GPUs again.
    pub fn set_paused(&self, is_paused: bool) {
        self.desired.send_modify(|desired| {
            desired.is_paused = is_paused;
            desired.pauses += u64::from(is_paused);
        });
    }

    /// Closes these GPUs, and reopens those that are no longer quarantined.
    pub fn set_quarantined(&self, gpus: Quarantined) {
        self.desired.send_modify(|desired| desired.quarantined = gpus);
    }
}
