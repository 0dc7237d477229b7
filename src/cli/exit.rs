//! The exit codes of Berth's own failures, and the exit after wrong usage.

use std::{fmt::Display, sync::OnceLock};

use clap::error::ErrorKind;

use crate::rpc::pb;

/// Berth itself failed or refused. `run` and `exec` leave the lower codes to the task.
pub const RUN_FAILED: u8 = 125;
/// What a shell reports for a command that SIGPIPE has killed.
pub const BROKEN_PIPE: u8 = 128 + libc::SIGPIPE as u8;

/// The code that a shell would give for a command of `berth exec`.
pub fn code_of_command(end: &pb::ExecEnd) -> u8 {
    let code = end.exit_code.or(end.signal.map(|signal| signal.saturating_add(128)));
    code.and_then(|code| code.try_into().ok()).unwrap_or(RUN_FAILED)
}

/// Builds the parser of the whole command line. `main` supplies it, because it is made of the
/// commands that call [`usage_error`].
static PARSER: OnceLock<fn() -> clap::Command> = OnceLock::new();

pub fn set_parser(build: fn() -> clap::Command) {
    PARSER.get_or_init(|| build);
}

/// Reports wrong usage that the parser cannot detect, in the parser's format, and exits with 2.
pub fn usage_error(subcommand: &str, message: impl Display) -> ! {
    let mut parser = PARSER.get().map_or_else(|| clap::Command::new("berth"), |build| build());
    parser.build();
    let found = parser.find_subcommand(subcommand).cloned();
    found.unwrap_or(parser).error(ErrorKind::ValueValidation, message).exit()
}
