//! When each part of a segment was written, for `logs --timestamps`. The file beside the segment
//! has a record of 16 bytes for each write that came later than the one before it: the write's
//! offset and its time, both little-endian.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use super::layout::times_path;
use crate::{
    model::{Stream, Time},
    os::if_present,
};

const RECORD_BYTES: u64 = 16;
/// A segment's records may take as much room as its output, and this much more. Past that, as when
/// a task prints a dot every millisecond, they are `COARSE_INTERVAL_MS` apart.
const FREE_BYTES: u64 = 4 << 10;
const COARSE_INTERVAL_MS: u64 = 1000;
/// The most that go with one piece of output, which keeps its message small.
const MAX_RECORDS_IN_PIECE: u64 = 4096;

/// The bytes from `offset` up to the next such offset were written at `time`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteTime {
    pub offset: u64,
    pub time: Time,
}

pub struct TimesWriter {
    file: File,
    segment_start: u64,
    length: u64,
    last: Option<Time>,
}

impl TimesWriter {
    pub fn create(dir: &Path, stream: Stream, segment_start: u64) -> io::Result<Self> {
        let file = File::create(times_path(dir, stream, segment_start))?;
        Ok(Self { file, segment_start, length: 0, last: None })
    }

    pub fn record(&mut self, WriteTime { offset, time }: WriteTime) -> io::Result<()> {
        let is_over_budget = self.length > FREE_BYTES + (offset - self.segment_start);
        let interval_ms = if is_over_budget { COARSE_INTERVAL_MS } else { 1 };
        if self.last.is_some_and(|last| last.0.abs_diff(time.0) < interval_ms) {
            return Ok(());
        }
        self.file.write_all([offset.to_le_bytes(), time.0.to_le_bytes()].as_flattened())?;
        self.length += RECORD_BYTES;
        self.last = Some(time);
        Ok(())
    }
}

/// The times of `data`, which begins at `from` in that segment. `data` is shortened if it has too
/// many. There are none if an older executor wrote the segment.
pub fn read(
    dir: &Path,
    stream: Stream,
    segment_start: u64,
    from: u64,
    data: &mut Vec<u8>,
) -> io::Result<Vec<WriteTime>> {
    let Some(file) = if_present(File::open(times_path(dir, stream, segment_start)))? else {
        return Ok(Vec::new());
    };
    let count = file.metadata()?.len() / RECORD_BYTES;
    let first = last_at_or_before(&file, count, from)?;
    let mut times = read_records(&file, first, (count - first).min(MAX_RECORDS_IN_PIECE + 1))?;
    if let Some(surplus) = times.get(MAX_RECORDS_IN_PIECE as usize) {
        data.truncate(surplus.offset.saturating_sub(from).max(1) as usize);
    }
    times.retain(|record| record.offset < from + data.len() as u64);
    Ok(times)
}

/// A binary search for the index of the record that covers `offset`.
fn last_at_or_before(file: &File, count: u64, offset: u64) -> io::Result<u64> {
    let mut candidates = 0..count;
    while candidates.end - candidates.start > 1 {
        let middle = candidates.start.midpoint(candidates.end);
        if read_records(file, middle, 1)?[0].offset <= offset {
            candidates.start = middle;
        } else {
            candidates.end = middle;
        }
    }
    Ok(candidates.start)
}

fn read_records(file: &File, first: u64, count: u64) -> io::Result<Vec<WriteTime>> {
    let mut records = vec![[[0; 8]; 2]; count as usize];
    file.read_exact_at(records.as_flattened_mut().as_flattened_mut(), first * RECORD_BYTES)?;
    let decode = |[offset, time]: [[u8; 8]; 2]| WriteTime {
        offset: u64::from_le_bytes(offset),
        time: Time(i64::from_le_bytes(time)),
    };
    Ok(records.into_iter().map(decode).collect())
}
