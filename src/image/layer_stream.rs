//! Decompresses a layer for the tar reader. It also limits the size of headers, and detects a
//! truncated archive.

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::FileExt,
};

use super::error::invalid;

pub const BUFFER_BYTES: usize = 256 << 10;
/// The limit on one entry's names and attributes, which the tar reader holds in memory.
const MAX_HEADER_BYTES: usize = 1 << 20;
pub const TAR_BLOCK_BYTES: usize = 512;

pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    fn of(first_bytes: &[u8]) -> Option<Self> {
        match first_bytes {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // A zstd frame, or a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Detects the compression of the data at `offset`. `None` if it is not compressed.
    pub fn at(file: &File, offset: u64) -> io::Result<Option<Self>> {
        let mut first_bytes = [0; 4];
        let count = file.read_at(&mut first_bytes, offset)?;
        Ok(Self::of(&first_bytes[..count]))
    }
}

/// Detects the compression from the first bytes, and ignores the manifest's media type. Otherwise
/// two manifests could unpack one digest into different files.
pub fn decompress<'a>(blob: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut blob = BufReader::with_capacity(BUFFER_BYTES, blob);
    Ok(match Compression::of(blob.fill_buf()?) {
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(blob)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::with_buffer(blob)?),
        None => Box::new(blob),
    })
}

/// Whether the tar reader is in an entry's header or its content. Its caller keeps this up to date
/// for the [`LayerStream`], which cannot tell.
#[derive(Default)]
pub struct Position {
    is_in_content: Cell<bool>,
    header_bytes: Cell<usize>,
}

impl Position {
    pub fn enter_content(&self) {
        self.is_in_content.set(true);
    }

    pub fn leave_content(&self) {
        self.is_in_content.set(false);
        self.header_bytes.set(0);
    }
}

pub struct LayerStream<'a> {
    inner: Box<dyn Read + 'a>,
    position: &'a Position,
    offset_in_block: usize,
}

impl<'a> LayerStream<'a> {
    pub fn new(blob: impl Read + 'a, position: &'a Position) -> io::Result<Self> {
        Ok(Self { inner: decompress(blob)?, position, offset_in_block: 0 })
    }
}

impl Read for LayerStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Position { is_in_content, header_bytes } = self.position;
        let mut length = self.inner.read(buffer)?;
        if length == 0 && !buffer.is_empty() {
            if is_in_content.get() {
                return Err(invalid("the archive ends in the middle of it"));
            }
            // `umoci insert` does not pad its last file, and other runtimes accept that.
            length = buffer.len().min((TAR_BLOCK_BYTES - self.offset_in_block) % TAR_BLOCK_BYTES);
            buffer[..length].fill(0);
        }
        self.offset_in_block = (self.offset_in_block + length) % TAR_BLOCK_BYTES;
        if !is_in_content.get() {
            header_bytes.set(header_bytes.get() + length);
        }
        if header_bytes.get() > MAX_HEADER_BYTES {
            return Err(invalid("an entry's name and attributes take more than 1 MiB"));
        }
        Ok(length)
    }
}
