//! The agent's handle on the NVML children.

use std::collections::BTreeMap;

use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use super::{Failure, Listing, Readings, Xid, supervisor::Supervisor};
use crate::gpu::Config;

/// The GPUs that no child may have open: the UUID of each, and its PCI address.
pub type Quarantined = BTreeMap<String, Option<String>>;

pub enum NvmlEvent {
    /// Comes at every change, and ends what `Down` began.
    Listed(Listing),
    /// A new process cannot use the driver. The GPUs that are open are still surveyed.
    Down(Failure),
    Surveyed(Readings),
    Xid(Xid),
}

#[derive(Clone, Default)]
pub(super) struct Orders {
    pub is_paused: bool,
    /// Counted, so that even the shortest pause closes the driver.
    pub pauses: u64,
    pub quarantined: Quarantined,
}

/// The children end when this is dropped.
pub struct Monitor {
    orders: watch::Sender<Orders>,
    surveys: watch::Sender<()>,
    news: mpsc::UnboundedSender<NvmlEvent>,
    _task: JoinSet<Option<()>>,
}

impl Monitor {
    pub fn start(
        config: &Config,
        quarantined: Quarantined,
    ) -> (Self, mpsc::UnboundedReceiver<NvmlEvent>) {
        let orders = watch::Sender::new(Orders { quarantined, ..Orders::default() });
        let surveys = watch::Sender::default();
        let (news, receiver) = mpsc::unbounded_channel();
        let task =
            Supervisor::run(config.clone(), orders.subscribe(), surveys.subscribe(), news.clone());
        (Self { orders, surveys, news, _task: JoinSet::from_iter([task]) }, receiver)
    }

    /// For one that was taken from the news before anything could act on it.
    pub fn put_back(&self, xid: Xid) {
        self.news.send(NvmlEvent::Xid(xid)).ok();
    }

    /// It is answered by `Surveyed`, unless the monitor is paused.
    pub fn survey(&self) {
        self.surveys.send_replace(());
    }

    /// While paused, no process has the driver open. Going on lists the GPUs anew.
    pub fn set_paused(&self, is_paused: bool) {
        self.orders.send_modify(|orders| {
            orders.is_paused = is_paused;
            orders.pauses += u64::from(is_paused);
        });
    }

    /// Closes these GPUs, and opens those that are no longer among them.
    pub fn set_quarantined(&self, gpus: Quarantined) {
        self.orders.send_modify(|orders| orders.quarantined = gpus);
    }
}
