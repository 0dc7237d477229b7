//! The executor: the process that runs one attempt from its launch to its last update. It is
//! outside the task's limits, and outlives the agent that asked for it.

mod backpressure;
mod exec_process;
mod exec_sessions;
mod executor_service;
mod final_status;
mod grpc_server;
mod launch;
mod output_capture;
mod pipe_reader;
mod port_forwards;
mod rank;
mod rendezvous_port;
mod spawner;
mod status_updates;
mod stdin_writer;
mod steps;
mod supervisor;
mod task_service;
mod time_limit;
mod writable_layer;

use std::{
    io,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use rustix::thread::CapabilitySet;
use tokio::{
    sync::{mpsc, watch},
    task::{JoinSet, spawn_blocking},
};

use self::{
    executor_service::ExecutorHandlers,
    final_status::{LaunchFailure, Observations},
    launch::{LaunchResult, Launched},
    output_capture::OutputCapture,
    spawner::ForkedExecutor,
    status_updates::StatusUpdates,
    stdin_writer::StdinWriter,
    task_service::TaskHandlers,
};
use crate::{
    containerizer::{self, Channel, scratch::Scratch},
    model::{Kill, Outcome, Reason, Usage},
    spool::{self, ExecutorConfig, OpenDir},
};

/// How long each `berth exec` has to get its last output. It starts after the task's final update,
/// and so delays only the executor's exit.
const EXEC_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs the spawner, and an executor in each of its forks. `executor_cgroups` are the cgroups that
/// executors belong in, if those are not the agent's.
pub fn serve(executor_cgroups: &[PathBuf]) -> io::Result<()> {
    match spawner::fork_on_demand(executor_cgroups)? {
        Some(executor) => run(executor),
        None => Ok(()),
    }
}

fn run(ForkedExecutor { dir, listener, agent_channel }: ForkedExecutor) -> io::Result<()> {
    let mut config = ExecutorConfig::read(&dir)?;
    // If an executor dies while this file exists, it has done nothing, and the agent starts another.
    fs_err::remove_file(dir.join(spool::EXECUTOR_CONFIG))?;
    // Nothing is started until this is on disk, so an empty journal means that the task never ran.
    let updates = StatusUpdates::begin(&dir, &config)?;
    let _port = rendezvous_port::assign(&mut config);
    let launched = launch::without_pull(&mut config);

    let watched_agent = config.ends_with_agent.then_some(&agent_channel);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result =
        runtime.block_on(run_task(&dir, config, listener, watched_agent, updates, launched));
    if result.is_ok() {
        // The kernel frees everything faster than the destructors would.
        std::process::exit(0);
    }
    // A write to a hung `--output` file must not keep the executor from exiting.
    runtime.shutdown_background();
    // The agent takes its closing to mean that this process has exited, so the kernel closes it.
    std::mem::forget(agent_channel);
    result
}

/// With an `agent_channel`, the task is killed when that closes. `launched` is `None` if the image
/// has yet to be pulled.
async fn run_task(
    dir: &Path,
    mut config: ExecutorConfig,
    listener: UnixListener,
    agent_channel: Option<&Channel>,
    updates: StatusUpdates,
    launched: Option<LaunchResult>,
) -> io::Result<()> {
    let updates = Arc::new(updates);
    let output = Arc::new(OutputCapture::new(OpenDir::open(dir)?, &config));
    let (stdin, pending_stdin) = StdinWriter::new().await;
    let (kill_sender, mut kills) = mpsc::unbounded_channel();
    let for_clients = TaskHandlers::new(stdin);
    let (time_limit_sender, time_limit) = watch::channel(Duration::MAX);
    let for_agent = ExecutorHandlers {
        updates: updates.clone(),
        output: output.clone(),
        kills: kill_sender.clone(),
        time_limit: time_limit_sender,
        task: for_clients.clone(),
    };
    grpc_server::spawn(listener, for_agent, for_clients.clone())?;

    let launched = match launched {
        Some(launched) => Ok(launched),
        None => pull_and_launch(dir, &mut config, &mut kills, agent_channel).await,
    };
    let pull_cpu_ms = reaped_children_cpu_ms();
    // Without CAP_SYS_RESOURCE, writing the task's output cannot exceed its user's disk quota.
    containerizer::keep_capabilities(
        CapabilitySet::KILL
            | CapabilitySet::DAC_OVERRIDE
            | CapabilitySet::FOWNER
            | CapabilitySet::SETUID,
    )?;
    let mut scratch = None;
    let (state, outcome) = match launched {
        Ok(Ok(Launched { container, image_root, scratch: made })) => {
            scratch = made;
            // It is aborted when this is dropped.
            let mut layer_limit = JoinSet::new();
            if let Some((_, layer)) = &image_root {
                let max_bytes = config.max_writable_bytes;
                layer_limit.spawn(writable_layer::enforce_limit(
                    layer.path.clone(),
                    max_bytes,
                    kill_sender,
                ));
            }
            for_clients.init.set(Channel(container.channel.0.try_clone()?)).ok();
            supervisor::supervise(
                &config,
                container,
                pending_stdin,
                supervisor::Orders { kills, time_limit },
                agent_channel,
                &updates,
                &output,
            )
            .await?
        }
        Ok(Err(failure)) => {
            drop(pending_stdin);
            let launch_failure = Some(failure);
            final_status::decide(Observations { launch_failure, ..Default::default() }, None)
        }
        Err(reason) => {
            drop(pending_stdin);
            let stop_reason = Some(reason);
            final_status::decide(Observations { stop_reason, ..Default::default() }, None)
        }
    };
    output.close();
    updates.set_usage(measure_usage(&config, pull_cpu_ms, &outcome));
    if let Err(error) = config.plan.cgroups.destroy() {
        // The agent tries again, and frees no GPU until it has succeeded.
        tracing::warn!("{error}");
    }
    let was_ended_by_berth = final_status::why_ended_by_berth(&outcome).is_some();
    updates.publish(state, outcome);
    tokio::time::timeout(EXEC_DRAIN_TIMEOUT, for_clients.until_commands_ended()).await.ok();
    if let Some(pull) = config.image.take()
        && let Err(error) = spawn_blocking(move || pull.config.cache.collect_garbage()).await?
    {
        tracing::warn!("cannot tidy the cache of images: {error}");
    }
    // No agent will come for the attempt of a `run --local`, or for one that has been archived.
    updates.until_safe_to_exit(|| agent_channel.is_some() || !dir.exists()).await;
    // This comes last, so that the next task does not wait for the disk.
    if let Some(scratch) = scratch.and_then(Scratch::remove_if_empty) {
        // A task that was stopped had no chance to clean up. Any other has left its files on purpose.
        let finish = move || if was_ended_by_berth { scratch.remove() } else { scratch.keep() };
        if let Err(error) = spawn_blocking(finish).await? {
            tracing::warn!("cannot clean up the task's temporary folder: {error}");
        }
    }
    Ok(())
}

/// The error is the reason for which the task was stopped during the pull.
async fn pull_and_launch(
    dir: &Path,
    config: &mut ExecutorConfig,
    kills: &mut mpsc::UnboundedReceiver<Kill>,
    agent_channel: Option<&Channel>,
) -> Result<LaunchResult, Reason> {
    let Some(pull) = &config.image else { return Ok(launch::start_container(config, None)) };
    let pulled = tokio::select! {
        biased;
        Some(kill) = kills.recv() => return Err(kill.reason),
        () = supervisor::until_closed(agent_channel) => return Err(Reason::KilledByUser),
        pulled = launch::pull_image(pull, dir) => pulled,
    };
    Ok(pulled
        .map_err(LaunchFailure::new)
        .and_then(|image| launch::start_container(config, Some(image))))
}

fn reaped_children_cpu_ms() -> Option<u64> {
    let used = getrusage(UsageWho::RUSAGE_CHILDREN).ok()?;
    Some((used.user_time() + used.system_time()).num_milliseconds().unsigned_abs())
}

/// If no cgroup counts CPU time, the time of reaped children stands in, less that of the image's
/// pull. It includes the task's processes, which init has reaped unless it was killed.
fn measure_usage(config: &ExecutorConfig, pull_cpu_ms: Option<u64>, outcome: &Outcome) -> Usage {
    let reaped =
        reaped_children_cpu_ms().zip(pull_cpu_ms).map(|(total, pull)| total.saturating_sub(pull));
    let cgroups = &config.plan.cgroups;
    Usage {
        cpu_ms: cgroups.cpu_ms().or(reaped),
        peak_memory_bytes: peak_memory_bytes(cgroups.peak_memory_bytes(), outcome),
        ..Usage::default()
    }
}

/// The kernel's peak for a cgroup includes the file cache, and so is only an upper bound. This gives
/// the peak of the task's largest process. The agent's samples add what several had at once.
fn peak_memory_bytes(with_cache: Option<u64>, outcome: &Outcome) -> Option<u64> {
    // At the limit, the kernel has reclaimed all the cache that it could.
    if outcome.reason == Some(Reason::MemoryLimit) {
        return with_cache;
    }
    let largest_kib = getrusage(UsageWho::RUSAGE_CHILDREN).ok()?.max_rss().unsigned_abs();
    Some((largest_kib << 10).min(with_cache.unwrap_or(u64::MAX)))
}
