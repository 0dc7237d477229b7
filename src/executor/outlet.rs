//! Our end of what a command writes to: a pipe, or the far side of its terminal.

use std::{io, os::fd::OwnedFd};

use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use tokio::{io::AsyncReadExt, net::unix::pipe, sync::watch};

/// What a new pipe holds.
const BUFFER_BYTES: usize = 64 << 10;
/// For a command that fills that: every step from here to a reader then runs less often.
const FLOOD_BYTES: usize = 256 << 10;
/// More than a terminal holds. It does not say how much it has.
const TERMINAL_BYTES: u64 = 1 << 20;

pub struct Outlet {
    pipe: pipe::Receiver,
    buffer: Vec<u8>,
    has_ended: watch::Receiver<bool>,
    /// Once the command has ended: how much more is read.
    left: Option<u64>,
}

impl Outlet {
    pub fn new(file: OwnedFd, has_ended: watch::Receiver<bool>) -> io::Result<Self> {
        ioctl_fionbio(&file, true)?;
        let pipe = pipe::Receiver::from_owned_fd_unchecked(file)?;
        Ok(Self { pipe, buffer: Vec::with_capacity(BUFFER_BYTES), has_ended, left: None })
    }

    /// `None` when it is closed or, once the command has ended, emptied. A command can pass it to
    /// a process that stays, as `ssh` does to its control master, which then keeps it open.
    pub async fn read(&mut self) -> io::Result<Option<&[u8]>> {
        if self.buffer.len() == BUFFER_BYTES && self.buffer.capacity() < FLOOD_BYTES {
            self.buffer = Vec::with_capacity(FLOOD_BYTES);
            // A terminal refuses, and is only slower for it.
            rustix::pipe::fcntl_setpipe_size(&self.pipe, FLOOD_BYTES).ok();
        }
        self.buffer.clear();
        let read = match self.left {
            Some(left) => self.read_rest(left),
            None => tokio::select! {
                biased;
                _ = async { self.has_ended.wait_for(|ended| *ended).await.is_ok() } => {
                    let is_terminal = rustix::termios::isatty(&self.pipe);
                    self.read_rest(if is_terminal { TERMINAL_BYTES } else { ioctl_fionread(&self.pipe)? })
                }
                read = self.pipe.read_buf(&mut self.buffer) => read,
            },
        };
        match read {
            // The first is how a terminal says that it is closed.
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::IO | Errno::AGAIN)) =>
            {
                Ok(None)
            }
            read => Ok((read? > 0).then_some(&self.buffer[..])),
        }
    }

    fn read_rest(&mut self, left: u64) -> io::Result<usize> {
        self.buffer.resize(BUFFER_BYTES.min(left as usize), 0);
        let length = rustix::io::read(&self.pipe, &mut self.buffer[..])?;
        self.buffer.truncate(length);
        self.left = Some(left - length as u64);
        Ok(length)
    }
}
