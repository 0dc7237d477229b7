//! Runs `berth`, as a client or a master, in a temporary directory.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use serde_json::Value;
use tempfile::TempDir;

/// `berth WORDS`, for the master in `dir`. `words` is split at spaces.
pub fn berth(dir: &TempDir, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_berth"));
    command
        .args(words.split_whitespace())
        .current_dir(dir.path())
        .env("BERTH_MASTER", "master.sock");
    command
}

/// Runs the command, which must exit with `code` and have `message` in its standard error.
/// Returns its standard output.
#[track_caller]
pub fn assert_exits(command: &mut Command, code: i32, message: &str) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(code) && stderr.contains(message),
        "{}: {stderr}",
        output.status
    );
    String::from_utf8(output.stdout).unwrap()
}

/// A master with no agent. It is killed when dropped.
pub struct Master {
    pub dir: TempDir,
    child: Child,
}

impl Master {
    /// Returns once the master listens. Its state is in `dir/state`.
    pub fn start_in(dir: TempDir) -> Self {
        // By default, the ended jobs of a fixture would expire a year after it was made.
        let words = "master --state-dir state --socket master.sock --keep-jobs 36500d";
        let child = berth(&dir, words).stderr(Stdio::piped()).spawn().unwrap();
        let mut master = Self { dir, child };
        let mut log = BufReader::new(master.child.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("listening")));
        master
    }

    /// Runs `berth WORDS`, which must succeed, and returns its standard output.
    #[track_caller]
    pub fn succeeds(&self, words: &str) -> String {
        assert_exits(&mut berth(&self.dir, words), 0, "")
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.succeeds(words)).unwrap()
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
