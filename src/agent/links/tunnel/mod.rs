//! The agent's part of a tunnel. It serves output and images itself, and passes calls to
//! `TaskService` on to the attempt's executor.

mod accept;
mod legacy_executor;
mod legacy_master;
mod output;
mod services;

pub use self::{accept::accept, legacy_master::Relay, services::Services};
