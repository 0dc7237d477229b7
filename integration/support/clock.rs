//! Steps the wall clock of chosen daemons, through libfaketime. The host's clock is left alone.

use std::{fs, process::Command};

use super::Sandbox;

pub const LIBRARY: &str = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1";

impl Sandbox {
    /// Makes the command's wall clock follow `set_clock`.
    pub fn with_own_clock(&self, mut command: Command) -> Command {
        if !self.path("clock").exists() {
            self.set_clock("+0");
            // The library leaves files there when its process is killed.
            self.mount_tmpfs("/dev/shm", "mode=1777");
        }
        command.env("LD_PRELOAD", LIBRARY).env("FAKETIME_TIMESTAMP_FILE", self.path("clock"));
        command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        command.env("NO_FAKE_STAT", "1");
        command
    }

    /// `offset` is from the true time, as in `-1h` or `+2y`.
    pub fn set_clock(&self, offset: &str) {
        self.write("clock.new", offset);
        fs::rename(self.path("clock.new"), self.path("clock")).unwrap();
    }
}
