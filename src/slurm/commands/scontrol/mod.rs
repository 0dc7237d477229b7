//! `scontrol`: shows and changes jobs, nodes and partitions.

mod change;
mod command;
mod show;

pub use command::run;
