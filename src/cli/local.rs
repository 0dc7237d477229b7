//! `berth run --local`: a master and an agent that live for one job, and leave nothing behind.

use std::{
    fs::Permissions,
    io,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::Stdio,
};

use anyhow::{Context, Result};
use tokio::sync::oneshot;

use super::{
    client::{Client, MasterFlag},
    combined_daemon::CombinedDaemon,
    flags::{agent::AgentFlags, host::HostFlags},
};
use crate::{agent, master, model::units::MAX_DURATION, os, rpc::Address, spool::OpenDir};

/// Starts a master and an agent in a temporary directory, and runs `job` as their client.
pub async fn with_own_daemons<T>(
    host: HostFlags,
    job: impl AsyncFnOnce(Client) -> Result<T>,
) -> Result<T> {
    agent::Agent::check_privileges()?;
    let state = tempfile::Builder::new()
        .prefix("berth-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir();
    let state = state.context("cannot make a temporary directory")?;
    let mut janitor = os::own_program("janitor")
        .arg("--")
        .args([state.path(), &host.dev_root()])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    let result = run_in(state.path().to_owned(), host, job).await;
    let removed = state.close();
    janitor.kill()?;
    janitor.wait()?;
    let value = result?;
    removed?;
    Ok(value)
}

async fn run_in<T>(
    state_dir: PathBuf,
    host: HostFlags,
    job: impl AsyncFnOnce(Client) -> Result<T>,
) -> Result<T> {
    // TMPDIR may be too long for a socket's address, so the path goes through an open descriptor.
    let open_dir = OpenDir::open(&state_dir)?;
    let socket = open_dir.path().join("master.sock");
    let master = master::Config {
        state_dir: state_dir.clone(),
        socket: socket.clone(),
        listen: None,
        trusts_agents: false,
        http: None,
        idle_after: MAX_DURATION,
        certificate_lifetime: MAX_DURATION,
        etcd: None,
        agent_timeout: MAX_DURATION,
        gang_patience: MAX_DURATION,
        keep_jobs: MAX_DURATION,
        keep_environments: std::time::Duration::ZERO,
        queue_file: None,
        notify_hook: None,
        reloads_on_hangup: false,
    };
    let name = Some("localhost".to_owned());
    let flags = AgentFlags {
        name,
        resources: None,
        feature: Vec::new(),
        master_user: 0,
        advertise: None,
        fence: Vec::new(),
        max_output: None,
        xid: Vec::new(),
        sample_interval: std::time::Duration::from_secs(5),
        keep_output: MAX_DURATION,
        hooks: Default::default(),
        host,
    };
    let agent = agent::Config {
        tasks_end_with_agent: true,
        ..flags.config(state_dir, Address::Socket(socket.clone()))?
    };

    let (job_running, job_ended) = oneshot::channel::<()>();
    let (registered, until_registered) = oneshot::channel();
    let daemon = CombinedDaemon::start(&master, agent).await?;
    let mut daemon = Box::pin(daemon.run(async { drop(job_ended.await) }, registered));
    let run_job = async {
        until_registered.await?;
        job(MasterFlag { master: Some(Address::Socket(socket)) }.connect().await?).await
    };
    let result = tokio::select! {
        biased;
        stopped = &mut daemon => return Err(stopped.err().context("the local agent has stopped")?),
        result = run_job => result,
    };
    drop(job_running);
    daemon.await.and(result)
}

/// The child process that cleans up if `berth run --local` is killed. Its standard input closes
/// when its parent dies. A parent that exits normally cleans up itself, and kills it first.
pub async fn janitor(state_dir: PathBuf, dev_root: PathBuf) -> Result<u8> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    agent::clean_up_orphans(&state_dir, &dev_root).await?;
    fs_err::remove_dir_all(state_dir)?;
    Ok(0)
}
