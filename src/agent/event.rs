//! What the links, the blocking pools and the background tasks tell the agent's event loop.

use std::collections::BTreeMap;

use tokio::sync::mpsc::UnboundedSender;

use super::{
    gpus::{claim_cache::FinishedScan, readings::GpuEvent},
    state_machine::{Completion, StartError},
    tasks::{executor_exit::ExecutorExit, launch::NewExecutor, usage_meter::CgroupUsage},
};
use crate::{
    model::{AttemptId, CachedImage, FetchId, MasterMessage, Update},
    rpc::pb,
};

pub enum Event {
    /// A session with the master has opened. Messages for it go into this channel.
    Connected(UnboundedSender<pb::AgentMessage>),
    Disconnected,
    /// The agent has no certificate and cannot get one, for this reason.
    CannotJoin(String),
    Master(MasterMessage),

    LaunchFinished(AttemptId, Result<NewExecutor, StartError>),
    /// An executor has sent an update.
    Update(Update),
    /// An executor's socket refuses connections.
    ExecutorGone(AttemptId),
    ExecutorExitInspected(AttemptId, ExecutorExit),
    TornDown(AttemptId),
    /// A health check, a prolog or an epilog has failed, for this reason.
    HookFailed(String),
    /// A result that only the state machine needs.
    Completed(Completion),
    /// The directories of these ended attempts have been removed.
    Expired(Vec<AttemptId>),

    FetchEnded(FetchId),
    ImageCacheListed(Vec<CachedImage>),

    Gpu(GpuEvent),
    ClaimsScanned(FinishedScan),
    /// For each attempt, also what it waits for.
    UsageRead(Vec<(AttemptId, CgroupUsage, Option<String>)>),
    /// The progress of each slow launch, such as the pull of its image.
    LaunchesRead(BTreeMap<AttemptId, String>),
}
