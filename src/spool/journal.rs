//! An attempt's updates, one JSON object to a line.

use std::{io, os::unix::fs::FileExt, path::Path};

use rustix::fs::{FallocateFlags, fallocate};

use super::layout::JOURNAL;
use crate::{
    model::Update,
    os::{descriptors, if_present},
};

/// Room for all of an attempt's updates, set aside so that a full disk cannot lose the last.
const RESERVED_BYTES: u64 = 8 << 10;

pub struct Journal {
    file: fs_err::File,
    length: u64,
}

impl Journal {
    /// The next update goes after the last whole line, and overwrites a line that was half written.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let length = whole_lines(dir)?.len() as u64;
        let mut options = fs_err::OpenOptions::new();
        let file = options.write(true).create(true).truncate(false).open(dir.join(JOURNAL))?;
        // If this fails, `append` may still succeed, and reports its own error if not.
        fallocate(&file, FallocateFlags::KEEP_SIZE, 0, RESERVED_BYTES).ok();
        Ok(Self { file, length })
    }

    pub fn append(&mut self, update: &Update) -> io::Result<()> {
        let mut line = serde_json::to_vec(update)?;
        line.push(b'\n');
        self.file.file().write_all_at(&line, self.length)?;
        self.length += line.len() as u64;
        Ok(())
    }
}

/// A half-written last line was never sent, and is left out. Any other damage is an error.
pub fn read(dir: &Path) -> io::Result<Vec<Update>> {
    let lines = whole_lines(dir)?;
    let updates: Result<_, _> = serde_json::Deserializer::from_slice(&lines).into_iter().collect();
    updates.map_err(|error| {
        let problem = format!("{} is damaged: {error}", dir.join(JOURNAL).display());
        io::Error::new(io::ErrorKind::InvalidData, problem)
    })
}

fn whole_lines(dir: &Path) -> io::Result<Vec<u8>> {
    let path = dir.join(JOURNAL);
    // Naming the path drops the error's number, which callers need to recognise a passing shortage.
    let name_path = |error: io::Error| match descriptors::are_exhausted(&error) {
        true => error,
        false => io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display())),
    };
    let mut bytes = if_present(std::fs::read(&path)).map_err(name_path)?.unwrap_or_default();
    bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
    Ok(bytes)
}
