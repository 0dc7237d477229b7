//! Berth: a containerizer and job queue for NVIDIA GPU hosts. `docs/architecture.md` is the map.

mod agent;
mod cli;
mod containerizer;
mod executor;
mod files;
mod gpu;
mod image;
mod master;
mod model;
mod os;
mod rpc;
mod scheduler;
#[cfg(test)]
mod simulation;
mod slurm;
mod spool;
mod sys;

/// Runs the `berth` command with this process's arguments. It is the only public item.
pub fn main() -> std::process::ExitCode {
    slurm::main().unwrap_or_else(cli::main)
}
