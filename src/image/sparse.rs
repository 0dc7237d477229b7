//! Sparse files in GNU tar's three PAX formats. The tar reader expands only the old GNU format.
//!
//! The entry holds the parts that are not holes, one after another. A map says where each belongs.
//!
//! | Format | The map is in |
//! |---|---|
//! | 0.0 | The records `GNU.sparse.offset` and `GNU.sparse.numbytes`, which repeat |
//! | 0.1 | The record `GNU.sparse.map`, with commas between the numbers |
//! | 1.0 | The first blocks of the content: a count, and then one number a line |

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use tar::{Entry, EntryType};

use super::{error::invalid, layer_stream::TAR_BLOCK_BYTES};

/// A limit on the map, which is held in memory.
const MAX_PARTS: u64 = 1 << 20;
const MAX_DIGITS: usize = 20;

pub struct Sparse {
    /// The file's real name. The entry has a placeholder, for readers that do not know the format.
    pub name: Option<PathBuf>,
    size: u64,
    /// The offset and then the length of each part.
    map: Vec<u64>,
    /// The bytes of content that follow the map.
    stored_bytes: u64,
}

impl Sparse {
    /// `None` unless the entry is a sparse file. In format 1.0, this consumes the map from its
    /// content.
    pub fn read(entry: &mut Entry<'_, impl Read>) -> io::Result<Option<Self>> {
        if !matches!(entry.header().entry_type(), EntryType::Regular | EntryType::Continuous) {
            return Ok(None);
        }
        let mut name = None;
        let mut size = None;
        let mut version = [0, 0];
        let mut map = Vec::new();
        let mut is_sparse = false;
        let mut has_unreadable_record = false;
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let Ok(record) = record else {
                has_unreadable_record = true;
                continue;
            };
            let Some(key) = record.key_bytes().strip_prefix(b"GNU.sparse.") else { continue };
            let value = record.value_bytes();
            is_sparse = true;
            match key {
                b"name" => name = Some(PathBuf::from(OsStr::from_bytes(value))),
                b"size" | b"realsize" => size = Some(number(value)?),
                b"major" => version[0] = number(value)?,
                b"minor" => version[1] = number(value)?,
                b"offset" if map.len() % 2 == 0 => map.push(number(value)?),
                b"numbytes" if map.len() % 2 == 1 => map.push(number(value)?),
                b"offset" | b"numbytes" => return Err(damaged()),
                b"map" if !value.is_empty() => {
                    map =
                        value.split(|&byte| byte == b',').map(number).collect::<Result<_, _>>()?;
                }
                _ => {}
            }
        }
        // The tar reader cannot parse a record with a newline in it.
        let has_made_up_name =
            String::from_utf8_lossy(&entry.path_bytes()).contains("GNUSparseFile.");
        if has_unreadable_record && has_made_up_name && name.is_none() {
            return Err(unsupported("has a newline in its name or attributes"));
        }
        if !is_sparse {
            return Ok(None);
        }

        let mut stored_bytes = entry.size();
        match version {
            [0, 0 | 1] => {}
            [1, 0] => {
                let (content_map, map_bytes) = read_map(entry)?;
                map = content_map;
                stored_bytes = stored_bytes.saturating_sub(map_bytes);
            }
            [major, minor] => return Err(unsupported(&format!("is in format {major}.{minor}"))),
        }
        let sparse = Self { name, size: size.ok_or_else(damaged)?, map, stored_bytes };
        if sparse.is_consistent() { Ok(Some(sparse)) } else { Err(damaged()) }
    }

    /// The offset and length of each part that is not a hole.
    pub fn parts(&self) -> &[[u64; 2]] {
        self.map.as_chunks().0
    }

    /// Whether the parts are in order, lie within the file, and add up to the entry's content.
    fn is_consistent(&self) -> bool {
        let mut end = 0;
        let mut total = 0;
        for &[offset, length] in self.parts() {
            if offset < end || offset.checked_add(length).is_none_or(|next| next > self.size) {
                return false;
            }
            end = offset + length;
            total += length;
        }
        self.map.len().is_multiple_of(2) && total == self.stored_bytes
    }

    /// Copies each part to its offset in `file`, and leaves the holes unallocated.
    pub fn write(&self, content: &mut impl Read, file: &mut File) -> io::Result<()> {
        file.set_len(self.size)?;
        for &[offset, length] in self.parts() {
            file.seek(SeekFrom::Start(offset))?;
            io::copy(&mut content.by_ref().take(length), file)?;
        }
        Ok(())
    }
}

/// Reads the map of format 1.0. Also returns the bytes that it took, with its padding.
fn read_map(content: &mut impl Read) -> io::Result<(Vec<u64>, u64)> {
    let mut count = None;
    let mut map = Vec::new();
    let mut digits = Vec::new();
    let mut block = [0; TAR_BLOCK_BYTES];
    let mut bytes_read = 0;
    loop {
        content.read_exact(&mut block).map_err(|_| damaged())?;
        bytes_read += block.len() as u64;
        for byte in block {
            if byte != b'\n' {
                digits.push(byte);
                if digits.len() > MAX_DIGITS {
                    return Err(damaged());
                }
                continue;
            }
            let value = number(&digits)?;
            digits.clear();
            match count {
                Some(_) => map.push(value),
                None if value <= MAX_PARTS => count = Some(value),
                None => return Err(unsupported(&format!("has more than {MAX_PARTS} parts"))),
            }
            if count.is_some_and(|count| map.len() as u64 == 2 * count) {
                return Ok((map, bytes_read));
            }
        }
    }
}

fn number(digits: &[u8]) -> io::Result<u64> {
    str::from_utf8(digits).ok().and_then(|text| text.parse().ok()).ok_or_else(damaged)
}

fn damaged() -> io::Error {
    unsupported("has a damaged map")
}

fn unsupported(why: &str) -> io::Error {
    invalid(format!(
        "it is a sparse file that {why}\n  help: make the layer without `tar --sparse`"
    ))
}
