//! Terminals, from the container's own `/dev/pts`.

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

/// Gives the command's three streams, and sends the far side.
pub fn open(size: WindowSize, channel: &Channel) -> io::Result<[OwnedFd; 3]> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let far_side = openpt(flags)?;
    unlockpt(&far_side)?;
    resize(&far_side, size)?;
    let terminal = ioctl_tiocgptpeer(&far_side, flags)?;
    // So that erasing takes back a whole character.
    let mut modes = termios::tcgetattr(&terminal)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&terminal, OptionalActions::Now, &modes)?;
    channel.send(&Report::Terminal, Some(far_side.as_fd()))?;
    Ok([terminal.try_clone()?, terminal.try_clone()?, terminal])
}

pub fn resize(terminal: impl AsFd, WindowSize { rows, columns }: WindowSize) -> io::Result<()> {
    Ok(termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}
