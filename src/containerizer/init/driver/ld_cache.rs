//! Adds libraries to an image's `/etc/ld.so.cache`, which glibc's loader and `ldconfig -p` read.
//!
//! ```text
//! old format   "ld.so-1.7.0", count | entries of 12 bytes | strings
//! new format   "glibc-ld.so.cache1.1", count, ... | entries of 24 bytes | strings | extensions
//! ```
//!
//! Before version 2.32, `ldconfig` wrote the old header and entries, and then the whole new format.
//! Every loader since 2.2 reads the new format alone, so that is what we write.

use std::{collections::BTreeSet, io};

use crate::image::Rootfs;

const PATH: &str = "/etc/ld.so.cache";
/// The cache of a large system takes about 200 KiB.
const MAX_BYTES: u64 = 16 << 20;
const MAX_NAME_BYTES: usize = 255;

const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_COUNT_AT: usize = 12;
const OLD_HEADER_BYTES: usize = 16;
const OLD_ENTRY_BYTES: usize = 12;
const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const COUNT_AT: usize = 20;
const EXTENSIONS_AT: usize = 32;
const HEADER_BYTES: usize = 48;
const ENTRY_BYTES: usize = 24;
const EXTENSIONS_MAGIC: u32 = 0xeaa4_2174;
const EXTENSION_BYTES: usize = 16;
const HWCAPS_TAG: u32 = 1;

/// Marks a 64-bit glibc library of this architecture. The loader skips entries with other flags.
const NATIVE_FLAGS: u32 = if cfg!(target_arch = "aarch64") { 0x0a03 } else { 0x0303 };

#[derive(Default)]
struct Cache {
    /// Sorted by [`sort_key`], highest first, since the loader does a binary search.
    entries: Vec<Entry>,
    /// The names of the `glibc-hwcaps` subdirectories, as offsets. Entries refer to them by index.
    hwcaps: Vec<u32>,
    /// The string table that all offsets point into. Strings may overlap, so the image's table is
    /// kept whole and only added to.
    strings: Vec<u8>,
}

struct Entry {
    flags: u32,
    name: u32,
    path: u32,
    /// The kernels and CPUs that the library is for. All zero means any.
    requirements: [u8; 12],
}

/// Rewrites the cache so that each of `names` resolves only to its file in `dir`. A missing or
/// damaged cache is useless to the loader too, and counts as empty.
pub fn update<'a>(
    root: &Rootfs,
    names: impl Iterator<Item = &'a str>,
    dir: &str,
) -> io::Result<()> {
    let mut cache = Cache::parse(&root.read_whole(PATH, MAX_BYTES)?).unwrap_or_default();
    cache.redirect(names.collect(), dir);
    root.write(PATH, &cache.to_bytes())
}

impl Cache {
    fn parse(bytes: &[u8]) -> Option<Self> {
        if !bytes.starts_with(OLD_MAGIC) {
            return Self::parse_new(bytes, 0);
        }
        let table =
            table_at(bytes, OLD_HEADER_BYTES, read_u32(bytes, OLD_COUNT_AT)?, OLD_ENTRY_BYTES)?;
        let end = OLD_HEADER_BYTES + table.len();
        Self::parse_new(bytes, end.next_multiple_of(8))
            .or_else(|| Self::from_table(table, OLD_ENTRY_BYTES, bytes.get(end..)?))
    }

    /// Parses the new format at `start`. Offsets of strings count from there, but those of
    /// extensions from the start of the file.
    fn parse_new(file: &[u8], start: usize) -> Option<Self> {
        let bytes = file.get(start..).filter(|bytes| bytes.starts_with(MAGIC))?;
        let table = table_at(bytes, HEADER_BYTES, read_u32(bytes, COUNT_AT)?, ENTRY_BYTES)?;
        let hwcaps =
            parse_hwcaps(file, read_u32(bytes, EXTENSIONS_AT)? as usize).unwrap_or_default();
        let cache = Self { hwcaps, ..Self::from_table(table, ENTRY_BYTES, bytes)? };
        cache.hwcaps.iter().all(|&name| (name as usize) < bytes.len()).then_some(cache)
    }

    fn from_table(table: &[u8], entry_bytes: usize, strings: &[u8]) -> Option<Self> {
        let parse_entry = |bytes: &[u8]| {
            let offset =
                |at| read_u32(bytes, at).filter(|&offset| (offset as usize) < strings.len());
            // An entry in the old format has no requirements.
            let requirements = bytes.get(OLD_ENTRY_BYTES..)?.try_into().unwrap_or_default();
            Some(Entry {
                flags: read_u32(bytes, 0)?,
                name: offset(4)?,
                path: offset(8)?,
                requirements,
            })
        };
        let entries = table.chunks_exact(entry_bytes).filter_map(parse_entry).collect();
        // The last string may lack its terminating NUL.
        Some(Self { entries, hwcaps: Vec::new(), strings: [strings, b"\0"].concat() })
    }

    /// Replaces all entries for `names` with entries that point into `dir`.
    fn redirect(&mut self, names: BTreeSet<&str>, dir: &str) {
        let is_replaced = |name| str::from_utf8(name).is_ok_and(|name| names.contains(name));
        let strings = &self.strings;
        self.entries.retain(|entry| !is_replaced(name_at(strings, entry.name)));
        for name in &names {
            let key = sort_key(name.as_bytes());
            let comes_before = |entry: &Entry| sort_key(name_at(&self.strings, entry.name)) > key;
            let index = self.entries.partition_point(comes_before);
            let entry = Entry {
                flags: NATIVE_FLAGS,
                name: self.add_string(name),
                path: self.add_string(&format!("{dir}/{name}")),
                requirements: [0; 12],
            };
            self.entries.insert(index, entry);
        }
    }

    fn add_string(&mut self, text: &str) -> u32 {
        let offset = self.strings.len() as u32;
        self.strings.extend(text.bytes().chain([0]));
        offset
    }

    /// `MAX_BYTES` keeps every offset far below 4 GiB.
    fn to_bytes(&self) -> Vec<u8> {
        let strings_at = (HEADER_BYTES + self.entries.len() * ENTRY_BYTES) as u32;
        let extensions_at = (strings_at + self.strings.len() as u32).next_multiple_of(4);
        let mut bytes = MAGIC.to_vec();
        push_u32s(&mut bytes, [self.entries.len() as u32, self.strings.len() as u32]);
        bytes.resize(EXTENSIONS_AT, 0);
        push_u32s(&mut bytes, [if self.hwcaps.is_empty() { 0 } else { extensions_at }]);
        bytes.resize(HEADER_BYTES, 0);
        for entry in &self.entries {
            push_u32s(&mut bytes, [entry.flags, strings_at + entry.name, strings_at + entry.path]);
            bytes.extend(entry.requirements);
        }
        bytes.extend(&self.strings);
        if !self.hwcaps.is_empty() {
            bytes.resize(extensions_at as usize, 0);
            push_u32s(&mut bytes, [EXTENSIONS_MAGIC, 1]);
            let names_at = (bytes.len() + EXTENSION_BYTES) as u32;
            push_u32s(&mut bytes, [HWCAPS_TAG, 0, names_at, 4 * self.hwcaps.len() as u32]);
            push_u32s(&mut bytes, self.hwcaps.iter().map(|name| strings_at + name));
        }
        bytes
    }
}

/// Reads the extension table at `at`: a magic number, a count, and then each extension's tag,
/// flags, offset and size.
fn parse_hwcaps(file: &[u8], at: usize) -> Option<Vec<u32>> {
    if read_u32(file, at)? != EXTENSIONS_MAGIC {
        return None;
    }
    let table = table_at(file, at + 8, read_u32(file, at + 4)?, EXTENSION_BYTES)?;
    let mut extensions = table.chunks_exact(EXTENSION_BYTES);
    let hwcaps = extensions.find(|extension| read_u32(extension, 0) == Some(HWCAPS_TAG))?;
    let names = table_at(file, read_u32(hwcaps, 8)? as usize, read_u32(hwcaps, 12)? / 4, 4)?;
    names.chunks_exact(4).map(|name| read_u32(name, 0)).collect()
}

fn table_at(bytes: &[u8], at: usize, count: u32, entry_bytes: usize) -> Option<&[u8]> {
    bytes.get(at..)?.get(..(count as usize).checked_mul(entry_bytes)?)
}

fn read_u32(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn push_u32s(bytes: &mut Vec<u8>, values: impl IntoIterator<Item = u32>) {
    bytes.extend(values.into_iter().flat_map(u32::to_ne_bytes));
}

fn name_at(strings: &[u8], offset: u32) -> &[u8] {
    let rest = strings.get(offset as usize..).unwrap_or_default();
    let length = rest.iter().take(MAX_NAME_BYTES).take_while(|&&byte| byte != 0).count();
    &rest[..length]
}

#[derive(PartialEq, PartialOrd)]
enum Token {
    Char(std::ffi::c_char),
    Number(u64),
}

/// glibc compares a run of digits as a number, which it ranks above any other character.
fn sort_key(name: &[u8]) -> Vec<Token> {
    let mut tokens = Vec::new();
    for &byte in name {
        match (char::from(byte).to_digit(10), tokens.last_mut()) {
            (Some(digit), Some(Token::Number(number))) => {
                *number = number.saturating_mul(10).saturating_add(digit.into())
            }
            (Some(digit), _) => tokens.push(Token::Number(digit.into())),
            (None, _) => tokens.push(Token::Char(byte as _)),
        }
    }
    tokens
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn paths_of<'a>(cache: &'a Cache, name: &str) -> Vec<&'a [u8]> {
        let entries = cache.entries.iter();
        let named = entries.filter(|entry| name_at(&cache.strings, entry.name) == name.as_bytes());
        named.map(|entry| name_at(&cache.strings, entry.path)).collect()
    }

    proptest! {
        #[test]
        fn any_damage_still_gives_a_cache_with_the_driver(
            changes in vec((0..200usize, any::<u8>()), 0..6),
            length in 0..400usize,
            has_old_header: bool,
        ) {
            let mut image = Cache::default();
            image.redirect(["libc.so.6", "libcuda.so.1", "libz.so.1"].into(), "/lib");
            image.hwcaps = vec![image.add_string("x86-64-v3")];
            let old_header = if has_old_header { &b"ld.so-1.7.0\0\0\0\0\0"[..] } else { b"" };
            let mut bytes = [old_header, &image.to_bytes()].concat();
            for (at, byte) in changes {
                bytes[at] = byte;
            }
            bytes.truncate(length);

            let mut cache = Cache::parse(&bytes).unwrap_or_default();
            cache.redirect(["libcuda.so.1"].into(), "/driver");
            let cache = Cache::parse(&cache.to_bytes()).unwrap();
            prop_assert_eq!(paths_of(&cache, "libcuda.so.1"), [b"/driver/libcuda.so.1"]);
        }
    }
}
