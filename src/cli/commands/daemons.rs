//! `berth master`, `berth agent` and `berth up`.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use crate::{
    agent,
    cli::{
        client::DEFAULT_SOCKET,
        combined_daemon::CombinedDaemon,
        exit::usage_error,
        flags::{
            agent::AgentFlags, master::MasterFlags, state_dir::StateFlag, values::TokenParser,
        },
    },
    master,
    os::descriptors,
    rpc::{Address, Token},
};

/// How long `berth up` waits for its agent to register before it tells systemd that it is ready.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Master {
    #[command(flatten)]
    state: StateFlag,
    #[command(flatten)]
    flags: MasterFlags,
}

#[derive(clap::Args)]
pub struct Agent {
    /// The master's socket, or HOST:PORT[,HOST:PORT...]
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_SOCKET)]
    master: Address,
    /// From `berth token create`, for the first contact with a master at HOST:PORT
    #[arg(long, value_name = "TOKEN", env = "BERTH_JOIN", hide_env_values = true, value_parser = TokenParser)]
    join: Option<Token>,
    /// Where this host's users and tasks reach a master at HOST:PORT, unless a master listens there
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    #[command(flatten)]
    state: StateFlag,
    #[command(flatten)]
    flags: AgentFlags,
}

// A flag that both daemons take may come twice, once from the settings of each.
#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Up {
    #[command(flatten)]
    state: StateFlag,
    #[command(flatten)]
    master: MasterFlags,
    #[command(flatten)]
    agent: AgentFlags,
}

pub async fn master(args: Master) -> Result<u8> {
    descriptors::raise_limit()?;
    let stop = stop_signal()?;
    let master = master::Server::start(&args.flags.config(args.state.state_dir))?;
    tell_systemd_ready();
    master.run(stop).await?;
    Ok(0)
}

pub async fn agent(args: Agent) -> Result<u8> {
    descriptors::raise_limit()?;
    if args.join.is_some() && matches!(args.master, Address::Socket(_)) {
        usage_error("agent", "--join needs --master HOST:PORT");
    }
    let socket = matches!(args.master, Address::Hosts(_)).then_some(args.socket);
    let config = args.flags.config(args.state.state_dir, args.master)?;
    let agent = agent::Agent::start(agent::Config { token: args.join, socket, ..config }).await?;
    let stop = stop_signal()?;
    // The agent is ready once it has recovered its tasks, whether or not a master answers.
    tell_systemd_ready();
    match agent.run(stop, oneshot::channel().0).await {
        // Exit with 0 under systemd, which would otherwise restart it to join as a new agent.
        Err(removed @ agent::RunError::Removed) if std::env::var_os("NOTIFY_SOCKET").is_some() => {
            tracing::warn!("{removed}")
        }
        stopped => stopped?,
    }
    Ok(0)
}

pub async fn up(args: Up) -> Result<u8> {
    let master = args.master.config(args.state.state_dir.clone());
    let agent = args.agent.config(args.state.state_dir, Address::Socket(master.socket.clone()))?;
    let daemon = CombinedDaemon::start(&master, agent).await?;
    let (registered, until_registered) = oneshot::channel();
    tokio::spawn(async {
        // Report readiness even if the agent is refused: the operator needs the master to fix that.
        tokio::time::timeout(REGISTRATION_TIMEOUT, until_registered).await.ok();
        tell_systemd_ready();
    });
    daemon.run(stop_signal()?, registered).await?;
    Ok(0)
}

fn tell_systemd_ready() {
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!("cannot tell systemd that we are ready: {error}");
    }
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping; tasks run on");
    })
}
