//! Captures the task's output. The task waits only for a reader that holds it, or for its own
//! `--output` file.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    sync::{Arc, OnceLock},
};

use nix::unistd::{Uid, setfsuid};
use tokio::sync::watch;

use super::{holds::Holds, outlet::Outlet};
use crate::{
    model::{Offsets, Stream},
    spool::{ExecutorConfig, OpenDir, SegmentWriter},
};

/// More than all the buffers between the agent and a client hold. What the agent has read may
/// yet be lost with a daemon, so this much of it is kept.
const IN_FLIGHT_BYTES: u64 = 8 << 20;

pub struct Output {
    pub holds: Holds,
    dir: OpenDir,
    cap: u64,
    progress: watch::Sender<Progress>,
    has_container_ended: watch::Sender<bool>,
    user: Uid,
    copy: watch::Sender<Option<Arc<File>>>,
    copy_error: OnceLock<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub stored: Offsets,
    pub is_complete: bool,
}

impl Output {
    pub fn new(dir: OpenDir, brief: &ExecutorConfig) -> Self {
        Self {
            holds: Holds::new(brief.expects_reader),
            dir,
            cap: brief.output_cap,
            progress: watch::Sender::default(),
            has_container_ended: watch::Sender::default(),
            user: Uid::from_raw(brief.plan.process.user.uid),
            copy: watch::Sender::default(),
            copy_error: OnceLock::new(),
        }
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    pub fn copy_to(&self, file: OwnedFd) {
        self.copy.send_replace(Some(Arc::new(file.into())));
    }

    pub fn copy_error(&self) -> Option<&String> {
        self.copy_error.get()
    }

    pub fn container_ended(&self) {
        self.has_container_ended.send_replace(true);
    }

    pub fn close(&self) {
        self.copy.send_replace(None);
        self.progress.send_modify(|progress| progress.is_complete = true);
    }

    pub async fn capture(self: Arc<Self>, stream: Stream, pipe: OwnedFd) -> io::Result<()> {
        let mut outlet = Outlet::new(pipe, self.has_container_ended.subscribe())?;
        let mut writer = SegmentWriter::new(self.dir.path(), stream, self.cap);
        while let Some(bytes) = outlet.read().await? {
            self.keep(stream, &mut writer, bytes).await;
        }
        writer.finish();
        Ok(())
    }

    async fn keep(&self, stream: Stream, writer: &mut SegmentWriter, bytes: &[u8]) {
        let mut rest = bytes;
        while !rest.is_empty() {
            while let Some(end) = writer.surplus() {
                tokio::select! {
                    biased;
                    () = self.holds.until_read(stream, end) => writer.retire_surplus(),
                    // No more than a pipeful is left, and the GPUs should not wait for a reader.
                    () = self.until_container_ended() => break,
                }
            }
            writer.delete_retired(self.holds.position(stream).saturating_sub(IN_FLIGHT_BYTES));
            let (now, later) = rest.split_at(rest.len().min(writer.room()));
            writer.write(now);
            rest = later;
            self.progress.send_modify(|progress| progress.stored[stream] = writer.offset());
        }
        self.copy(bytes).await;
    }

    async fn copy(&self, bytes: &[u8]) {
        let Some(file) = self.copy.borrow().clone() else { return };
        let (bytes, user) = (bytes.to_vec(), self.user);
        let write = move || {
            // For this thread alone, so that the write cannot use the blocks reserved for root.
            setfsuid(user);
            file.as_ref().write_all(&bytes)
        };
        // The user's file may be on a slow or hung server, and a kill must still get through.
        let written = tokio::task::spawn_blocking(write).await;
        if let Ok(Err(error)) = written {
            self.copy_error.get_or_init(|| error.to_string());
        }
    }

    async fn until_container_ended(&self) {
        self.has_container_ended.subscribe().wait_for(|ended| *ended).await.ok();
    }
}
