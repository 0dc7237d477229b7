//! A master and an agent in one process. They still talk over the socket.

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;

use super::block_on;
use crate::{agent, master, os::allow_many_open_files};

pub struct Both {
    master: master::Server,
    agent: agent::Agent,
}

impl Both {
    /// The agent comes first, so that a host that cannot run tasks never accepts a job.
    pub async fn start(master: &master::Config, agent: agent::Config) -> Result<Self> {
        allow_many_open_files()?;
        let agent = agent::Agent::start(agent).await?;
        Ok(Self { master: master::Server::start(master)?, agent })
    }

    /// Until `stop`, or until either fails.
    pub async fn run(
        self,
        stop: impl Future<Output = ()>,
        registered: oneshot::Sender<()>,
    ) -> Result<()> {
        let ((agent_lives, agent_ended), (master_lives, master_ended)) =
            (oneshot::channel::<()>(), oneshot::channel::<()>());
        let master = std::thread::spawn(move || {
            let _lives = master_lives;
            block_on(async { Ok(self.master.run(async { drop(agent_ended.await) }).await?) })
        });
        let stop = async {
            tokio::select! {
                () = stop => {}
                _ = master_ended => {}
            }
        };
        let mut stop = Box::pin(stop);
        let mut has_stopped = false;
        let stopping = async {
            (&mut stop).await;
            has_stopped = true;
        };
        let mut agent = self.agent.run(stopping, registered).await;
        if let Err(removed @ agent::RunError::Removed) = &agent {
            // The requeued jobs and any other agents still need their master.
            tracing::warn!("only the master runs on: {removed}");
            agent = Ok(());
            if !has_stopped {
                stop.await;
            }
        }
        drop(agent_lives);
        master.join().map_err(|_| anyhow!("the master crashed"))??;
        Ok(agent?)
    }
}
