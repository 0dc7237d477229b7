//! CUDA's forward compatibility. An image may bring a `libcuda` that is newer than the host's, and
//! that works with the host's kernel module. The rule is that of NVIDIA's container toolkit.

use std::{fs::File, io, path::Path};

use elf::{ElfStream, endian::AnyEndian, note::Note};
use rustix::fs::OFlags;
use serde::Deserialize;

use super::Links;
use crate::{gpu::Driver, image::Root};

const FOLDER: &str = "/usr/local/cuda/compat";
/// NGC's images keep the libraries in here, and their entrypoint decides whether to use them.
const NGC_SUBFOLDER: &str = "lib.real";
const NOTE_SECTION: &str = ".note.cuda.fwd_compatibility";
const MAX_NOTE_BYTES: u64 = 64 << 10;

/// What newer compat libraries say of themselves, as JSON in an ELF note.
#[derive(Deserialize)]
struct Support {
    /// The major versions of the drivers that it works with.
    #[serde(rename = "Driver")]
    branches: Vec<u32>,
}

/// Gives the compat libraries that take the place of the host's. If they do not suit the host they
/// are removed, since a program that found them would fail with error 803 or 804.
pub fn use_or_remove(root: &Root, driver: &Driver) -> io::Result<Links> {
    let folder = Path::new(FOLDER);
    if let Some(libcuda) = usable_libcuda(root, driver, folder) {
        let names = file_names(root, folder).into_iter();
        let names =
            names.filter(|name| name.starts_with("libcuda") || name.starts_with("libnvidia-"));
        let mut links: Links = names.map(|name| (name.clone(), folder.join(name))).collect();
        links.extend(
            ["libcuda.so", "libcuda.so.1"].map(|name| (name.into(), folder.join(&libcuda))),
        );
        return Ok(links);
    }
    let ngc = folder.join(NGC_SUBFOLDER);
    let has_libcuda = |folder: &Path| !versioned_libcudas(root, folder).is_empty();
    if has_libcuda(folder) || (has_libcuda(&ngc) && usable_libcuda(root, driver, &ngc).is_none()) {
        root.make_room(folder)?;
    }
    Ok(Links::new())
}

/// The name of the folder's `libcuda`, if it has just one and that suits the host.
pub fn usable_libcuda(root: &Root, driver: &Driver, folder: &Path) -> Option<String> {
    let [(name, version)] = <[_; 1]>::try_from(versioned_libcudas(root, folder)).ok()?;
    let host = parse_version(driver.version.as_deref()?)?;
    let is_newer = match supported_branches(root, &folder.join(&name)) {
        Some(branches) => branches.contains(host.first()?) && version > host,
        None => version.first() > host.first(),
    };
    (is_newer && !driver.has_consumer_gpus).then_some(name)
}

/// Files such as `libcuda.so.570.86.10`, with their versions.
fn versioned_libcudas(root: &Root, folder: &Path) -> Vec<(String, Vec<u32>)> {
    let with_version = |name: String| {
        let version = parse_version(name.strip_prefix("libcuda.so.")?)?;
        (version.len() > 1).then_some((name, version))
    };
    file_names(root, folder).into_iter().filter_map(with_version).collect()
}

fn file_names(root: &Root, folder: &Path) -> Vec<String> {
    let names = root.names_in(folder).unwrap_or_default().into_iter();
    let names = names.filter_map(|name| name.into_string().ok());
    names.filter(|name| name.starts_with("lib") && root.is_file(&folder.join(name))).collect()
}

fn parse_version(text: &str) -> Option<Vec<u32>> {
    text.split('.').map(|part| part.parse().ok()).collect()
}

/// `None` if the library has no note that can be read.
fn supported_branches(root: &Root, library: &Path) -> Option<Vec<u32>> {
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
