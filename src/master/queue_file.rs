//! The queue file as it was last read, and its reload by SIGHUP or `berth queues reload`.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::{
    sync::{Mutex, watch},
    task::spawn_blocking,
};

use crate::{
    files::{self, yaml::FileError},
    model::Queues,
};

/// It outlives a term as leader, so that a standby's reload counts once that leads.
pub struct QueueFile {
    /// Locked during a reload, so that an older read cannot replace a newer one.
    path: Mutex<Option<PathBuf>>,
    queues: watch::Sender<Arc<Queues>>,
    reload_error: watch::Sender<Option<String>>,
}

impl QueueFile {
    pub fn load(path: Option<PathBuf>) -> Result<Self, FileError> {
        let queues = path.as_deref().map(read).transpose()?.unwrap_or_default();
        Ok(Self {
            path: Mutex::new(path),
            queues: watch::Sender::new(Arc::new(queues)),
            reload_error: watch::Sender::default(),
        })
    }

    pub fn queues(&self) -> Arc<Queues> {
        self.queues.borrow().clone()
    }

    /// Set from a reload that fails until one succeeds.
    pub fn reload_error(&self) -> Option<String> {
        self.reload_error.borrow().clone()
    }

    /// After an error the queues are as they were.
    pub async fn reload(&self) -> Result<(), String> {
        let locked = self.path.lock().await;
        let path = locked.clone().ok_or("there is nothing to reload without --queues")?;
        let loaded = spawn_blocking(move || read(&path).map_err(|e| e.to_string()));
        let loaded = loaded.await.unwrap_or_else(|error| Err(error.to_string()));
        self.reload_error.send_replace(loaded.as_ref().err().cloned());
        self.queues.send_replace(Arc::new(loaded?));
        Ok(())
    }
}

fn read(path: &Path) -> Result<Queues, FileError> {
    let queues = files::queues::load(path)?;
    for warning in queues.warnings(std::iter::empty()) {
        tracing::warn!("{warning}");
    }
    Ok(queues)
}
