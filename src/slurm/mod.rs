//! Slurm's commands, as translations to Berth's own calls. Nothing else depends on this folder.
//!
//! A batch job is an allocation with one task to a host. Task 0 runs `berth slurm batch`, which sets
//! Slurm's variables and becomes the script. `srun` starts a step, whose ranks begin as
//! `berth slurm rank`.

mod allocation;
mod array;
mod batch_command;
mod commands;
mod dispatch;
mod file_pattern;
mod getopt;
mod header;
mod hostlist;
mod interactive;
mod job_id;
mod job_list;
mod job_options;
mod job_row;
mod layout;
mod mail;
mod node;
mod output;
mod slots;
mod submission;
mod translation;
mod values;
mod variables;

pub use dispatch::main;
