//! Berth: a containerizer and job queue for NVIDIA GPU hosts. `docs/architecture.md` is the map.

mod accounts;
mod agent;
mod cli;
mod containerizer;
mod crash_point;
mod disk;
mod executor;
mod files;
mod gpu;
mod image;
mod master;
mod model;
mod rpc;
mod scheduler;
#[cfg(test)]
mod simulation;
mod spool;
mod state_dir;
mod sys;

fn main() -> std::process::ExitCode {
    cli::main()
}
