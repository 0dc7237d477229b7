//! Writing for people. What users and peers have typed is shown, and never obeyed.

use std::{
    fmt::Display,
    io::{self, Write},
    os::fd::BorrowedFd,
};

use comfy_table::{Table, presets};
use jiff::{Timestamp, tz::TimeZone};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
use serde::Serialize;

use crate::model::{Stream, printable};

/// To standard error, which may be closed.
pub fn say(message: impl Display) {
    let text = message.to_string();
    let end = if super::tty::is_raw() { "\r\n" } else { "\n" };
    let lines: String = text.lines().map(|line| printable(line) + end).collect();
    io::stderr().write_all(lines.as_bytes()).ok();
}

pub fn print_line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    print_line(serde_json::to_string_pretty(value)?)
}

/// Empty cells show as `-`, but for those of the last column.
pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    for row in rows {
        table.add_row(row.iter().enumerate().map(|(column, cell)| match cell.as_str() {
            "" if column + 1 < N => "-".into(),
            cell => printable(cell),
        }));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    print_line(table.trim_fmt())
}

/// A message's first line; its `help:` would not fit a table.
pub fn headline(message: Option<&str>) -> String {
    message.and_then(|message| message.lines().next()).unwrap_or_default().to_owned()
}

pub fn cell(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn local_time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S%.3f").to_string()
}

/// Passes a task's bytes through, unbuffered.
pub fn write_through(stream: Stream, mut bytes: &[u8]) -> io::Result<()> {
    let fd = match stream {
        Stream::Stdout => rustix::stdio::stdout(),
        Stream::Stderr => rustix::stdio::stderr(),
    };
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => wait_until_ready(fd, PollFlags::OUT),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// For a standard stream that another program has left non-blocking. The next try reports errors.
pub fn wait_until_ready(fd: BorrowedFd<'_>, readiness: PollFlags) {
    poll(&mut [PollFd::new(&fd, readiness)], None).ok();
}
