//! The master's store: one SQLite file, which is either the cluster itself or a copy of etcd's.
//!
//! Each row's `record` is JSON and is the truth. The other columns only serve queries.

mod begin_epoch;
mod choose_database;
mod database;
mod entry;
mod error;
pub mod etcd;
mod etcd_outage;
mod legacy;
mod paths;
mod queries;
mod rows;
mod schema;
mod snapshot;
mod sql;
mod upgrade;

pub use self::{
    choose_database::{check_movable, move_to_etcd, store_path},
    database::Store,
    entry::audit_key,
    error::StoreError,
    queries::{JobDetail, JobFilter},
};

#[cfg(test)]
mod tests;
