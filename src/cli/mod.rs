//! The command line: flags in, text or JSON out.

pub mod attach;
pub mod client;
mod combined_daemon;
pub mod commands;
pub mod exit;
pub mod flags;
mod local;
pub mod master_revision;
pub mod output;
pub mod runtime;
mod saved_login;
mod snapshot;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

use self::{
    commands::{Command, dispatch},
    exit::{BROKEN_PIPE, RUN_FAILED},
    output::print::say,
};

pub fn main() -> ExitCode {
    exit::set_parser(Command::command);
    let command = Command::parse();
    let failure_code =
        if matches!(command, Command::Run(_) | Command::Exec(_)) { RUN_FAILED } else { 1 };
    let is_daemon = matches!(command, Command::Up(_) | Command::Master(_) | Command::Agent(_));
    start_logging(if is_daemon { Level::INFO } else { Level::WARN });
    ExitCode::from(match dispatch(command) {
        Ok(code) => code,
        Err(error) if is_broken_pipe(&error) => BROKEN_PIPE,
        Err(error) => {
            say(format_args!("error: {error:#}"));
            failure_code
        }
    })
}

fn start_logging(default: Level) {
    let level =
        std::env::var("BERTH_LOG").ok().and_then(|name| name.parse().ok()).unwrap_or(default);
    let filter =
        Targets::new().with_target(env!("CARGO_CRATE_NAME"), level).with_default(Level::WARN);
    let format = tracing_subscriber::fmt().with_max_level(Level::TRACE).with_target(false);
    format.with_writer(io::stderr).log_internal_errors(false).finish().with(filter).init();
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}
