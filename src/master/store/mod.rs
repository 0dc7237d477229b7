//! The master's store: one SQLite file, which is either the cluster itself or a copy of etcd's.
//!
//! Each row's `record` is JSON and is the truth. The other columns only serve queries.

mod database;
mod entry;
mod epoch;
mod error;
pub mod etcd;
mod files;
mod legacy;
mod outage;
mod paths;
mod queries;
mod rows;
mod schema;
mod snapshot;
mod sql;
mod upgrade;

pub use self::{
    database::Store,
    error::StoreError,
    files::{check_movable, move_to_etcd, store_path},
    queries::{JobDetail, JobFilter},
};

#[cfg(test)]
mod tests;
