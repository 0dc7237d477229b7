//! The gRPC services of a master that leads.

mod agent_changes;
mod agents;
mod audit;
pub mod backup;
mod clients;
mod context;
mod credentials;
pub mod estimates;
mod event_stream;
mod images;
mod job_changes;
mod job_queries;
pub mod job_views;
mod legacy_agents;
mod legacy_clients;
mod own_credentials;
mod pending_tunnels;
mod queues;
mod reply_stream;
pub mod reservations;
mod submission;
mod tunnel;
pub mod usage;
pub mod views;

pub use context::Master;
use context::{Answer, Sender, no_such};
