//! Writes to a command's standard input. Chunks have offsets, so one that a client sends again
//! after a broken connection is written only once.

use std::{io, os::fd::OwnedFd, sync::Arc};

use rustix::termios::{SpecialCodeIndex, isatty, tcgetattr};
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    sync::{Mutex, OwnedMutexGuard},
};
use tonic::Status;

use crate::{containerizer::resize_terminal, rpc::pb};

#[derive(Clone)]
pub struct StdinWriter(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    pipe: Option<pipe::Sender>,
    /// Stays open after the input has ended, since closing it would send the command SIGHUP.
    terminal: Option<OwnedFd>,
    /// How many bytes the command has been given.
    offset: u64,
}

/// Holds back all writes until the command's input is connected. If this is dropped instead, the
/// command takes no input.
pub struct PendingStdin(OwnedMutexGuard<State>);

impl PendingStdin {
    /// `file` is a pipe, or the master side of a pseudoterminal.
    pub fn connect(mut self, file: OwnedFd) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&file, true)?;
        self.0.terminal = isatty(&file).then(|| file.try_clone()).transpose()?;
        self.0.pipe = Some(pipe::Sender::from_owned_fd_unchecked(file)?);
        Ok(())
    }
}

impl StdinWriter {
    pub async fn new() -> (Self, PendingStdin) {
        let state: Arc<Mutex<State>> = Arc::default();
        (Self(state.clone()), PendingStdin(state.lock_owned().await))
    }

    /// Waits while the pipe is full. If cancelled, the offset still counts what was written.
    pub async fn write(&self, chunk: pb::InputChunk) -> Result<pb::InputReceipt, Status> {
        let State { pipe, terminal, offset } = &mut *self.0.lock().await;
        if let Some((terminal, size)) = terminal.as_ref().zip(chunk.resize) {
            resize_terminal(terminal, size.into())?;
        }
        while let Some(open) = pipe {
            let already_written = offset.checked_sub(chunk.offset).ok_or_else(|| {
                Status::invalid_argument(format!("the input must go on at offset {offset}"))
            })?;
            let rest = chunk.data.get(already_written as usize..).unwrap_or_default();
            if rest.is_empty() {
                break;
            }
            match open.write(rest).await {
                Ok(written) => *offset += written as u64,
                // The command has closed its end.
                Err(_) => *pipe = None,
            }
        }
        if let Some(mut closing) = pipe.take_if(|_| chunk.last)
            && let Some(Ok(modes)) = terminal.as_ref().map(tcgetattr)
        {
            // A terminal's input ends with Ctrl-D. After half a line, the first one only flushes it.
            closing.write_all(&[modes.special_codes[SpecialCodeIndex::VEOF]; 2]).await.ok();
        }
        Ok(pb::InputReceipt { offset: *offset, closed: pipe.is_none() })
    }
}
