//! Prints messages, tables and tasks' output. Messages and tables may quote users and peers, so
//! their control characters are escaped.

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

/// Prints a message to standard error, and ignores a failure to do so.
pub fn say(message: impl Display) {
    let text = message.to_string();
    let line_end = if super::tty::is_raw() { "\r\n" } else { "\n" };
    let lines: String = text.lines().map(|line| printable(line) + line_end).collect();
    io::stderr().write_all(lines.as_bytes()).ok();
}

pub fn print_line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    print_line(serde_json::to_string_pretty(value)?)
}

/// An empty cell is shown as `-`, except in the last column.
pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    print_sparse_table(header, &[], rows)
}

/// The same, without each of the `optional` columns that is empty in every row.
pub fn print_sparse_table<const N: usize>(
    header: [&str; N],
    optional: &[&str],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<[String; N]> = rows.into_iter().collect();
    let is_shown = |&column: &usize| {
        !optional.contains(&header[column]) || rows.iter().any(|row| !row[column].is_empty())
    };
    let columns: Vec<usize> = (0..N).filter(is_shown).collect();
    let lines = [header.map(str::to_owned)].into_iter().chain(rows);
    Columns::new(columns).print(lines)
}

/// Prints a table in parts, so that a long one begins at once. A later part can only widen a column.
pub struct Columns {
    /// Which cells of a row are shown, each with its width so far.
    widths: Vec<(usize, u16)>,
}

impl Columns {
    pub fn new(shown: impl IntoIterator<Item = usize>) -> Self {
        Self { widths: shown.into_iter().map(|column| (column, 0)).collect() }
    }

    pub fn print<const N: usize>(
        &mut self,
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> io::Result<()> {
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        for row in rows {
            table.add_row(self.widths.iter().map(|&(column, _)| match row[column].as_str() {
                "" if column + 1 < N => "-".into(),
                cell => printable(cell),
            }));
        }
        let needed = table.column_max_content_widths();
        for ((column, (_, width)), needed) in
            table.column_iter_mut().zip(&mut self.widths).zip(needed)
        {
            *width = needed.max(*width);
            column.set_padding((0, (*width - needed).saturating_add(2)));
        }
        print_line(table.trim_fmt())
    }
}

/// A message's first line, which is all that fits in a table.
pub fn headline(message: Option<&str>) -> String {
    message.and_then(|message| message.lines().next()).unwrap_or_default().to_owned()
}

/// Splits a message into the problem and the remedy, if it has one, for output that lays them out
/// apart. All of Berth's messages give their remedy last, on a line that begins `  help: `.
pub fn split_help(message: &str) -> (&str, Option<&str>) {
    match message.split_once("\n  help: ") {
        Some((problem, remedy)) => (problem, Some(remedy)),
        None => (message, None),
    }
}

/// A table's cell for a value that may be unknown.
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

/// Blocks until `fd` is ready, for a standard stream that another program has made non-blocking.
/// An error is ignored here, since the next read or write reports it.
pub fn wait_until_ready(fd: BorrowedFd<'_>, readiness: PollFlags) {
    poll(&mut [PollFd::new(&fd, readiness)], None).ok();
}
