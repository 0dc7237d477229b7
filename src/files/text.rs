//! Reads a text file that a person has written.

use std::io::{self, Read};

const MAX_BYTES: u64 = 1 << 20;

pub fn read(file: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is larger than the limit of 1 MiB"));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| io::Error::other("it is not UTF-8; save it as that"))
}

/// The lines that are not blank, whichever system's line ends they have.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    // Files that were joined with `cat` each bring their byte order mark.
    let lines = text.split(['\r', '\n']).map(|line| line.trim_start_matches('\u{feff}'));
    lines.filter(|line| !line.trim().is_empty())
}
