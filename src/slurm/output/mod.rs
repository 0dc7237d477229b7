//! The ways in which Slurm's commands lay their output out.

pub mod format;
pub mod record;
pub mod table;
pub mod times;
