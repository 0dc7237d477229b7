//! The attempts on this host, from launch to the removal of their output.
//!
//! `live_attempts` is on the event loop's thread, and hands the blocking work of the other files to its pools.

pub mod executor_exit;
mod hooked_launch;
pub mod launch;
pub mod live_attempts;
pub mod local_user;
mod output_share;
pub mod recovery;
pub mod retention;
mod self_test;
mod spawner_client;
pub mod teardown;
pub mod usage_meter;
