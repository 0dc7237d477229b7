//! A master and an agent in one process, for `berth up` and `berth run --local`. Each has its own
//! thread, and they still talk over the socket.

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;

use super::runtime::block_on;
use crate::{agent, master, os::descriptors};

pub struct CombinedDaemon {
    master: master::Server,
    agent: agent::Agent,
}

impl CombinedDaemon {
    /// Starts the agent first, so that a host that cannot run tasks never accepts a job.
    pub async fn start(master: &master::Config, agent: agent::Config) -> Result<Self> {
        descriptors::raise_limit()?;
        let agent = agent::Agent::start(agent).await?;
        Ok(Self { master: master::Server::start(master)?, agent })
    }

    /// Runs until `stop`, or until either daemon fails. The master stops after the agent.
    pub async fn run(
        self,
        stop: impl Future<Output = ()>,
        registered: oneshot::Sender<()>,
    ) -> Result<()> {
        // Each of these channels signals by the drop of its sender.
        let (agent_running, agent_ended) = oneshot::channel::<()>();
        let (master_running, master_ended) = oneshot::channel::<()>();
        let master_thread = std::thread::spawn(move || {
            let _running = master_running;
            let stop = async { drop(agent_ended.await) };
            block_on(async { Ok(self.master.run(stop).await?) })
        });
        let mut stop = Box::pin(async {
            tokio::select! {
                () = stop => {}
                _ = master_ended => {}
            }
        });
        let mut was_stopped = false;
        let record_stop = async {
            (&mut stop).await;
            was_stopped = true;
        };
        let mut agent_result = self.agent.run(record_stop, registered).await;
        if let Err(removed @ agent::RunError::Removed) = &agent_result {
            // The requeued jobs and any other agents still need their master.
            tracing::warn!("only the master runs on: {removed}");
            agent_result = Ok(());
            if !was_stopped {
                stop.await;
            }
        }
        drop(agent_running);
        master_thread.join().map_err(|_| anyhow!("the master crashed"))??;
        Ok(agent_result?)
    }
}
