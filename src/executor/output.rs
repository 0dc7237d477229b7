//! Captures the task's output. The task waits only for a reader that holds it, or for its own
//! `--output` file.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    sync::watch,
    time::{Instant, sleep_until},
};
use uuid::Uuid;

use crate::{
    model::{Offsets, Stream},
    spool::{Brief, Pinned, SegmentWriter},
};

const BUFFER_BYTES: usize = 64 << 10;
/// How long an expected reader has to arrive.
const READER_PATIENCE: Duration = Duration::from_secs(10);

pub struct Output {
    dir: Pinned,
    cap: u64,
    reader_due: Instant,
    progress: watch::Sender<Progress>,
    holds: watch::Sender<Holds>,
    has_container_ended: watch::Sender<bool>,
    copy: OnceLock<Arc<File>>,
    copy_error: OnceLock<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub stored: Offsets,
    pub is_complete: bool,
}

struct Holds {
    expects_reader: bool,
    positions: BTreeMap<Uuid, Offsets>,
}

/// A reader's claim on what it has not read, from its first `move_to` until it is dropped.
pub struct Hold<'a> {
    id: Uuid,
    holds: &'a watch::Sender<Holds>,
}

impl Hold<'_> {
    pub fn move_to(&self, position: Offsets) {
        self.holds.send_modify(|holds| {
            holds.expects_reader = false;
            holds.positions.insert(self.id, position);
        });
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.holds.send_if_modified(|holds| holds.positions.remove(&self.id).is_some());
    }
}

impl Output {
    pub fn new(dir: Pinned, brief: &Brief) -> Self {
        let holds = Holds { expects_reader: brief.expects_reader, positions: BTreeMap::new() };
        Self {
            dir,
            cap: brief.output_cap,
            reader_due: Instant::now() + READER_PATIENCE,
            progress: watch::Sender::default(),
            holds: watch::Sender::new(holds),
            has_container_ended: watch::Sender::default(),
            copy: OnceLock::new(),
            copy_error: OnceLock::new(),
        }
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    pub fn hold(&self) -> Hold<'_> {
        Hold { id: Uuid::new_v4(), holds: &self.holds }
    }

    pub fn copy_to(&self, file: OwnedFd) {
        self.copy.get_or_init(|| Arc::new(file.into()));
    }

    pub fn copy_error(&self) -> Option<&String> {
        self.copy_error.get()
    }

    pub fn container_ended(&self) {
        self.has_container_ended.send_replace(true);
    }

    pub fn close(&self) {
        self.progress.send_modify(|progress| progress.is_complete = true);
    }

    /// Runs until the pipe is closed or, once the container has ended, emptied. A task can pass
    /// its pipe to a process outside, as `ssh` does to its control master, which then keeps it open.
    pub async fn capture(self: Arc<Self>, stream: Stream, pipe: OwnedFd) -> io::Result<()> {
        let mut pipe = pipe::Receiver::from_owned_fd(pipe)?;
        let mut writer = SegmentWriter::new(self.dir.path(), stream, self.cap);
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        loop {
            buffer.clear();
            tokio::select! {
                biased;
                () = self.until_container_ended() => break,
                read = pipe.read_buf(&mut buffer) => if read? == 0 { break },
            }
            self.keep(stream, &mut writer, &buffer).await;
        }
        let mut rest = vec![0; rustix::io::ioctl_fionread(&pipe)? as usize];
        if !rest.is_empty() {
            let length = rustix::io::read(&pipe, &mut rest)?;
            self.keep(stream, &mut writer, &rest[..length]).await;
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
                    () = self.until_read(stream, end) => writer.drop_surplus(),
                    // No more than a pipeful is left, and the GPUs should not wait for a reader.
                    () = self.until_container_ended() => break,
                }
            }
            let (now, later) = rest.split_at(rest.len().min(writer.room()));
            writer.write(now);
            rest = later;
            self.progress.send_modify(|progress| progress.stored[stream] = writer.offset());
        }
        self.copy(bytes).await;
    }

    async fn copy(&self, bytes: &[u8]) {
        let Some(file) = self.copy.get().cloned() else { return };
        let bytes = bytes.to_vec();
        // The user's file may be on a slow or hung server, and a kill must still get through.
        let written = tokio::task::spawn_blocking(move || file.as_ref().write_all(&bytes)).await;
        if let Ok(Err(error)) = written {
            self.copy_error.get_or_init(|| error.to_string());
        }
    }

    async fn until_read(&self, stream: Stream, end: u64) {
        let mut holds = self.holds.subscribe();
        tokio::select! {
            _ = holds.wait_for(|holds| !holds.expects_reader) => {}
            () = sleep_until(self.reader_due) => {}
        }
        holds.wait_for(|holds| holds.positions.values().all(|at| at[stream] >= end)).await.ok();
    }

    async fn until_container_ended(&self) {
        self.has_container_ended.subscribe().wait_for(|ended| *ended).await.ok();
    }
}
