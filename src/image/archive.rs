//! Reads a tar file that contains an image. Its members are read in place, in any order.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use tar::EntryType;

use super::{
    Config,
    error::{invalid, too_large},
    layer_stream::{BUFFER_BYTES, Compression, decompress},
    unpack::normalize_path,
};
use crate::model::printable;

/// The limit on all headers and names together, which are held in memory. An image needs about 2
/// KiB for each layer.
const MAX_HEADER_BYTES: u64 = 16 << 20;
const MAX_LINKS: usize = 8;

pub struct Archive {
    file: Arc<File>,
    entries: HashMap<PathBuf, Entry>,
}

enum Entry {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` stores a layer that repeats as a link.
    Link(PathBuf),
}

impl Archive {
    /// A compressed archive cannot seek, so it is first decompressed to an unnamed temporary file.
    pub fn open(mut file: File, config: &Config) -> io::Result<Self> {
        if Compression::at(&file, 0)?.is_some() {
            file = copy_to_temp_file(decompress(file)?, config)?;
        }
        let entries = read_entries(&file).map_err(|error| {
            invalid(format!(
                "it cannot be read as a tar archive: {}\n  \
                 help: save the image again, as plain tar or with gzip or zstd",
                printable(&error.to_string())
            ))
        })?;
        Ok(Self { file: Arc::new(file), entries })
    }

    pub fn has(&self, name: &str) -> bool {
        self.member(name).is_ok()
    }

    pub fn member(&self, name: &str) -> io::Result<Member> {
        let mut path = &normalize_path(Path::new(name));
        for _ in 0..=MAX_LINKS {
            match self.entries.get(path) {
                Some(&Entry::File { offset, size }) => {
                    return Ok(Member { file: self.file.clone(), offset, bytes_left: size });
                }
                Some(Entry::Link(target)) => path = target,
                None => break,
            }
        }
        Err(invalid(format!(
            "the archive has no {}\n  help: make it with `docker save` or `skopeo copy`",
            printable(name)
        )))
    }
}

fn copy_to_temp_file(mut content: impl Read, config: &Config) -> io::Result<File> {
    let mut file = tempfile::tempfile_in(&config.cache.dir)?;
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut total = 0;
    while let count @ 1.. = content.read(&mut buffer)? {
        total += count as u64;
        if total > config.max_image_bytes {
            return Err(too_large(config.max_image_bytes));
        }
        config.cache.ensure_room(count as u64)?;
        file.write_all(&buffer[..count])?;
    }
    file.rewind()?;
    Ok(file)
}

fn read_entries(file: &File) -> io::Result<HashMap<PathBuf, Entry>> {
    let length = file.metadata()?.len();
    let mut archive = tar::Archive::new(HeaderReader { file, bytes_read: 0 });
    let mut entries = HashMap::new();
    for entry in archive.entries_with_seek()? {
        let entry = entry?;
        let path = normalize_path(&entry.path()?);
        let offset = entry.raw_file_position();
        let target = entry.link_name()?.unwrap_or_default();
        let found = match entry.header().entry_type() {
            EntryType::Regular if offset.saturating_add(entry.size()) > length => {
                return Err(invalid("it is cut short"));
            }
            EntryType::Regular => Entry::File { offset, size: entry.size() },
            EntryType::Link => Entry::Link(normalize_path(&target)),
            EntryType::Symlink => {
                Entry::Link(normalize_path(&path.with_file_name("").join(target)))
            }
            _ => continue,
        };
        entries.insert(path, found);
    }
    Ok(entries)
}

/// Limits the bytes that the tar reader reads. Those are only headers, since it seeks past content.
struct HeaderReader<'a> {
    file: &'a File,
    bytes_read: u64,
}

impl Read for HeaderReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.bytes_read += count as u64;
        if self.bytes_read > MAX_HEADER_BYTES {
            return Err(invalid("its headers take more than 16 MiB"));
        }
        Ok(count)
    }
}

impl Seek for HeaderReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

/// Reads one file in the archive. It has its own offset, so several can be read at once.
pub struct Member {
    file: Arc<File>,
    offset: u64,
    pub bytes_left: u64,
}

impl Member {
    pub fn is_compressed(&self) -> io::Result<bool> {
        Ok(Compression::at(&self.file, self.offset)?.is_some())
    }
}

impl Read for Member {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.bytes_left.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += count as u64;
        self.bytes_left -= count as u64;
        Ok(count)
    }
}
