//! Reads what a command writes, from a pipe or from the master side of a pseudoterminal.

use std::{io, os::fd::OwnedFd};

use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use tokio::{io::AsyncReadExt, net::unix::pipe, sync::watch};

/// The kernel's default size of a pipe.
const BUFFER_BYTES: usize = 64 << 10;
/// The pipe and the buffer grow to this once a command has filled them, so that every step from
/// here to the client handles fewer and larger pieces.
const LARGE_BUFFER_BYTES: usize = 256 << 10;
/// The most that is read from a terminal after its command has ended, and more than it can hold.
/// A pipe reports how much it holds, but a terminal does not.
const TERMINAL_DRAIN_BYTES: u64 = 1 << 20;

pub struct PipeReader {
    pipe: pipe::Receiver,
    buffer: Vec<u8>,
    has_ended: watch::Receiver<bool>,
    /// How many bytes remain to be read. It is set once the command has ended.
    remaining: Option<u64>,
}

impl PipeReader {
    pub fn new(file: OwnedFd, has_ended: watch::Receiver<bool>) -> io::Result<Self> {
        ioctl_fionbio(&file, true)?;
        let pipe = pipe::Receiver::from_owned_fd_unchecked(file)?;
        Ok(Self { pipe, buffer: Vec::with_capacity(BUFFER_BYTES), has_ended, remaining: None })
    }

    /// `None` when the pipe is closed, or is drained after the command has ended. Waiting for it to
    /// close is not enough: `ssh`, for one, passes it to a control master that lives on.
    pub async fn read(&mut self) -> io::Result<Option<&[u8]>> {
        if self.buffer.len() == BUFFER_BYTES && self.buffer.capacity() < LARGE_BUFFER_BYTES {
            self.buffer = Vec::with_capacity(LARGE_BUFFER_BYTES);
            // This fails for a terminal, which then keeps its size.
            rustix::pipe::fcntl_setpipe_size(&self.pipe, LARGE_BUFFER_BYTES).ok();
        }
        self.buffer.clear();
        let read = match self.remaining {
            Some(remaining) => self.drain(remaining),
            None => tokio::select! {
                biased;
                _ = async { self.has_ended.wait_for(|ended| *ended).await.is_ok() } => {
                    let is_terminal = rustix::termios::isatty(&self.pipe);
                    let remaining =
                        if is_terminal { TERMINAL_DRAIN_BYTES } else { ioctl_fionread(&self.pipe)? };
                    self.drain(remaining)
                }
                read = self.pipe.read_buf(&mut self.buffer) => read,
            },
        };
        match read {
            // EIO is how a closed terminal reads, and EAGAIN how a drained one does.
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::IO | Errno::AGAIN)) =>
            {
                Ok(None)
            }
            read => Ok((read? > 0).then_some(&self.buffer[..])),
        }
    }

    fn drain(&mut self, remaining: u64) -> io::Result<usize> {
        self.buffer.resize(BUFFER_BYTES.min(remaining as usize), 0);
        let length = rustix::io::read(&self.pipe, &mut self.buffer[..])?;
        self.buffer.truncate(length);
        self.remaining = Some(remaining - length as u64);
        Ok(length)
    }
}
