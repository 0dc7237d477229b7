//! Pseudoterminals, from the container's own `/dev/pts`.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{self, InputModes, OptionalActions, Winsize},
};

use crate::{
    containerizer::{Channel, Report},
    model::WindowSize,
};

/// Opens a pty, and passes its master side to the executor. Returns the slave side three times, as
/// the command's standard streams.
pub fn open(size: WindowSize, channel: &Channel) -> io::Result<[OwnedFd; 3]> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    resize(&master, size)?;
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    // With IUTF8, backspace erases a whole multi-byte character.
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    channel.send(&Report::Terminal, Some(master.as_fd()))?;
    Ok([slave.try_clone()?, slave.try_clone()?, slave])
}

pub fn resize(pty: impl AsFd, WindowSize { rows, columns }: WindowSize) -> io::Result<()> {
    Ok(termios::tcsetwinsize(
        pty,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}
