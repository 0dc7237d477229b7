//! One task from start to end. An executor runs outside the task's limits, and outlives the
//! agent that asked for it.

mod guests;
mod holds;
mod input;
mod outcome;
mod outlet;
mod output;
mod service;
mod spawner;
mod start;
mod supervisor;
mod updates;

use std::{
    io,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustix::thread::CapabilitySet;
use tokio::sync::mpsc;

use self::{
    guests::Guests, input::Input, outcome::Facts, output::Output, service::Service, spawner::Birth,
    start::Started, updates::Updates,
};
use crate::{
    containerizer::{self, Channel},
    model::{Kill, Reason, Usage},
    spool::{self, ExecutorConfig, OpenDir},
};

/// For the last output of `berth exec` to leave, once the task has ended.
const GUEST_PATIENCE: Duration = Duration::from_secs(2);

/// `homes` are the cgroups that executors belong in, if not the agent's.
pub fn serve(homes: &[PathBuf]) -> io::Result<()> {
    spawner::fork_on_demand(homes)?.map_or(Ok(()), run)
}

fn run(Birth { dir, listener, tether }: Birth) -> io::Result<()> {
    let mut brief = ExecutorConfig::read(&dir)?;
    // While the brief is there, an executor that dies has done nothing and is simply started again.
    fs_err::remove_file(dir.join(spool::EXECUTOR_CONFIG))?;
    // Nothing is started until this is on disk: an empty journal means "never ran".
    let updates = Updates::begin(&dir, &brief)?;
    let started = start::at_once(&mut brief);

    let leash = brief.ends_with_agent.then_some(&tether);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let done = runtime.block_on(attend(&dir, brief, listener, leash, updates, started));
    // A write to a hung `--output` file must not keep us.
    runtime.shutdown_background();
    // The kernel closes it, once we are past doing anything.
    std::mem::forget(tether);
    done
}

/// With a `leash`, the task ends when that closes.
async fn attend(
    dir: &Path,
    mut brief: ExecutorConfig,
    listener: UnixListener,
    leash: Option<&Channel>,
    updates: Updates,
    started: Option<Started>,
) -> io::Result<()> {
    let (updates, guests) = (Arc::new(updates), Arc::new(Guests::new()));
    let output = Arc::new(Output::new(OpenDir::open(dir)?, &brief));
    let ((input, plug), (kill, mut kills)) = (Input::new().await, mpsc::unbounded_channel());
    let service = Service {
        updates: updates.clone(),
        output: output.clone(),
        input,
        guests: guests.clone(),
        kill,
    };
    service.serve(listener).await?;

    let started = match started {
        Some(started) => Ok(started),
        None => pull_and_start(dir, &mut brief, &mut kills, leash).await,
    };
    let before = reaped_cpu_ms();
    // From here on we handle the task's bytes, and must not write past its user's quota.
    containerizer::keep_capabilities(
        CapabilitySet::KILL | CapabilitySet::DAC_OVERRIDE | CapabilitySet::SETUID,
    )?;
    let (state, outcome) = match started {
        Ok(Ok((container, _image))) => {
            guests.init.set(Channel(container.channel.0.try_clone()?)).ok();
            supervisor::supervise(&brief, container, plug, kills, leash, &updates, &output).await?
        }
        unstarted => {
            drop(plug);
            let (stopped_for, launch_failure) = match unstarted {
                Ok(started) => (None, started.err().map(|why| (why, None))),
                Err(reason) => (Some(reason), None),
            };
            outcome::judge(Facts { stopped_for, launch_failure, ..Facts::default() }, None)
        }
    };
    output.close();
    updates.set_usage(usage(&brief, before));
    if let Err(error) = brief.plan.cgroups.destroy() {
        // The agent tries again, and frees no GPU until it has succeeded.
        tracing::warn!("{error}");
    }
    updates.publish(state, outcome);
    tokio::time::timeout(GUEST_PATIENCE, guests.until_none()).await.ok();
    if let Some(errand) = brief.image.take()
        && let Err(error) = tokio::task::spawn_blocking(move || errand.config.cache.tidy()).await?
    {
        tracing::warn!("cannot tidy the cache of images: {error}");
    }
    // No agent will come for an attempt that is archived, or for that of a `run --local`.
    updates.until_safe_to_exit(|| leash.is_some() || !dir.exists()).await;
    Ok(())
}

/// The error is why the task was stopped meanwhile.
async fn pull_and_start(
    dir: &Path,
    brief: &mut ExecutorConfig,
    kills: &mut mpsc::UnboundedReceiver<Kill>,
    leash: Option<&Channel>,
) -> Result<Started, Reason> {
    let Some(errand) = &brief.image else { return Ok(start::launch(brief, None)) };
    let pulled = tokio::select! {
        biased;
        Some(kill) = kills.recv() => return Err(kill.reason),
        () = supervisor::until_closed(leash) => return Err(Reason::KilledByUser),
        pulled = start::pull(errand, dir) => pulled,
    };
    Ok(pulled.and_then(|held| start::launch(brief, Some(held))))
}

fn reaped_cpu_ms() -> Option<u64> {
    use nix::sys::{
        resource::{UsageWho, getrusage},
        time::TimeValLike,
    };
    let used = getrusage(UsageWho::RUSAGE_CHILDREN).ok()?;
    Some((used.user_time() + used.system_time()).num_milliseconds().unsigned_abs())
}

/// Init has reaped the task's processes, unless it was killed. `before` is what the puller used.
fn usage(brief: &ExecutorConfig, before: Option<u64>) -> Usage {
    let reaped = reaped_cpu_ms().zip(before).map(|(now, before)| now.saturating_sub(before));
    let cgroups = &brief.plan.cgroups;
    Usage {
        cpu_ms: cgroups.cpu_ms().or(reaped),
        peak_memory_bytes: cgroups.peak_memory_bytes(),
        ..Usage::default()
    }
}
