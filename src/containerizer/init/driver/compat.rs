//! CUDA's forward compatibility. An image may bring a `libcuda` that is newer than the host's, and
//! that works with the host's kernel module. The rule is that of NVIDIA's container toolkit.

use std::{fs::File, io, path::Path};

use elf::{ElfStream, endian::AnyEndian, note::Note};
use rustix::fs::OFlags;
use serde::Deserialize;

use super::symlinks::Links;
use crate::{gpu::Driver, image::Rootfs};

const DIR: &str = "/usr/local/cuda/compat";
/// NGC's images keep the libraries in here, and their entrypoint decides whether to use them.
const NGC_SUBDIR: &str = "lib.real";
const NOTE_SECTION: &str = ".note.cuda.fwd_compatibility";
const MAX_NOTE_BYTES: u64 = 64 << 10;

/// The JSON that newer compat libraries carry in an ELF note.
#[derive(Deserialize)]
struct Support {
    /// The major versions of the drivers that the library works with.
    #[serde(rename = "Driver")]
    branches: Vec<u32>,
}

/// Returns links to the image's compat libraries if those suit the host's driver. Otherwise removes
/// them, since a program that loaded them would fail with CUDA error 803 or 804.
pub fn use_or_remove(root: &Rootfs, driver: &Driver) -> io::Result<Links> {
    let dir = Path::new(DIR);
    if let Some(libcuda) = usable_libcuda(root, driver, dir) {
        let mut links = Links::new();
        for name in file_names(root, dir) {
            if name.starts_with("libcuda") || name.starts_with("libnvidia-") {
                links.insert(name.clone(), dir.join(name));
            }
        }
        for name in ["libcuda.so", "libcuda.so.1"] {
            links.insert(name.to_owned(), dir.join(&libcuda));
        }
        return Ok(links);
    }
    let ngc = dir.join(NGC_SUBDIR);
    let has_libcuda = |dir: &Path| !versioned_libcudas(root, dir).is_empty();
    if has_libcuda(dir) || (has_libcuda(&ngc) && usable_libcuda(root, driver, &ngc).is_none()) {
        root.clear_path(dir)?;
    }
    Ok(Links::new())
}

/// The file name of the `libcuda` in `dir`, if there is exactly one and it suits the host.
pub fn usable_libcuda(root: &Rootfs, driver: &Driver, dir: &Path) -> Option<String> {
    let [(name, version)] = <[_; 1]>::try_from(versioned_libcudas(root, dir)).ok()?;
    let host = parse_version(driver.version.as_deref()?)?;
    let is_newer = match supported_branches(root, &dir.join(&name)) {
        Some(branches) => branches.contains(host.first()?) && version > host,
        None => version.first() > host.first(),
    };
    (is_newer && !driver.has_consumer_gpus).then_some(name)
}

/// Files such as `libcuda.so.570.86.10`, with their versions.
fn versioned_libcudas(root: &Rootfs, dir: &Path) -> Vec<(String, Vec<u32>)> {
    let with_version = |name: String| {
        let version = parse_version(name.strip_prefix("libcuda.so.")?)?;
        (version.len() > 1).then_some((name, version))
    };
    file_names(root, dir).into_iter().filter_map(with_version).collect()
}

fn file_names(root: &Rootfs, dir: &Path) -> Vec<String> {
    let names = root.names_in(dir).unwrap_or_default().into_iter();
    let names = names.filter_map(|name| name.into_string().ok());
    names.filter(|name| name.starts_with("lib") && root.is_file(&dir.join(name))).collect()
}

fn parse_version(text: &str) -> Option<Vec<u32>> {
    text.split('.').map(|part| part.parse().ok()).collect()
}

/// The driver versions in the library's ELF note. `None` if it has no readable note.
fn supported_branches(root: &Rootfs, library: &Path) -> Option<Vec<u32>> {
    let file = File::from(root.open(library, OFlags::RDONLY | OFlags::NONBLOCK).ok()?);
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
    let section = *elf.section_header_by_name(NOTE_SECTION).ok()??;
    if section.sh_size > MAX_NOTE_BYTES {
        return None;
    }
    let Note::Unknown(note) = elf.section_data_as_notes(&section).ok()?.next()? else {
        return None;
    };
    let json = note.desc.split(|&byte| byte == 0).next()?;
    serde_json::from_slice(json).ok().map(|support: Support| support.branches)
}
