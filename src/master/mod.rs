//! The master: keeps jobs, schedules them, and serves clients and agents.

mod access;
mod certificate_authority;
pub mod cluster;
mod config;
mod election;
mod engine;
mod error;
mod http;
mod leader_session;
mod leader_state;
mod listener;
mod migrate;
mod notifier;
mod queue_file;
mod server;
mod services;
mod store;

pub use self::{
    config::Config, migrate::migrate_to_etcd, server::Server, store::etcd::Config as EtcdConfig,
};
