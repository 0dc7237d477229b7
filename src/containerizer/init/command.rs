//! Starts the user's command. Init is that user by now, so every path here is opened with the
//! user's rights, which is also the only way that works on NFS with `root_squash`.

use std::{
    env,
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    process::Command,
};

use nix::unistd::Pid;
use procfs_core::{
    FromRead,
    process::{Stat, StatFlags},
};

use super::terminal;
use crate::{
    containerizer::{Error, Plan, Report, channel::Channel, error::Context, plan::Process},
    model::OsText,
    sys,
};

const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;

/// Why a command could not be started, with the exit code that a shell would give.
pub struct NotStarted {
    pub message: String,
    pub exit_code: Option<i32>,
}

impl NotStarted {
    pub fn report(self, channel: &Channel) -> io::Result<()> {
        // The message may quote a path that is longer than one packet of the channel.
        let message = self.message.chars().take(2000).collect();
        channel.send(&Report::LaunchFailed { message, exit_code: self.exit_code }, None)
    }
}

impl From<Error> for NotStarted {
    fn from(error: Error) -> Self {
        Self { message: error.to_string(), exit_code: None }
    }
}

/// Changes to the working directory. A task without an image also opens its `--output` file now.
pub fn enter_directory(Plan { process, image, .. }: &Plan, channel: &Channel) -> Result<(), Error> {
    let workdir = &process.spec.workdir;
    env::set_current_dir(workdir.as_path()).context(|| format!("enter the directory {workdir}"))?;
    match image {
        // `filesystem::build` has opened the output file, before the host's files went out of
        // sight.
        Some(_) => Ok(()),
        None => send_output_file(process, channel, |path| {
            Ok(File::options().append(true).create(true).open(path)?.into())
        }),
    }
}

/// Opens the `--output` file, if there is one, and passes its descriptor to the executor.
pub fn send_output_file(
    process: &Process,
    channel: &Channel,
    open: impl FnOnce(&Path) -> io::Result<OwnedFd>,
) -> Result<(), Error> {
    let Some(path) = &process.spec.output_file else { return Ok(()) };
    let sent =
        open(path.as_path()).and_then(|file| channel.send(&Report::OutputFile, Some(file.as_fd())));
    sent.context(|| format!("open the output file {path}"))
}

/// Spawns the command and reports `Running`. With neither a terminal nor `pipes`, it makes new
/// pipes and passes their other ends to the executor.
pub fn start(
    process: &Process,
    pipes: Option<[OwnedFd; 3]>,
    channel: &Channel,
) -> Result<Pid, NotStarted> {
    let (program, arguments) = process.spec.command.split_first().ok_or_else(|| NotStarted {
        message: "there is no command to run".to_owned(),
        exit_code: None,
    })?;
    let [stdin, stdout, stderr] = match (process.spec.terminal, pipes) {
        (Some(size), _) => terminal::open(size, channel).context(|| "open a terminal")?,
        (None, Some(pipes)) => pipes,
        (None, None) => open_pipes(channel).context(|| "make pipes")?,
    };
    let mut command = Command::new(program);
    command.args(arguments).stdin(stdin).stdout(stdout).stderr(stderr);
    command.env_clear().envs(process.spec.environment.iter().filter_map(OsText::as_variable));
    // `spawn` returns when its close-on-exec pipe closes, with the error if `execve` failed.
    let spawned = sys::start_clean(&mut command, process.spec.terminal.is_some()).spawn();
    let mut child = spawned.map_err(|error| explain_spawn_error(error, program, process))?;
    let pid = child.id();
    if died_before_execve(pid).context(|| "see whether the command started")? {
        let end = child.wait().context(|| "see how the command ended")?;
        let message = format!("{program} was killed before it could start, by {end}");
        return Err(NotStarted { message, exit_code: None });
    }
    channel.send(&Report::Running, None).context(|| "reach the executor")?;
    Ok(Pid::from_raw(pid as i32))
}

fn open_pipes(channel: &Channel) -> io::Result<[OwnedFd; 3]> {
    let (stdin, stdin_writer) = io::pipe()?;
    let (stdout_reader, stdout) = io::pipe()?;
    let (stderr_reader, stderr) = io::pipe()?;
    for executor_end in [stdin_writer.as_fd(), stdout_reader.as_fd(), stderr_reader.as_fd()] {
        channel.send(&Report::Pipe, Some(executor_end))?;
    }
    Ok([stdin.into(), stdout.into(), stderr.into()])
}

/// `spawn` also succeeds if the child is killed before `execve`, as under a tiny memory limit.
fn died_before_execve(pid: u32) -> io::Result<bool> {
    let stat = Stat::from_file(format!("/proc/{pid}/stat")).map_err(io::Error::other)?;
    Ok(StatFlags::from_bits_retain(stat.flags)
        .contains(StatFlags::PF_FORKNOEXEC | StatFlags::PF_EXITING))
}

fn explain_spawn_error(error: io::Error, program: &OsText, process: &Process) -> NotStarted {
    let is_searched_for = !program.0.contains(&b'/');
    let exists = match process.variable("PATH").filter(|_| is_searched_for) {
        Some(path) => env::split_paths(path).any(|dir| dir.join(program.as_path()).is_file()),
        None => program.as_path().exists(),
    };
    let (exit_code, cause) = match error.kind() {
        io::ErrorKind::NotFound if exists => (
            NOT_EXECUTABLE,
            "its interpreter does not exist; check its #! line, also for a CR".into(),
        ),
        // A directory in PATH that the user cannot enter turns "not found" into "denied".
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied if is_searched_for && !exists => {
            (NOT_FOUND, "command not found in PATH".into())
        }
        io::ErrorKind::NotFound => (NOT_FOUND, error.to_string()),
        _ => (NOT_EXECUTABLE, error.to_string()),
    };
    NotStarted { message: format!("cannot run {program}: {cause}"), exit_code: Some(exit_code) }
}
