//! `srun`: runs a step in the job that it is called from, or else in a job of its own.

mod command;
mod placement;
mod starts;

pub use command::run;
