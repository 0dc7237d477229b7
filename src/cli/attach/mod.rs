//! Attaches this process to a task: its standard streams, its terminal and its signals.

pub mod exec;
pub mod follow;
mod launch_progress;
mod legacy_master;
pub mod output_reader;
pub mod signals;
pub mod stdin;
pub mod step;
pub mod tunnel;
