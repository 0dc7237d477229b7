//! Reads stored output by offset, while it is still being written and dropped.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use super::segment_path;
use crate::model::Stream;

const PIECE_BYTES: u64 = 256 << 10;

/// The next bytes that are stored. If `offset` is past the one asked for, the rest were dropped.
#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub offset: u64,
    pub data: Vec<u8>,
}

/// `None` if there is nothing at or after `from` yet.
pub fn read_piece(dir: &Path, stream: Stream, from: u64) -> io::Result<Option<Piece>> {
    match look(dir, stream, from)? {
        // A listing can miss a segment that is made meanwhile, so a gap gets a second look.
        Some(piece) if piece.offset > from => look(dir, stream, from),
        found => Ok(found),
    }
}

fn look(dir: &Path, stream: Stream, from: u64) -> io::Result<Option<Piece>> {
    let starts = segment_starts(dir, stream)?;
    let (earlier, later) = starts.split_at(starts.partition_point(|&start| start <= from));
    if let Some(&start) = earlier.last()
        && let Some(file) = open_segment(dir, stream, start)?
    {
        let stored = file.metadata()?.len().saturating_sub(from - start);
        if stored > 0 {
            let mut data = vec![0; stored.min(PIECE_BYTES) as usize];
            file.read_exact_at(&mut data, from - start)?;
            return Ok(Some(Piece { offset: from, data }));
        }
    }
    Ok(later.first().map(|&offset| Piece { offset, data: Vec::new() }))
}

/// The offset at which the last `lines` lines begin.
pub fn start_of_last_lines(dir: &Path, stream: Stream, lines: u64) -> io::Result<u64> {
    let mut wanted = lines;
    let mut is_last_byte = true;
    for start in segment_starts(dir, stream)?.into_iter().rev() {
        let Some(file) = open_segment(dir, stream, start)? else { continue };
        let mut end = file.metadata()?.len();
        if lines == 0 {
            return Ok(start + end);
        }
        while end > 0 {
            let begin = end.saturating_sub(PIECE_BYTES);
            let mut block = vec![0; (end - begin) as usize];
            file.read_exact_at(&mut block, begin)?;
            for (at, byte) in block.iter().enumerate().rev() {
                // The final newline ends the last line, and begins none.
                if !std::mem::take(&mut is_last_byte) && *byte == b'\n' {
                    wanted -= 1;
                    if wanted == 0 {
                        return Ok(start + begin + at as u64 + 1);
                    }
                }
            }
            end = begin;
        }
    }
    Ok(0)
}

fn segment_starts(dir: &Path, stream: Stream) -> io::Result<Vec<u64>> {
    let prefix = format!("{stream}.");
    let mut starts = Vec::new();
    for entry in std::fs::read_dir(dir)? {
        let name = entry?.file_name();
        starts
            .extend(name.to_str().and_then(|name| name.strip_prefix(&prefix)?.parse::<u64>().ok()));
    }
    starts.sort_unstable();
    Ok(starts)
}

/// `None` if it has just been dropped.
fn open_segment(dir: &Path, stream: Stream, start: u64) -> io::Result<Option<File>> {
    match File::open(segment_path(dir, stream, start)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}
