//! Reads the queue file again at each SIGHUP.

use std::{path::PathBuf, sync::Arc};

use tokio::{signal::unix::Signal, task::spawn_blocking};

use super::engine::{Core, Handle};
use crate::files;

pub async fn run(mut hangups: Signal, path: Option<PathBuf>, engine: Handle) {
    while hangups.recv().await.is_some() {
        let Some(path) = path.clone() else {
            tracing::info!("there is nothing to reload without --queues");
            continue;
        };
        match spawn_blocking(move || files::queues::load(&path)).await {
            Ok(Ok(queues)) => {
                let queues = Arc::new(queues);
                // It has taken effect even if the rest of its batch could not be stored.
                let apply = move |core: &mut Core| {
                    core.cluster.set_queues(queues);
                    Ok(())
                };
                engine.call(apply).await.ok();
                tracing::info!("reloaded the queues");
            }
            Ok(Err(error)) => tracing::error!("keeping the queues as they were: {error}"),
            Err(error) => tracing::error!("keeping the queues as they were: {error}"),
        }
    }
}
