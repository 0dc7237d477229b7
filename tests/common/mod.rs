//! Runs the binary in a directory of its own.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use serde_json::Value;
use tempfile::TempDir;

pub fn berth(dir: &TempDir, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_berth"));
    command
        .args(words.split_whitespace())
        .current_dir(dir.path())
        .env("BERTH_MASTER", "master.sock");
    command
}

/// Its standard output.
#[track_caller]
pub fn expect(command: &mut Command, code: i32, complaint: &str) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(code) && stderr.contains(complaint),
        "{}: {stderr}",
        output.status
    );
    String::from_utf8(output.stdout).unwrap()
}

pub struct Master {
    pub dir: TempDir,
    child: Child,
}

impl Master {
    pub fn start_in(dir: TempDir) -> Self {
        let child = berth(&dir, "master --state-dir state --socket master.sock")
            .stderr(Stdio::piped())
            .spawn();
        let mut master = Self { dir, child: child.unwrap() };
        let mut log = BufReader::new(master.child.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("listening")));
        master
    }

    #[track_caller]
    pub fn ask(&self, words: &str) -> String {
        expect(&mut berth(&self.dir, words), 0, "")
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ask(words)).unwrap()
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
