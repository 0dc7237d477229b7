//! Reads the queue file again at each SIGHUP.

use std::{path::PathBuf, sync::Arc};

use tokio::{signal::unix::Signal, sync::watch, task::spawn_blocking};

use super::leader_state::{LeaderState, Role};
use crate::{files, model::Queues};

/// Gives the new queues to the engine if this master leads, and keeps them in `latest` for its next
/// term.
pub async fn run(
    mut hangups: Signal,
    path: Option<PathBuf>,
    latest: watch::Sender<Arc<Queues>>,
    state: watch::Receiver<LeaderState>,
) {
    while hangups.recv().await.is_some() {
        let Some(path) = path.clone() else {
            tracing::info!("there is nothing to reload without --queues");
            continue;
        };
        match spawn_blocking(move || files::queues::load(&path)).await {
            Ok(Ok(queues)) => {
                let queues = Arc::new(queues);
                latest.send_replace(queues.clone());
                if let Role::Leading(leader) = &state.borrow().role {
                    leader.master.engine.post_work(move |core| core.cluster.set_queues(queues));
                }
                tracing::info!("reloaded the queues");
            }
            Ok(Err(error)) => tracing::error!("keeping the queues as they were: {error}"),
            Err(error) => tracing::error!("keeping the queues as they were: {error}"),
        }
    }
}
