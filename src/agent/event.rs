//! What background tasks tell the agent's main loop.

use tokio::sync::mpsc::UnboundedSender;

use crate::{
    model::{AttemptId, MasterMessage, Update},
    rpc::pb,
};

pub enum Event {
    Connected(UnboundedSender<pb::AgentMessage>),
    Disconnected,
    CannotJoin(String),
    Master(MasterMessage),
    Update(Update),
    ExecutorGone(AttemptId),
    TornDown(AttemptId),
}
