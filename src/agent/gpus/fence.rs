//! Keeps `--fence` in force as the fenced cgroups are made anew, and as GPUs come and go.
//!
//! A background task, with one blocking job at a time. It touches device nodes and those cgroups.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, task::spawn_blocking, time::sleep};

use crate::{containerizer::Fences, gpu::Inventory};

/// A service gets a new cgroup each time that it starts, and that is unfenced for up to this long.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn maintain(mut fences: Fences, mut inventory: watch::Receiver<Arc<Inventory>>) {
    loop {
        let new_inventory = tokio::select! {
            Ok(()) = inventory.changed() => Some(inventory.borrow_and_update().clone()),
            () = sleep(RENEWAL_INTERVAL) => None,
        };
        let job = spawn_blocking(move || {
            if let Some(inventory) = new_inventory {
                if let Err(error) = deny_gpus(&mut fences, &inventory) {
                    tracing::error!("cannot bring the fence up to date: {error}");
                }
            } else if let Err(error) = fences.renew() {
                tracing::error!("{error}");
            }
            fences
        });
        let Ok(returned) = job.await else { return };
        fences = returned;
    }
}

fn deny_gpus(fences: &mut Fences, inventory: &Inventory) -> anyhow::Result<()> {
    Ok(fences.set_denied_gpus(&inventory.nodes_to_fence()?)?)
}
