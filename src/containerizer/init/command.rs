//! Starts the user's command. Init is that user by now, so every path here is opened with the
//! user's rights, which is also the only way that works on NFS with `root_squash`.

use std::{
    collections::BTreeMap,
    env,
    ffi::CString,
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::{AccessFlags, Pid, access},
};
use procfs_core::{
    FromRead,
    process::{Stat, StatFlags},
};

use super::terminal;
use crate::{
    containerizer::{Error, Plan, Report, Step, channel::Channel, error::Context, plan::Process},
    model::{OsText, Time},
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

/// Tells the executor what the launch is about to wait for.
pub fn begin(step: Step, channel: &Channel) -> Result<(), Error> {
    channel.send(&Report::Step(step), None).context(|| "reach the executor")
}

/// Changes to the working directory, opens the `--output` file, and completes the environment.
pub fn prepare(plan: &mut Plan, channel: &Channel) -> Result<(), Error> {
    let process = &mut plan.process;
    // This fails if the executor died before the parent-death signal was set, so nothing runs then.
    begin(Step::Workdir, channel)?;
    let workdir = &process.spec.workdir;
    env::set_current_dir(workdir.as_path()).context(|| format!("enter the directory {workdir}"))?;
    // For an image, `filesystem::build` has opened it before the host's files went out of sight.
    if plan.image.is_none() {
        let open = |path: &Path| Ok(File::options().append(true).create(true).open(path)?.into());
        send_output_files(process, channel, open, |dir| std::fs::create_dir_all(dir))?;
    }
    if let Some(scratch) = &plan.scratch
        && !has_usable_temp_dir(process, channel)?
    {
        process.replace_default("TMPDIR", scratch.display());
    }
    if let Some(limit) = process.spec.time_limit {
        process.set_variable("BERTH_DEADLINE", Time::now().plus(limit).0 / 1000);
    }
    begin(Step::Program, channel)
}

fn has_usable_temp_dir(process: &Process, channel: &Channel) -> Result<bool, Error> {
    let Some(dir) = process.variable("TMPDIR").map(Path::new) else { return Ok(false) };
    begin(Step::TempDir, channel)?;
    Ok(dir.is_dir() && access(dir, AccessFlags::W_OK | AccessFlags::X_OK).is_ok())
}

/// Opens the `--output` and `--error` files, if there are any, and passes their descriptors to the
/// executor. Their folders are made if they are missing.
pub fn send_output_files(
    process: &Process,
    channel: &Channel,
    open: impl Fn(&Path) -> io::Result<OwnedFd>,
    make_dirs: impl Fn(&Path) -> io::Result<()>,
) -> Result<(), Error> {
    let spec = &process.spec;
    for (path, report) in
        [(&spec.output_file, Report::OutputFile), (&spec.error_file, Report::ErrorFile)]
    {
        let Some(path) = path else { continue };
        begin(Step::OutputFile, channel)?;
        let opened = match (open(path.as_path()), path.as_path().parent()) {
            (Err(error), Some(dir)) if error.kind() == io::ErrorKind::NotFound => {
                make_dirs(dir).and_then(|()| open(path.as_path()))
            }
            (opened, _) => opened,
        };
        let sent = opened.and_then(|file| channel.send(&report, Some(file.as_fd())));
        sent.context(|| format!("open the output file {path}"))?;
    }
    Ok(())
}

/// Starts the task's own command. An idle task has none, and is reported as running at once.
pub fn start_task(
    process: &Process,
    pipes: [OwnedFd; 3],
    channel: &Channel,
) -> Result<Option<Pid>, NotStarted> {
    if !process.spec.is_idle {
        return start(process, Some(pipes), channel).map(Some);
    }
    channel.send(&Report::Running, None).context(|| "reach the executor")?;
    Ok(None)
}

/// Spawns the command and reports `Running`. With neither a terminal nor `pipes`, it makes new
/// pipes and passes their other ends to the executor.
pub fn start(
    process: &Process,
    pipes: Option<[OwnedFd; 3]>,
    channel: &Channel,
) -> Result<Pid, NotStarted> {
    let program = process.spec.command.first().ok_or_else(|| NotStarted {
        message: "there is no command to run".to_owned(),
        exit_code: None,
    })?;
    let stdio = match (process.spec.terminal, pipes) {
        (Some(size), _) => terminal::open(size, channel).context(|| "open a terminal")?,
        (None, Some(pipes)) => pipes,
        (None, None) => open_pipes(channel).context(|| "make pipes")?,
    };
    let spawned = spawn(process, stdio);
    let pid = spawned.map_err(|error| explain_spawn_error(error, program, process))?;
    if died_before_execve(pid).context(|| "see whether the command started")? {
        let message = match waitpid(pid, None).context(|| "see how the command ended")? {
            WaitStatus::Signaled(_, signal, _) => {
                format!("{program} was killed before it could start, by {signal}")
            }
            _ => format!("{program} ended before it could start"),
        };
        return Err(NotStarted { message, exit_code: None });
    }
    channel.send(&Report::Running, None).context(|| "reach the executor")?;
    Ok(pid)
}

fn spawn(Process { spec, .. }: &Process, stdio: [OwnedFd; 3]) -> io::Result<Pid> {
    let c_string = |text: &OsText| CString::new(&text.0[..]);
    // Of two entries with the same name, the later one counts.
    let by_name = spec.environment.iter().filter_map(|entry| Some((entry.as_variable()?.0, entry)));
    let environment: BTreeMap<_, _> = by_name.collect();
    let spawn = sys::Spawn {
        arguments: spec.command.iter().map(c_string).collect::<Result<_, _>>()?,
        environment: environment.into_values().map(c_string).collect::<Result<_, _>>()?,
        stdio,
        has_terminal: spec.terminal.is_some(),
        soft_limits: spec.soft_limits.iter().map(|(l, most)| (l.resource(), *most)).collect(),
    };
    spawn.run()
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
fn died_before_execve(pid: Pid) -> io::Result<bool> {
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
            let has_spaces = program.0.contains(&b' ');
            let help = if has_spaces { "; no shell reads it, so try `sh -c '...'`" } else { "" };
            (NOT_FOUND, format!("command not found in PATH{help}"))
        }
        io::ErrorKind::NotFound => (NOT_FOUND, error.to_string()),
        _ => (NOT_EXECUTABLE, error.to_string()),
    };
    NotStarted { message: format!("cannot run {program}: {cause}"), exit_code: Some(exit_code) }
}
