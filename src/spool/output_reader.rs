//! Reads stored output by offset. The executor may be adding and deleting segments meanwhile.

use std::{ffi::OsString, fs::File, io, os::unix::fs::FileExt, path::Path};

use rustix::{
    buffer::spare_capacity,
    io::{pread, retry_on_intr},
};

use super::{
    layout::segment_path,
    write_times::{self, WriteTime},
};
use crate::{
    model::{Offsets, Stream, TailScanner},
    os::if_present,
};

const PIECE_BYTES: u64 = 256 << 10;

/// The next bytes that are stored. If `offset` is past the one asked for, those between are lost.
#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub offset: u64,
    pub data: Vec<u8>,
    pub times: Vec<WriteTime>,
}

/// One for each of [`Stream::BOTH`], or `None` if it has nothing at or after `from` yet.
pub fn read_pieces(dir: &Path, from: Offsets, with_times: bool) -> io::Result<[Option<Piece>; 2]> {
    let names = file_names(dir)?;
    let read = |stream| match read_piece(dir, &names, stream, from[stream], with_times)? {
        // A listing can miss a segment that is made meanwhile, so list again before reporting a gap.
        Some(piece) if piece.offset > from[stream] => {
            read_piece(dir, &file_names(dir)?, stream, from[stream], with_times)
        }
        found => Ok(found),
    };
    Ok([read(Stream::Stdout)?, read(Stream::Stderr)?])
}

fn read_piece(
    dir: &Path,
    names: &[OsString],
    stream: Stream,
    from: u64,
    with_times: bool,
) -> io::Result<Option<Piece>> {
    let starts = segment_starts(names, stream);
    let (earlier, later) = starts.split_at(starts.partition_point(|&start| start <= from));
    if let Some(&start) = earlier.last()
        && let Some(file) = open_segment(dir, stream, start)?
    {
        let stored = file.metadata()?.len().saturating_sub(from - start);
        if stored > 0 {
            let mut data = Vec::with_capacity(stored.min(PIECE_BYTES) as usize);
            retry_on_intr(|| pread(&file, spare_capacity(&mut data), from - start))?;
            let times = match with_times {
                true => write_times::read(dir, stream, start, from, &mut data)?,
                false => Vec::new(),
            };
            return Ok(Some(Piece { offset: from, data, times }));
        }
    }
    Ok(later.first().map(|&offset| Piece { offset, data: Vec::new(), times: Vec::new() }))
}

/// The offset at which the last `lines` lines begin.
pub fn start_of_last_lines(dir: &Path, stream: Stream, lines: u64) -> io::Result<u64> {
    let mut tail = TailScanner::new(lines);
    for start in segment_starts(&file_names(dir)?, stream).into_iter().rev() {
        let Some(file) = open_segment(dir, stream, start)? else { continue };
        let mut end = file.metadata()?.len();
        if lines == 0 {
            return Ok(start + end);
        }
        while end > 0 {
            let begin = end.saturating_sub(PIECE_BYTES);
            let mut block = vec![0; (end - begin) as usize];
            file.read_exact_at(&mut block, begin)?;
            if let Some(at) = tail.find_start(&block) {
                return Ok(start + begin + at as u64);
            }
            end = begin;
        }
    }
    Ok(0)
}

fn file_names(dir: &Path) -> io::Result<Vec<OsString>> {
    std::fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect()
}

fn segment_starts(names: &[OsString], stream: Stream) -> Vec<u64> {
    let prefix = format!("{stream}.");
    let start = |name: &OsString| name.to_str()?.strip_prefix(&prefix)?.parse().ok();
    let mut starts: Vec<u64> = names.iter().filter_map(start).collect();
    starts.sort_unstable();
    starts
}

/// `None` if the segment has just been deleted.
fn open_segment(dir: &Path, stream: Stream, start: u64) -> io::Result<Option<File>> {
    if_present(File::open(segment_path(dir, stream, start)))
}
