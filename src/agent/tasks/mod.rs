//! The attempts on this host, from launch to the removal of their output.
//!
//! `runner` is on the event loop's thread, and hands the blocking work of the other files to its pools.

pub mod executor_exit;
pub mod launch;
pub mod recovery;
pub mod retention;
pub mod runner;
mod spawner;
pub mod teardown;
pub mod usage_meter;
