//! Helpers for the operating system: users, disks, directories, and this program itself.

pub mod accounts;
pub mod crash_point;
pub mod descriptors;
pub mod disk;
pub mod hook;
pub mod state_dir;
pub mod tcp_peer;
pub mod tcp_relay;

use std::{io, os::unix::process::CommandExt, process::Command};

/// The running binary. This path still works after an upgrade has replaced the file.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

/// A command that runs this same binary with a hidden subcommand.
pub fn own_program(subcommand: &str) -> Command {
    let mut command = Command::new(OWN_PROGRAM);
    command.arg0("berth").arg(subcommand);
    command
}

pub fn boot_id() -> io::Result<String> {
    Ok(fs_err::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// The same for two processes exactly if they have the same loopback.
pub fn network_id() -> io::Result<String> {
    Ok(format!("{}/{}", boot_id()?, fs_err::read_link("/proc/self/ns/net")?.display()))
}

/// Turns a "not found" error into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
