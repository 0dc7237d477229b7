//! The command line: flags in, text or JSON out.

mod attach;
mod client;
mod combined_daemon;
mod commands;
mod exit;
mod flags;
mod local;
mod output;
mod runtime;
mod saved_login;

use std::{io, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

use self::{
    commands::{
        agents, daemons, doctor, events, exec, gpus, images, kill, login, logs, manual, migrate,
        ps, queues, run, show, submit, token, unfence, usage, wait,
    },
    exit::{BROKEN_PIPE, RUN_FAILED},
    output::print::say,
    runtime::block_on,
};

const AFTER_HELP: &str = "With the Debian package, the units are berth, berth-master and berth-agent, their \
                    flags are in /etc/default/berth, and the manual is in /usr/share/doc/berth.";

/// Share NVIDIA GPUs: a job waits its turn, and gets GPUs that no other job can open.
#[derive(Parser)]
#[command(name = "berth", version, defer = true, max_term_width = 100, after_long_help = AFTER_HELP)]
enum Command {
    /// Run a master and an agent on this host
    Up(daemons::Up),
    /// Run a master: it keeps jobs and schedules them
    Master(daemons::Master),
    /// Run an agent: it owns this host's GPUs and runs tasks
    Agent(daemons::Agent),
    /// Run a job, pass its output through, and exit with its code
    Run(run::Args),
    /// Queue a job and print its id
    Submit(submit::Args),
    /// List jobs
    Ps(ps::Args),
    /// Show a job, its tasks and their history
    Show(show::Args),
    /// Print every change of state, in order
    Events(events::Args),
    /// Wait for a job or a task
    Wait(wait::Args),
    /// Print the output of a job or a task
    Logs(logs::Args),
    /// Run a further command inside a task, under the same fence
    Exec(exec::Args),
    /// End jobs or tasks
    Kill(kill::Args),
    /// List, drain, resume or remove agents
    Agents(agents::Args),
    /// List queues, with what each is guaranteed and uses
    Queues(queues::Args),
    /// List GPUs and who holds them
    Gpus(gpus::Args),
    /// List or prune the images that agents keep
    Images(images::Args),
    /// Show GPU-hours, granted and busy, by user and queue
    Usage(usage::Args),
    /// Create, list or revoke the tokens with which agents and users of other hosts come in
    Token(token::Args),
    /// Use a master on another host from now on
    Login(login::Args),
    /// Forget that login
    Logout,
    /// Move a stopped master's cluster from SQLite to etcd
    Migrate(migrate::Args),
    /// Check this host, prove the fence with a real task, and say how to mend what fails
    Doctor(doctor::Args),
    /// Lift what an agent's --fence denies, until that agent next starts
    Unfence(unfence::Args),
    // The rest are for the packaging script, and for child processes that Berth starts itself.
    #[command(hide = true)]
    Manual { dir: PathBuf },
    #[command(hide = true)]
    Executor { homes: Vec<PathBuf> },
    #[command(hide = true)]
    Nvml { errand: String },
    #[command(hide = true)]
    Puller,
    #[command(hide = true)]
    Janitor { state_dir: PathBuf, dev_root: PathBuf },
}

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

fn dispatch(command: Command) -> anyhow::Result<u8> {
    match command {
        Command::Up(args) => block_on(daemons::up(args)),
        Command::Master(args) => block_on(daemons::master(args)),
        Command::Agent(args) => block_on(daemons::agent(args)),
        Command::Run(args) => block_on(run::run(args)),
        Command::Submit(args) => block_on(submit::run(args)),
        Command::Ps(args) => block_on(ps::run(args)),
        Command::Show(args) => block_on(show::run(args)),
        Command::Events(args) => block_on(events::run(args)),
        Command::Wait(args) => block_on(wait::run(args)),
        Command::Logs(args) => block_on(logs::run(args)),
        Command::Exec(args) => block_on(exec::run(args)),
        Command::Images(args) => block_on(images::run(args)),
        Command::Kill(args) => block_on(kill::run(args)),
        Command::Agents(args) => block_on(agents::run(args)),
        Command::Queues(args) => block_on(queues::run(args)),
        Command::Gpus(args) => block_on(gpus::run(args)),
        Command::Usage(args) => block_on(usage::run(args)),
        Command::Token(args) => block_on(token::run(args)),
        Command::Login(args) => block_on(login::login(args)),
        Command::Logout => login::logout(),
        Command::Migrate(args) => block_on(migrate::run(args)),
        Command::Doctor(args) => block_on(doctor::run(args)),
        Command::Unfence(args) => unfence::run(args),
        Command::Manual { dir } => manual::write(Command::command(), &dir),
        Command::Executor { homes } => Ok(crate::executor::serve(&homes).map(|()| 0)?),
        Command::Nvml { errand } => Ok(crate::gpu::nvml::serve(&errand).map(|()| 0)?),
        Command::Puller => Ok(crate::image::puller::serve().map(|()| 0)?),
        Command::Janitor { state_dir, dev_root } => block_on(local::janitor(state_dir, dev_root)),
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}
