//! `berth run`.

use anyhow::{Result, bail};

use super::{dry_run, submit, wait};
use crate::{
    cli::{
        attach::{
            follow::{Follower, Narration},
            signals::Signals,
            stdin,
        },
        client::{Client, MasterFlag, persist},
        exit::{RUN_FAILED, usage_error},
        flags::{
            host::HostFlags,
            job::{JobArgs, Submission},
        },
        local,
        output::{
            lines::LineFlags,
            print::say,
            tty::{self, TerminalFlags},
        },
    },
    model::{GPUS, JobId, JobSpec, Target},
    rpc::pb,
    sys,
};

/// The grace period of a job that has lost its terminal. It is short, because a shell there ignores
/// SIGTERM, and would idle on its GPUs.
const TERMINAL_GRACE_MS: u64 = 2000;

#[derive(clap::Args)]
#[command(mut_group("host", |group| group.requires("local")))]
pub struct Args {
    #[command(flatten)]
    master: MasterFlag,
    /// Print neither the job's id nor its progress
    #[arg(short, long)]
    quiet: bool,
    /// Print whole lines, each behind its task's id
    #[arg(long, conflicts_with = "tty")]
    label: bool,
    /// Use no daemon: a master and an agent live for this one job. Needs root
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    terminal: TerminalFlags,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten, next_help_heading = "With --local")]
    host: HostFlags,
}

pub async fn run(args: Args) -> Result<u8> {
    let Submission { mut spec, is_dry_run } = args.job.submission("run")?;
    spec.task.expects_reader = true;
    spec.task.input_awaits_running = true;
    spec.task.takes_input = spec.task_count == 1 && stdin::may_have_data();
    if args.terminal.tty {
        if spec.task_count > 1 || spec.retries > 0 || spec.resumes > 0 {
            usage_error("run", "a job with a terminal has one task, and no retries");
        }
        spec.task.terminal = Some(tty::size());
        spec.task.takes_input = true;
        spec.requeue = false;
        spec.task.environment.insert(0, tty::term_variable());
    }
    let lines = LineFlags { label: args.label, timestamps: false };
    let mut run =
        Foreground { lines, is_quiet: args.quiet, is_local: args.local, first_signal: None };
    let start = async |client| match is_dry_run {
        true => dry_run::check(client, spec, false).await,
        false => run.submit_and_follow(client, spec).await,
    };
    let code = match args.local {
        true => local::with_own_daemons(args.host, start).await?,
        false => start(args.master.connect().await?).await?,
    };
    // A shell stops its loop or script at Ctrl-C only if the command has died of it.
    if run.first_signal == Some(libc::SIGINT as u8) && code != 0 && is_in_foreground() {
        sys::raise_default(nix::sys::signal::Signal::SIGINT)?;
    }
    Ok(code)
}

fn is_in_foreground() -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|terminal| nix::unistd::tcgetpgrp(terminal) == Ok(nix::unistd::getpgrp()))
}

struct Foreground {
    first_signal: Option<u8>,
    lines: LineFlags,
    is_quiet: bool,
    is_local: bool,
}

impl Foreground {
    async fn submit_and_follow(&mut self, client: Client, spec: JobSpec) -> Result<u8> {
        let takes_input = spec.task.takes_input;
        let has_terminal = spec.task.terminal.is_some();
        let has_image = spec.task.image.is_some();
        let prepared = submit::prepare(&client, spec).await?;
        // Signals are caught just before the job exists. So Ctrl-C interrupts the making of a
        // snapshot, and cannot leave the job running.
        let mut signals = Signals::new(self.is_local || has_terminal)?;
        let shows_slow_launches = !self.is_quiet;
        let pb::SubmitJobResponse { job, message, fits_no_agent, waiting, .. } =
            submit::send(&client, prepared).await?;
        if fits_no_agent && self.is_local {
            let help = if waiting.is_some_and(|waiting| waiting.resource == GPUS) {
                "\n  help: on a host without GPUs, try --simulate-gpus"
            } else {
                ""
            };
            bail!("{message}{help}");
        } else if fits_no_agent {
            say(format_args!("warning: job {job} will wait: {message}"));
        } else if !self.is_quiet && message.is_empty() {
            say(format_args!("berth: job {job}"));
        } else if !self.is_quiet {
            say(format_args!("berth: job {job}: {message}"));
        }
        let narration = match self.is_quiet {
            true => Narration::Errors,
            false => Narration::Progress { has_waited: !message.is_empty() },
        };
        let target = Target { job, index: None };
        let follower = Follower {
            hold: true,
            image_wait: has_image.then_some(message),
            lines: self.lines,
            narration,
            takes_input,
            has_terminal,
            shows_slow_launches,
            ..Follower::new(client.clone(), target)
        };
        let mut following = Box::pin(follower.until_end());

        let grace_ms = has_terminal.then_some(TERMINAL_GRACE_MS);
        let mut kills = 0;
        let end = loop {
            tokio::select! {
                end = &mut following => break end,
                number = signals.next() => {
                    // `timeout` and service managers signal a process, and then its whole group.
                    if kills > 0 && number != libc::SIGINT as u8 {
                        continue;
                    }
                    let first = *self.first_signal.get_or_insert(number);
                    kills += 1;
                    match kills {
                        1 if !self.is_quiet => say(format_args!("berth: killing job {job}; Ctrl-C again to skip its grace period")),
                        1 | 2 => {}
                        _ => {
                            say(format_args!("berth: not waiting any longer; see `berth show {job}`"));
                            return Ok(128 + first);
                        }
                    }
                    tokio::spawn(kill(client.clone(), job, (kills > 1).then_some(0).or(grace_ms)));
                }
            }
        };
        match end {
            Ok(end) => Ok(exit_code(&end, self.first_signal)),
            // This command's own output cannot be written, so nobody would see the job's.
            Err(error) if error.is::<std::io::Error>() => {
                let killed = async {
                    kill(client.clone(), job, grace_ms).await?;
                    wait::until_end(client, target).await
                };
                tokio::select! {
                    killed = killed => drop(killed?),
                    _ = signals.next() => {}
                }
                Err(error.context(format!("killed job {job}, since its output cannot be written")))
            }
            Err(error) if self.is_local => Err(error),
            Err(error) => {
                Err(error.context(format!("lost track of job {job}, which may still run")))
            }
        }
    }
}

async fn kill(client: Client, job: JobId, grace_ms: Option<u64>) -> Result<()> {
    let request = pb::KillJobRequest { job, index: None, grace_ms };
    persist(&client, |mut client| async move { client.kill_job(request).await }).await.map(drop)
}

fn exit_code(end: &pb::Event, own_signal: Option<u8>) -> u8 {
    let completed = pb::event::Change::JobState(pb::JobState::Completed.into());
    match (end.exit_code, end.signal, own_signal) {
        _ if end.change == Some(completed) => 0,
        (Some(code @ 1..=255), ..) => code as u8,
        (_, Some(signal @ 1..=127), _) => 128 + signal as u8,
        (.., Some(signal)) => 128 + signal,
        // It was told to stop and did so cleanly, but its work is not done.
        (Some(0), ..) => 128 + libc::SIGTERM as u8,
        _ => RUN_FAILED,
    }
}
