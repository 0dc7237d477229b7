//! A launch on a host that has hooks. The prolog runs once the GPUs are claimed, so that it never
//! touches those of another agent's task.

use std::sync::{Arc, atomic::AtomicBool};

use super::launch::{Launcher, NewExecutor};
use crate::{
    agent::{blocking_pool::BlockingPool, hooks::Hooks, state_machine::StartError},
    gpu::Inventory,
    model::Launch,
};

pub struct HookedLaunch {
    pub launcher: Arc<Launcher>,
    pub pool: BlockingPool,
    pub hooks: Arc<Hooks>,
    pub gpus: Vec<String>,
    pub inventory: Arc<Inventory>,
    pub is_cancelled: Arc<AtomicBool>,
}

impl HookedLaunch {
    /// After an error, nothing of the attempt is left.
    pub async fn run(self, launch: Launch) -> Result<NewExecutor, StartError> {
        let Self { launcher, pool, hooks, gpus, inventory, is_cancelled } = self;
        hooks.health().await.map_err(StartError::HostFault)?;
        let report = launch.report(gpus.clone());
        let own_launcher = launcher.clone();
        let prepare = move || Ok(own_launcher.prepare(&launch, &gpus, &inventory));
        let launched = async {
            let prepared = pool.run(prepare).await??;
            let started = match hooks.prolog(&report).await {
                Ok(()) => pool.run(move || Ok(prepared.start(&is_cancelled))).await?,
                Err(problem) => Err(StartError::HostFault(problem)),
            };
            // There will be no teardown, and the epilog may have to undo what the prolog did.
            if started.is_err() {
                hooks.epilog(&report).await;
            }
            started
        };
        let result = launched.await;
        if result.is_err() {
            let discard = move || {
                launcher.discard(report.id, &report.gpus);
                Ok(())
            };
            pool.run(discard).await?;
        }
        result
    }
}
