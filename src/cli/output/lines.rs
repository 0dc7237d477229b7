//! `--label` and `--timestamps`: cuts a stream of output into whole lines, each behind a prefix.
//!
//! A carriage return ends a line too, as it does for `--tail`. Each state of a progress bar thus
//! becomes a line, and cannot overwrite that of another task.

use std::{
    fmt::Display,
    io,
    sync::{Mutex, PoisonError},
};

use jiff::Timestamp;

use super::print::{local_time, write_through};
use crate::{model::Stream, rpc::pb};

/// A longer line is broken, so that one which never ends cannot use up the memory.
const MAX_LINE_BYTES: usize = 1 << 20;
/// Stands for the time of output that an older Berth has stored or sent.
const UNKNOWN_TIME: &str = "????-??-?? ??:??:??.???";

#[derive(Clone, Copy, Default, clap::Args)]
pub struct LineFlags {
    /// Print whole lines, each behind its task's id
    #[arg(long)]
    pub label: bool,
    /// Print whole lines, each behind the time at which the task wrote it
    #[arg(long)]
    pub timestamps: bool,
}

impl LineFlags {
    /// One for each of [`Stream::BOTH`]. `None` if the output should pass through as it is.
    pub fn formatters(self, label: impl Display) -> Option<[LineFormatter; 2]> {
        let formatter = |_| LineFormatter {
            label: if self.label { format!("{label}: ") } else { String::new() },
            time: self.timestamps.then(|| format!("{UNKNOWN_TIME} ")),
            ..LineFormatter::default()
        };
        (self.label || self.timestamps).then(|| Stream::BOTH.map(formatter))
    }
}

#[derive(Default)]
pub struct LineFormatter {
    label: String,
    /// The prefix for a line that begins now. `None` without `--timestamps`.
    time: Option<String>,
    /// The line that has begun, with its prefix. Empty between lines.
    line: Vec<u8>,
    /// How many more bytes that line may take.
    room: usize,
    /// The last line ended with CR, so an LF that follows is part of that end.
    is_after_return: bool,
}

impl LineFormatter {
    /// Returns the lines that `piece` completes. Each has the time of its first byte.
    pub fn push_piece(&mut self, piece: &pb::OutputPiece) -> Vec<u8> {
        let mut lines = Vec::new();
        let mut done = 0;
        self.set_time(None);
        for write in &piece.times {
            let start = write.offset.saturating_sub(piece.offset) as usize;
            let start = start.clamp(done, piece.data.len());
            lines.extend(self.push(&piece.data[done..start]));
            done = start;
            self.set_time(Timestamp::from_millisecond(write.time_ms).ok());
        }
        lines.extend(self.push(&piece.data[done..]));
        lines
    }

    /// Returns the lines that `bytes` completes.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut lines = Vec::new();
        for &byte in bytes {
            match byte {
                b'\r' if self.line.is_empty() => continue,
                b'\n' if self.is_after_return => {}
                b'\r' | b'\n' => {
                    self.begin_line();
                    self.end_line(&mut lines);
                }
                _ => {
                    if self.room == 0 {
                        self.end_line(&mut lines);
                    }
                    self.begin_line();
                    self.line.push(byte);
                    self.room -= 1;
                }
            }
            self.is_after_return = byte == b'\r';
        }
        lines
    }

    /// Ends the line that has begun, if one has, and returns it.
    pub fn flush(&mut self) -> Vec<u8> {
        let mut lines = Vec::new();
        self.end_line(&mut lines);
        lines
    }

    fn set_time(&mut self, time: Option<Timestamp>) {
        if let Some(prefix) = &mut self.time {
            *prefix = time.map_or(UNKNOWN_TIME.to_owned(), local_time) + " ";
        }
    }

    fn begin_line(&mut self) {
        if self.line.is_empty() {
            self.line.extend(self.time.as_deref().unwrap_or_default().as_bytes());
            self.line.extend(self.label.as_bytes());
            self.room = MAX_LINE_BYTES;
        }
    }

    fn end_line(&mut self, lines: &mut Vec<u8>) {
        if !self.line.is_empty() {
            lines.append(&mut self.line);
            lines.push(b'\n');
        }
    }
}

/// Writes `lines` with nothing of another task's between them. The kernel alone would not see to
/// that: it splits a large write to a pipe.
pub async fn write_lines(stream: Stream, lines: Vec<u8>) -> io::Result<()> {
    // One lock for both streams, which may be the same file.
    static WRITING: Mutex<()> = Mutex::new(());
    if lines.is_empty() {
        return Ok(());
    }
    let write = move || {
        let _guard = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
        write_through(stream, &lines)
    };
    tokio::task::spawn_blocking(write).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn formatter(timestamps: bool) -> LineFormatter {
        let [formatter, _] = LineFlags { label: true, timestamps }.formatters("7").unwrap();
        formatter
    }

    #[test]
    fn lines_are_the_same_wherever_the_pieces_end() {
        for (output, expected) in [
            ("a\nb", "7: a\n7: b\n"),
            ("\n\na\n", "7: \n7: \n7: a\n"),
            ("a\r\n\r\nb\r\r\n", "7: a\n7: \n7: b\n"),
            ("\r1%\r2%\r3%\n", "7: 1%\n7: 2%\n7: 3%\n"),
            ("", ""),
        ] {
            for at in 0..=output.len() {
                let (first, second) = output.as_bytes().split_at(at);
                let mut lines = formatter(false);
                let printed = [lines.push(first), lines.push(second), lines.flush()].concat();
                assert_eq!(String::from_utf8(printed).unwrap(), expected, "{output:?} at {at}");
            }
        }
    }

    #[test]
    fn only_a_line_past_the_limit_is_broken() {
        let mut lines = formatter(false);
        assert_eq!(lines.push(&vec![b'x'; MAX_LINE_BYTES]), b"");
        assert_eq!(lines.push(b"\n").len(), "7: \n".len() + MAX_LINE_BYTES);
        assert_eq!(lines.push(&vec![b'x'; MAX_LINE_BYTES + 1]).len(), MAX_LINE_BYTES + 4);
        assert_eq!(lines.flush(), b"7: x\n");
    }

    #[test]
    fn a_line_has_the_time_of_its_first_byte_and_nonsense_has_none() {
        let times = [(90, 1000), (103, 2000), (107, i64::MAX), (0, i64::MAX), (u64::MAX, 0)];
        let piece = pb::OutputPiece {
            offset: 100,
            data: "a\nbb\nc\nd\n".into(),
            times: times.map(|(offset, time_ms)| pb::WriteTime { offset, time_ms }).into(),
            ..Default::default()
        };
        let [one, two] = [1, 2].map(|second| local_time(Timestamp::from_second(second).unwrap()));
        assert_eq!(
            String::from_utf8(formatter(true).push_piece(&piece)).unwrap(),
            format!("{one} 7: a\n{one} 7: bb\n{two} 7: c\n{UNKNOWN_TIME} 7: d\n")
        );
    }
}
