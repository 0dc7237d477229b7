//! Stores the task's output in its attempt's directory, and copies it to its `--output` and
//! `--error` files. The task's writes block only for backpressure from a client, or for those files.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use nix::unistd::{Uid, setfsuid};
use tokio::{sync::watch, time::timeout};

use super::{backpressure::Backpressure, pipe_reader::PipeReader};
use crate::{
    model::{LastLines, Offsets, Stream, Time},
    spool::{self, ExecutorConfig, OpenDir, SegmentWriter},
};

/// This much output is kept behind the slowest reader's position, since what the agent has sent is
/// lost if a daemon dies. It is more than all the buffers between agent and client hold.
const IN_FLIGHT_BYTES: u64 = 8 << 20;
/// A task that its reader has held back for this long says so.
const BLOCKED_NOTICE_DELAY: Duration = Duration::from_secs(2);

pub struct OutputCapture {
    pub backpressure: Backpressure,
    dir: OpenDir,
    /// How many bytes of each stream are stored.
    cap: u64,
    progress: watch::Sender<Progress>,
    has_container_ended: watch::Sender<bool>,
    user: Uid,
    /// Each stream's `--output` or `--error` file.
    files: watch::Sender<[Option<Arc<File>>; 2]>,
    /// The last bytes of each stream. They are kept here since a full disk may be why the task fails.
    tails: watch::Sender<[Vec<u8>; 2]>,
    output_file_error: OnceLock<String>,
    /// Whether the last write to the file of standard error has left a line unfinished.
    is_in_mid_line: AtomicBool,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub stored: Offsets,
    pub is_complete: bool,
}

impl OutputCapture {
    pub fn new(dir: OpenDir, config: &ExecutorConfig) -> Self {
        Self {
            backpressure: Backpressure::new(config.spec().expects_reader),
            dir,
            cap: config.output_cap,
            progress: watch::Sender::default(),
            has_container_ended: watch::Sender::default(),
            user: Uid::from_raw(config.plan.process.user.uid),
            files: watch::Sender::default(),
            tails: watch::Sender::default(),
            output_file_error: OnceLock::new(),
            is_in_mid_line: AtomicBool::new(false),
        }
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    pub fn set_file(&self, streams: &[Stream], file: Option<OwnedFd>) {
        let file = file.map(|file| Arc::new(File::from(file)));
        for &stream in streams {
            self.files.send_modify(|files| files[stream as usize] = file.clone());
        }
    }

    pub fn last_lines(&self) -> Option<Box<LastLines>> {
        let [stdout, stderr] = &*self.tails.borrow();
        LastLines::of(stdout, stderr)
    }

    pub fn output_file_error(&self) -> Option<&String> {
        self.output_file_error.get()
    }

    pub fn on_container_ended(&self) {
        self.has_container_ended.send_replace(true);
    }

    pub fn close(&self) {
        self.files.send_replace([None, None]);
        self.progress.send_modify(|progress| progress.is_complete = true);
    }

    pub async fn capture(self: Arc<Self>, stream: Stream, pipe: OwnedFd) -> io::Result<()> {
        let mut reader = PipeReader::new(pipe, self.has_container_ended.subscribe())?;
        let mut writer = SegmentWriter::new(self.dir.path(), stream, self.cap);
        while let Some(bytes) = reader.read().await? {
            self.store(stream, &mut writer, bytes).await;
        }
        writer.finish();
        Ok(())
    }

    async fn store(&self, stream: Stream, writer: &mut SegmentWriter, bytes: &[u8]) {
        let time = Time::now();
        let mut rest = bytes;
        while !rest.is_empty() {
            while let Some(end) = writer.surplus_segment_end() {
                tokio::select! {
                    biased;
                    () = self.until_read(stream, end) => writer.retire_surplus_segment(),
                    // At most one pipe's worth is left, and the GPUs should not wait for a reader.
                    () = self.until_container_ended() => break,
                }
            }
            writer.delete_retired(
                self.backpressure.slowest_position(stream).saturating_sub(IN_FLIGHT_BYTES),
            );
            let (fitting, overflow) = rest.split_at(rest.len().min(writer.room_in_segment()));
            writer.write(fitting, time);
            rest = overflow;
            self.progress.send_modify(|progress| progress.stored[stream] = writer.offset());
        }
        self.tails.send_modify(|tails| {
            let tail = &mut tails[stream as usize];
            tail.extend(&bytes[bytes.len().saturating_sub(LastLines::MAX_BYTES)..]);
            tail.drain(..tail.len().saturating_sub(LastLines::MAX_BYTES));
        });
        self.write_to_file(stream, bytes).await;
    }

    async fn until_read(&self, stream: Stream, end: u64) {
        let mut read = pin!(self.backpressure.until_read(stream, end));
        if timeout(BLOCKED_NOTICE_DELAY, &mut read).await.is_err() {
            self.set_wait(Some(
                "its output is blocked until its `berth run` reads on; is that suspended?",
            ));
            read.await;
            self.set_wait(None);
        }
    }

    /// Tells the agent what the task waits for. That is only a notice, so errors are ignored.
    pub fn set_wait(&self, wait: Option<&str>) {
        let file = self.dir.path().join(spool::PROGRESS);
        match wait {
            Some(wait) => std::fs::write(file, wait).ok(),
            None => std::fs::remove_file(file).ok(),
        };
    }

    /// Adds a line of Berth's own to the file that standard error goes to, if there is one.
    pub async fn write_last_line(&self, text: &str) {
        let line_break = if self.is_in_mid_line.load(Relaxed) { "\n" } else { "" };
        self.write_to_file(Stream::Stderr, format!("{line_break}berth: {text}\n").as_bytes()).await;
    }

    async fn write_to_file(&self, stream: Stream, bytes: &[u8]) {
        let files = self.files.borrow().clone();
        let Some(file) = files[stream as usize].clone() else { return };
        if files[Stream::Stderr as usize].as_ref().is_some_and(|errors| Arc::ptr_eq(errors, &file))
        {
            self.is_in_mid_line.store(!bytes.ends_with(b"\n"), Relaxed);
        }
        let bytes = bytes.to_vec();
        let user = self.user;
        let write = move || {
            // This changes only this thread, so that the write cannot use the blocks reserved for root.
            setfsuid(user);
            file.as_ref().write_all(&bytes)
        };
        // The user's file may be on a slow or hung server, and a kill must still get through.
        let written = tokio::task::spawn_blocking(write).await;
        if let Ok(Err(error)) = written {
            self.output_file_error.get_or_init(|| error.to_string());
        }
    }

    async fn until_container_ended(&self) {
        self.has_container_ended.subscribe().wait_for(|ended| *ended).await.ok();
    }
}
