//! The list of commands, each of which has a file here.

pub mod agents;
pub mod audit;
pub mod backup;
pub mod daemons;
pub mod doctor;
mod dry_run;
pub mod events;
pub mod exec;
pub mod forward;
pub mod gpus;
pub mod hold;
pub mod images;
pub mod kill;
pub mod login;
pub mod logs;
pub mod manual;
pub mod migrate;
pub mod ps;
pub mod queues;
pub mod requeue;
pub mod reserve;
pub mod retry;
pub mod run;
pub mod show;
pub mod signal;
pub mod ssh;
pub mod submit;
pub mod token;
pub mod unfence;
pub mod update;
pub mod usage;
pub mod wait;

use std::path::PathBuf;

use clap::{CommandFactory, Parser};

use super::{attach::step::shepherd, client::MasterFlag, local, runtime::block_on};

const AFTER_HELP: &str = "For Slurm's commands, see `berth slurm --help`.\n\nWith the Debian package, the units are berth, berth-master and berth-agent, their \
                    flags are in /etc/default/berth, and the manual is in /usr/share/doc/berth.";

/// Share NVIDIA GPUs: a job waits its turn, and gets GPUs that no other job can open.
#[derive(Parser)]
#[command(name = "berth", version, defer = true, max_term_width = 100, after_long_help = AFTER_HELP)]
#[expect(clippy::large_enum_variant, reason = "a process has only one")]
pub enum Command {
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
    /// Wait for jobs or tasks
    Wait(wait::Args),
    /// Print the output of a job or a task
    Logs(logs::Args),
    /// Run a further command inside a task, or in every task of a job, under the same fence
    Exec(exec::Args),
    /// Reach a port on a task's host from this host's loopback
    Forward(forward::Args),
    /// Log in to a task with ssh
    Ssh(ssh::Args),
    /// Print the lines for ~/.ssh/config with which ssh, scp and editors reach 42.berth
    SshConfig(ssh::ConfigArgs),
    /// End jobs or tasks
    Kill(kill::Args),
    /// Change a job: give it more time, or another place in line
    Update(update::Args),
    /// Keep jobs from starting any more tasks
    Hold(hold::Args),
    /// Let held jobs start
    Release(hold::Args),
    /// Stop a job or a task as a preemption would, so that it starts again
    Requeue(requeue::Args),
    /// Run the tasks of a job that did not succeed again, as a new job; flags change it
    Retry(retry::Args),
    /// Send a signal to running tasks
    Signal(signal::Args),
    /// List, drain, resume or remove agents
    Agents(agents::Args),
    /// List queues or their users, or check or reload the queue file
    Queues(queues::Args),
    /// Keep hosts or GPUs for some users, or for maintenance
    Reserve(reserve::Args),
    /// List GPUs and who holds them, or quarantine one
    Gpus(gpus::Args),
    /// List or prune the images that agents keep
    Images(images::Args),
    /// Report GPU-hours, CPU-hours and waits, by user, queue or day
    Usage(usage::Args),
    /// Print who did what to a job, an agent, a token or the queues
    Audit(audit::Args),
    /// Save a consistent copy of a running master's store
    Backup(backup::Args),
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
    Executor { cgroups: Vec<PathBuf> },
    #[command(hide = true)]
    Nvml { request: String },
    #[command(hide = true)]
    Puller,
    #[command(hide = true)]
    Shepherd(MasterFlag),
    #[command(hide = true)]
    SshProxy(ssh::ProxyArgs),
    #[command(hide = true)]
    Janitor { state_dir: PathBuf, dev_root: PathBuf },
}

pub fn dispatch(command: Command) -> anyhow::Result<u8> {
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
        Command::Forward(args) => block_on(forward::run(args)),
        Command::Ssh(args) => block_on(ssh::run(args)),
        Command::SshConfig(args) => block_on(ssh::config(args)),
        Command::Images(args) => block_on(images::run(args)),
        Command::Kill(args) => block_on(kill::run(args)),
        Command::Update(args) => block_on(update::run(args)),
        Command::Hold(args) => block_on(hold::run(args, false)),
        Command::Release(args) => block_on(hold::run(args, true)),
        Command::Requeue(args) => block_on(requeue::run(args)),
        Command::Retry(args) => block_on(retry::run(args)),
        Command::Signal(args) => block_on(signal::run(args)),
        Command::Agents(args) => block_on(agents::run(args)),
        Command::Queues(args) => block_on(queues::run(args)),
        Command::Gpus(args) => block_on(gpus::run(args)),
        Command::Usage(args) => block_on(usage::run(args)),
        Command::Reserve(args) => block_on(reserve::run(args)),
        Command::Audit(args) => block_on(audit::run(args)),
        Command::Backup(args) => block_on(backup::run(args)),
        Command::Token(args) => block_on(token::run(args)),
        Command::Login(args) => block_on(login::login(args)),
        Command::Logout => login::logout(),
        Command::Migrate(args) => block_on(migrate::run(args)),
        Command::Doctor(args) => block_on(doctor::run(args)),
        Command::Unfence(args) => unfence::run(args),
        Command::Manual { dir } => manual::write(Command::command(), &dir),
        Command::Executor { cgroups } => Ok(crate::executor::serve(&cgroups).map(|()| 0)?),
        Command::Nvml { request } => Ok(crate::gpu::nvml::serve(&request).map(|()| 0)?),
        Command::Puller => Ok(crate::image::puller::serve().map(|()| 0)?),
        Command::Shepherd(master) => shepherd::serve(master),
        Command::SshProxy(args) => block_on(ssh::proxy(args)),
        Command::Janitor { state_dir, dev_root } => block_on(local::janitor(state_dir, dev_root)),
    }
}
