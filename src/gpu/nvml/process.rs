//! One NVML child: what it is asked, what it answers, and the pipes to it.

use std::{path::PathBuf, process::Stdio, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Split},
    process::{Child, ChildStdin, ChildStdout, Command},
};

use super::{
    DEFAULT_LIBRARY, Failure, Readings, SURVEY_TIMEOUT, Xid, library_folder::LibraryFolder,
};
use crate::{
    gpu::{Config, DetectedGpu, Roots, cards::Card, topology::Link},
    os,
};

/// The child's one argument.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub library: PathBuf,
    pub roots: Roots,
    pub job: Job,
    /// How long a probe waits for each GPU, if it must ask NVML which there are.
    pub patience: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Says whether a new process can use the driver, and which GPUs there are. It opens none, unless
    /// the driver's procfs is missing and `may_open_gpus` is set.
    Probe { may_open_gpus: bool },
    /// Opens that GPU alone, reports its XIDs, and reads it once for each line of input.
    Watch { minor: u32 },
    /// Opens those GPUs, and says how they are connected.
    Links { minors: Vec<u32> },
}

/// One line of the child's output.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Probed(Probe),
    Opened(Box<Opened>),
    Surveyed(Readings),
    Xid(Xid),
    Links(Links),
    /// The child's last line. A `Failure::Gpu` in it has index 0, since the child knows no other.
    Failed(Failure),
}

#[derive(Serialize, Deserialize)]
pub struct Probe {
    pub library_folder: Option<LibraryFolder>,
    pub driver_version: Option<String>,
    /// `None` if it would have had to open the GPUs to tell.
    pub cards: Option<Vec<Card>>,
    /// One for each GPU of which only the index is known.
    pub unidentified: Vec<Failure>,
}

#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub found: DetectedGpu,
    /// It is not in persistence mode, or was slow to open all the same.
    pub sleeps: bool,
    pub readings: Readings,
}

/// Pairs of minors.
pub type Links = Vec<(u32, u32, Link)>;

/// It is killed when this is dropped.
pub struct NvmlProcess {
    child: Child,
    input: ChildStdin,
    lines: Split<BufReader<ChildStdout>>,
}

impl NvmlProcess {
    pub fn spawn(config: &Config, job: Job) -> Result<Self, Failure> {
        let request = Request {
            library: config.nvml_lib.clone().unwrap_or_else(|| DEFAULT_LIBRARY.into()),
            roots: config.roots.clone(),
            job,
            patience: SURVEY_TIMEOUT.min(config.nvml_timeout / 2),
        };
        let spawned = serde_json::to_string(&request).map_err(Into::into).and_then(|request| {
            let mut command = Command::from(os::own_program("nvml"));
            command.args(["--", &request]).process_group(0);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()
        });
        let mut child = spawned.map_err(|error| {
            Failure::Driver(format!("cannot start the process that asks it: {error}"))
        })?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or_else(died)?;
        Ok(Self { child, input, lines: BufReader::new(output).split(b'\n') })
    }

    pub async fn ask_for_survey(&mut self) -> Result<(), Failure> {
        self.input.write_all(b"\n").await.map_err(|_| died())
    }

    /// Safe to cancel. `Report::Failed` comes as the error.
    pub async fn next_report(&mut self) -> Result<Report, Failure> {
        loop {
            let line = self.lines.next_segment().await.ok().flatten().ok_or_else(died)?;
            match serde_json::from_slice(&line) {
                Ok(Report::Failed(failure)) => return Err(failure),
                Ok(report) => return Ok(report),
                // The library may print too.
                Err(_) => {}
            }
        }
    }

    /// A child that is stuck in the kernel outlives SIGKILL. Whoever waits for this before starting
    /// the next leaves at most one such child.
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
