//! Spawns one NVML child, and talks to it over its standard input and output.

use std::{process::Stdio, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Split},
    process::{Child, ChildStdin, ChildStdout, Command},
};

use super::{
    Failure,
    failure::DEFAULT_LIBRARY,
    protocol::{Mode, Report, Request},
    timeouts::SAMPLE_TIMEOUT,
};
use crate::{gpu::Config, os};

/// Dropping it kills the child.
pub struct NvmlProcess {
    child: Child,
    input: ChildStdin,
    lines: Split<BufReader<ChildStdout>>,
}

impl NvmlProcess {
    pub fn spawn(config: &Config, mode: Mode) -> Result<Self, Failure> {
        let request = Request {
            library: config.nvml_lib.clone().unwrap_or_else(|| DEFAULT_LIBRARY.into()),
            roots: config.roots.clone(),
            mode,
            identify_timeout: SAMPLE_TIMEOUT.min(config.nvml_timeout / 2),
        };
        let spawned = serde_json::to_string(&request).map_err(Into::into).and_then(|request| {
            let mut command = Command::from(os::own_program("nvml"));
            command.args(["--", &request]).process_group(0);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()
        });
        let mut child = spawned.map_err(|error| {
            Failure::Driver(format!("cannot start the process that asks it: {error}"))
        })?;
        let input = child.stdin.take().ok_or_else(died)?;
        let output = child.stdout.take().ok_or_else(died)?;
        Ok(Self { child, input, lines: BufReader::new(output).split(b'\n') })
    }

    pub async fn request_sample(&mut self) -> Result<(), Failure> {
        self.input.write_all(b"\n").await.map_err(|_| died())
    }

    /// Returns the child's next report, and `Report::Failed` as an error. Cancel safe.
    pub async fn next_report(&mut self) -> Result<Report, Failure> {
        loop {
            let line = self.lines.next_segment().await.ok().flatten().ok_or_else(died)?;
            match serde_json::from_slice(&line) {
                Ok(Report::Failed(failure)) => return Err(failure),
                Ok(report) => return Ok(report),
                // Skip whatever NVML itself prints.
                Err(_) => {}
            }
        }
    }

    /// A child that is stuck in the kernel survives SIGKILL, and then this does not return. Waiting
    /// for it before starting the next child keeps stuck children from piling up.
    pub async fn kill_and_wait(mut self) {
        self.child.kill().await.ok();
    }
}

fn died() -> Failure {
    Failure::Driver("the process that asked it has died".into())
}

pub fn no_answer(timeout: Duration) -> Failure {
    Failure::Driver(format!("it has not answered for {timeout:?}"))
}
