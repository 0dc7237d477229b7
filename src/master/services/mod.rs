//! The gRPC services of a master that leads.

mod agents;
mod clients;
mod context;
mod credentials;
mod estimates;
mod event_stream;
mod images;
mod job_changes;
mod job_queries;
pub mod job_views;
mod legacy_agents;
mod legacy_clients;
mod own_credentials;
mod pending_tunnels;
mod reply_stream;
mod submission;
mod tunnel;
mod usage;
pub mod views;

pub use context::Master;
use context::{Answer, Sender, no_such};
