//! Stores one output stream in segment files, within a cap. Past the cap, segments are dropped from
//! the middle, so that the beginning and the end remain.

use std::{
    collections::VecDeque,
    fs::File,
    io::Write,
    ops::Range,
    path::{Path, PathBuf},
};

use super::{
    layout::{OVER_SHARE, segment_path, times_path},
    write_times::{TimesWriter, WriteTime},
};
use crate::{
    model::{Stream, Time},
    os::disk,
};

pub const MIN_OUTPUT_CAP: u64 = 64 << 10;

/// The cap is divided among this many.
const SEGMENTS: usize = 8;
/// How many of those hold the beginning, and are never dropped.
const HEAD_SEGMENTS: usize = 2;

/// Writing never fails. What cannot be stored leaves a gap in the offsets, which readers report.
pub struct SegmentWriter {
    dir: PathBuf,
    stream: Stream,
    segment_bytes: u64,
    segments: VecDeque<Range<u64>>,
    /// Segments that no longer count against the cap, and are kept while a reader may need them.
    retired: VecDeque<Range<u64>>,
    /// The last segment, while it can take more.
    open: Option<(File, TimesWriter)>,
    offset: u64,
}

impl SegmentWriter {
    pub fn new(dir: &Path, stream: Stream, cap: u64) -> Self {
        let segment_bytes = (cap / SEGMENTS as u64).max(1);
        Self {
            dir: dir.to_owned(),
            stream,
            segment_bytes,
            segments: VecDeque::new(),
            retired: VecDeque::new(),
            open: None,
            offset: 0,
        }
    }

    /// How many bytes the stream has had, stored or not.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The most that the next `write` may be given.
    pub fn room_in_segment(&self) -> usize {
        let used = self.open.as_ref().and(self.segments.back()).map_or(0, |s| s.end - s.start);
        (self.segment_bytes - used) as usize
    }

    /// If the cap is reached or the disk is full, the oldest segment after the head is surplus, and
    /// should be retired before the next `write`. Returns the offset at which it ends.
    pub fn surplus_segment_end(&self) -> Option<u64> {
        let closed = self.segments.len() - usize::from(self.open.is_some());
        let oldest = self.segments.get(HEAD_SEGMENTS).filter(|_| closed > HEAD_SEGMENTS)?;
        (closed >= SEGMENTS || !has_room(&self.dir)).then_some(oldest.end)
    }

    /// The segment stays on disk until `delete_retired`.
    pub fn retire_surplus_segment(&mut self) {
        self.retired.extend(self.segments.remove(HEAD_SEGMENTS));
    }

    /// Deletes the retired segments that end at or before `offset`, or all if the disk is full.
    pub fn delete_retired(&mut self, offset: u64) {
        let must_go = |segment: &mut Range<u64>| segment.end <= offset || !has_room(&self.dir);
        while let Some(segment) = self.retired.pop_front_if(must_go) {
            // It may have been deleted already.
            std::fs::remove_file(segment_path(&self.dir, self.stream, segment.start)).ok();
            std::fs::remove_file(times_path(&self.dir, self.stream, segment.start)).ok();
        }
    }

    pub fn write(&mut self, bytes: &[u8], time: Time) {
        let fills_segment = bytes.len() >= self.room_in_segment();
        if self.store(bytes, time).is_none() || fills_segment {
            self.open = None;
        }
        self.offset += bytes.len() as u64;
    }

    fn store(&mut self, bytes: &[u8], time: Time) -> Option<()> {
        if !has_room(&self.dir) {
            return None;
        }
        if self.open.is_none() {
            let times = TimesWriter::create(&self.dir, self.stream, self.offset).ok()?;
            self.open = Some((self.create_segment()?, times));
            self.segments.push_back(self.offset..self.offset);
        }
        let (segment, times) = self.open.as_mut()?;
        // The time comes first, so that no reader finds the bytes without it.
        times.record(WriteTime { offset: self.offset, time }).ok()?;
        segment.write_all(bytes).ok()?;
        self.segments.back_mut()?.end += bytes.len() as u64;
        Some(())
    }

    fn create_segment(&self) -> Option<File> {
        File::create(segment_path(&self.dir, self.stream, self.offset)).ok()
    }

    /// If the stream's last bytes were not stored, an empty segment tells readers where it ended.
    pub fn finish(self) {
        if self.segments.back().map_or(0, |last| last.end) < self.offset {
            self.create_segment();
        }
    }
}

fn has_room(dir: &Path) -> bool {
    disk::has_room_for_output(dir) && !dir.join(OVER_SHARE).exists()
}
