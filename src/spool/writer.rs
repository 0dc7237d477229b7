//! Stores one output stream within a cap, keeping its beginning and its end.

use std::{
    collections::VecDeque,
    fs::File,
    io::Write,
    ops::Range,
    path::{Path, PathBuf},
};

use super::segment_path;
use crate::{model::Stream, os::disk};

pub const MIN_OUTPUT_CAP: u64 = 64 << 10;

const SEGMENTS: usize = 8;
/// These hold the beginning, and are never dropped.
const HEAD_SEGMENTS: usize = 2;

/// Never fails: what cannot be stored becomes a gap, which a reader is told of.
pub struct SegmentWriter {
    dir: PathBuf,
    stream: Stream,
    segment_bytes: u64,
    segments: VecDeque<Range<u64>>,
    retired: VecDeque<Range<u64>>,
    /// The last segment, while it can take more.
    open: Option<File>,
    offset: u64,
}

impl SegmentWriter {
    pub fn new(dir: &Path, stream: Stream, cap: u64) -> Self {
        let segment_bytes = (cap / SEGMENTS as u64).max(1);
        let (segments, retired) = Default::default();
        Self {
            dir: dir.to_owned(),
            stream,
            segment_bytes,
            segments,
            retired,
            open: None,
            offset: 0,
        }
    }

    /// How many bytes the stream has had, stored or not.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The most that the next `write` may be given.
    pub fn room(&self) -> usize {
        let used = self.open.as_ref().and(self.segments.back()).map_or(0, |s| s.end - s.start);
        (self.segment_bytes - used) as usize
    }

    /// Where the segment ends that should be retired before the next `write`, if one should.
    pub fn surplus(&self) -> Option<u64> {
        let closed = self.segments.len() - usize::from(self.open.is_some());
        let oldest = self.segments.get(HEAD_SEGMENTS).filter(|_| closed > HEAD_SEGMENTS)?;
        (closed >= SEGMENTS || !disk::has_room_for_output(&self.dir)).then_some(oldest.end)
    }

    /// It no longer counts against the cap, and waits for `delete_retired`.
    pub fn retire_surplus(&mut self) {
        self.retired.extend(self.segments.remove(HEAD_SEGMENTS));
    }

    /// Deletes those that end at or before `offset`, and on a full disk all.
    pub fn delete_retired(&mut self, offset: u64) {
        let must_go = |segment: &mut Range<u64>| {
            segment.end <= offset || !disk::has_room_for_output(&self.dir)
        };
        while let Some(segment) = self.retired.pop_front_if(must_go) {
            // If someone has deleted it already, so much the better.
            std::fs::remove_file(segment_path(&self.dir, self.stream, segment.start)).ok();
        }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        let is_last = bytes.len() >= self.room();
        if self.store(bytes).is_none() || is_last {
            self.open = None;
        }
        self.offset += bytes.len() as u64;
    }

    fn store(&mut self, bytes: &[u8]) -> Option<()> {
        if !disk::has_room_for_output(&self.dir) {
            return None;
        }
        if self.open.is_none() {
            self.open = Some(self.create_segment()?);
            self.segments.push_back(self.offset..self.offset);
        }
        self.open.as_ref()?.write_all(bytes).ok()?;
        self.segments.back_mut()?.end += bytes.len() as u64;
        Some(())
    }

    fn create_segment(&self) -> Option<File> {
        File::create(segment_path(&self.dir, self.stream, self.offset)).ok()
    }

    /// If the end is missing, marks where it was with an empty segment.
    pub fn finish(self) {
        if self.segments.back().map_or(0, |last| last.end) < self.offset {
            self.create_segment();
        }
    }
}
