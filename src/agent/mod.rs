//! The agent: owns one host's GPUs, and starts an executor for each task that the master sends.
//!
//! One thread runs `event_loop`, which feeds `state_machine`, and the `links`. It also sends the
//! heartbeats and passes on kills, so it must never wait for a disk or a directory server. Work that
//! may do so runs on a `blocking_pool`, and its result comes back as an `event`.
//!
//! In `tasks/` and `gpus/`, each file's header says what it touches and on which thread.

mod blocking_pool;
mod config;
mod event;
mod event_loop;
mod gpus;
mod hooks;
mod image_cache;
mod image_fetches;
mod links;
mod orphan_cleanup;
mod real_host;
mod resources;
mod sampling;
mod startup;
pub mod state_machine;
mod storage;
mod tasks;

pub use self::{
    config::{Config, HookConfig},
    event_loop::{Agent, RunError},
    orphan_cleanup::clean_up_orphans,
};
