//! One task from start to end. An executor is `berth` started again by the agent, outside the
//! task's limits, and it outlives that agent.

mod holds;
mod input;
mod outcome;
mod output;
mod service;
mod supervisor;
mod updates;

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::net::UnixListener},
    path::Path,
    sync::Arc,
};

use nix::sys::signal::{SigSet, Signal};
use rustix::thread::CapabilitySet;
use tokio::sync::mpsc;

use self::{input::Input, output::Output, service::Service, updates::Updates};
use crate::{
    accounts,
    containerizer::{self, Container},
    model::{Outcome, Reason, TaskState, Usage, User},
    spool::{self, Brief, Pinned},
    sys,
};

/// Standard input is the listening socket, so that the agent can connect before we are ready.
pub fn run(dir: &Path) -> io::Result<()> {
    sys::close_inherited_descriptors()?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    nix::sys::prctl::set_name(c"berth-executor")?;
    // `pkill berth` is meant for the daemons. A task is ended by `berth kill`.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;

    let mut brief = Brief::read(dir)?;
    containerizer::join_executors(&brief.homes)?;
    // While the brief is there, an executor that dies has done nothing and is simply started again.
    fs_err::remove_file(dir.join(spool::BRIEF))?;
    // Nothing is started until this is on disk: an empty journal means "never ran".
    let updates = Updates::begin(dir, &brief)?;
    let launched = launch(&mut brief);
    // From here on we handle the task's bytes, and must not write past its user's quota.
    containerizer::keep_capabilities(
        CapabilitySet::KILL | CapabilitySet::DAC_OVERRIDE | CapabilitySet::SETUID,
    )?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let done = runtime.block_on(attend(dir, &brief, listener, updates, launched));
    // A write to a hung `--output` file must not keep us.
    runtime.shutdown_background();
    done
}

fn launch(brief: &mut Brief) -> Result<Container, String> {
    let user = &mut brief.plan.process.user;
    if brief.checks_user {
        // A group's number may mean another group here, so only this host's own are given.
        let own =
            accounts::find(&user.name, Some(user.uid)).map_err(|e| format!("this host {e}"))?;
        *user =
            User { gid: if own.groups.contains(&user.gid) { user.gid } else { own.gid }, ..own };
    }
    containerizer::launch(&brief.plan).map_err(|error| error.to_string())
}

async fn attend(
    dir: &Path,
    brief: &Brief,
    listener: UnixListener,
    updates: Updates,
    mut launched: Result<Container, String>,
) -> io::Result<()> {
    let updates = Arc::new(updates);
    let output = Arc::new(Output::new(Pinned::open(dir)?, brief));
    let input = Input::new(launched.as_mut().ok().and_then(|container| container.stdin.take()))?;
    let (kill, kills) = mpsc::unbounded_channel();
    Service { updates: updates.clone(), output: output.clone(), input, kill }
        .serve(listener)
        .await?;

    let (state, outcome) = match launched {
        Ok(container) => supervisor::supervise(brief, container, kills, &updates, &output).await?,
        Err(error) => (TaskState::Failed, Outcome::because(Reason::LaunchFailed, error)),
    };
    output.close();
    updates.set_usage(usage(brief));
    if let Err(error) = brief.plan.cgroups.destroy() {
        // The agent tries again, and frees no GPU until it has succeeded.
        tracing::warn!("{error}");
    }
    updates.publish(state, outcome);
    // No agent will come for an attempt that is archived, or for that of a `run --local`.
    updates.until_safe_to_exit(|| brief.ends_with.is_some() || !dir.exists()).await;
    Ok(())
}

/// Init was our only child, and has reaped the rest unless it was killed.
fn usage(brief: &Brief) -> Usage {
    use nix::sys::{
        resource::{UsageWho, getrusage},
        time::TimeValLike,
    };
    let reaped = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
    let reaped = reaped
        .map(|used| (used.user_time() + used.system_time()).num_milliseconds().unsigned_abs());
    let cgroups = &brief.plan.cgroups;
    Usage {
        cpu_ms: cgroups.cpu_ms().or(reaped),
        peak_memory_bytes: cgroups.peak_memory_bytes(),
        ..Usage::default()
    }
}
