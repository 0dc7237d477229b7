//! Feeds a command's standard input, each byte once, however often it is sent.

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
pub struct Input(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    pipe: Option<pipe::Sender>,
    /// Kept open to the end, since closing it would hang up on the command.
    terminal: Option<OwnedFd>,
    offset: u64,
}

/// Input waits until this is used. If it is dropped, the command takes none.
pub struct Plug(OwnedMutexGuard<State>);

impl Plug {
    /// To a pipe, or to the far side of a terminal.
    pub fn connect(mut self, file: OwnedFd) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&file, true)?;
        self.0.terminal = isatty(&file).then(|| file.try_clone()).transpose()?;
        self.0.pipe = Some(pipe::Sender::from_owned_fd_unchecked(file)?);
        Ok(())
    }
}

impl Input {
    pub async fn new() -> (Self, Plug) {
        let state: Arc<Mutex<State>> = Arc::default();
        (Self(state.clone()), Plug(state.lock_owned().await))
    }

    /// Waits while the pipe is full. If cancelled, the offset still counts what was written.
    pub async fn feed(&self, chunk: pb::InputChunk) -> Result<pb::InputReceipt, Status> {
        let State { pipe, terminal, offset } = &mut *self.0.lock().await;
        if let Some((terminal, size)) = terminal.as_ref().zip(chunk.resize) {
            resize_terminal(terminal, size.into())?;
        }
        while let Some(open) = pipe {
            let given = offset.checked_sub(chunk.offset).ok_or_else(|| {
                Status::invalid_argument(format!("the input must go on at offset {offset}"))
            })?;
            let rest = chunk.data.get(given as usize..).unwrap_or_default();
            if rest.is_empty() {
                break;
            }
            match open.write(rest).await {
                Ok(written) => *offset += written as u64,
                // The command has closed its end.
                Err(_) => *pipe = None,
            }
        }
        if let Some(mut ended) = pipe.take_if(|_| chunk.last)
            && let Some(Ok(modes)) = terminal.as_ref().map(tcgetattr)
        {
            // The first may only end a line that has begun.
            ended.write_all(&[modes.special_codes[SpecialCodeIndex::VEOF]; 2]).await.ok();
        }
        Ok(pb::InputReceipt { offset: *offset, closed: pipe.is_none() })
    }
}
