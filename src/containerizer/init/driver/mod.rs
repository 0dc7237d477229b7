//! Injects the host's NVIDIA driver into an image. It runs none of the image's code, not even
//! `ldconfig`.

mod compat;
mod ld_cache;
mod symlinks;

use std::{
    io,
    path::{Path, PathBuf},
};

use self::symlinks::{Links, link_into, links_to};
use super::bind_mounts;
use crate::{
    containerizer::plan::{DRIVER_LIBRARIES, Process},
    gpu::{Driver, IcdFile, system_library_dirs},
    image::Rootfs,
};

const LD_CONFIG: &str = "/etc/ld.so.conf";
const MAX_LD_CONFIG_BYTES: u64 = 1 << 20;

pub fn inject(root: &Rootfs, driver: &Driver, process: &Process) -> io::Result<()> {
    let driver_dir = Path::new(DRIVER_LIBRARIES);
    let libraries = driver.libraries()?;
    let mut links = links_to(&libraries);
    links.extend(compat::use_or_remove(root, driver)?);

    // The loader falls back to the system directory, whatever LD_LIBRARY_PATH and its cache say.
    let [debian, red_hat, plain] = system_library_dirs();
    let system = [debian, red_hat].into_iter().find(|dir| root.is_dir(dir)).unwrap_or(plain);
    let system = Path::new("/").join(system);
    for dir in shadowing_dirs(root, driver, process, &links).iter().chain([&system]) {
        link_into(root, dir, &links)?;
    }
    // This comes last, since one of the directories above may be a symlink to this one.
    link_into(root, driver_dir, &links)?;
    for library in &libraries {
        let target = driver_dir.join(&library.name);
        // Otherwise one of the image's compat libraries has taken its name.
        if links.get(&library.name) == Some(&target) {
            bind(root, &library.path, &target)?;
        }
    }
    ld_cache::update(root, links.keys().map(String::as_str), DRIVER_LIBRARIES)?;
    put_first_in_ld_config(root)?;

    for file in driver.icd_files(&libraries) {
        write_icd_file(root, &file)?;
    }
    for (source, target) in driver.other_files(&libraries) {
        bind(root, &source, &target)?;
    }
    Ok(())
}

/// The directories in LD_LIBRARY_PATH where the loader would find a stub or a mismatched driver.
fn shadowing_dirs(
    root: &Rootfs,
    driver: &Driver,
    process: &Process,
    links: &Links,
) -> Vec<PathBuf> {
    // Only linkers ask for a name that ends with `.so`.
    let loaded: Vec<&String> = links.keys().filter(|name| !name.ends_with(".so")).collect();
    let shadows = |dir: &PathBuf| {
        loaded.iter().any(|name| root.is_file(&dir.join(name)))
            && compat::usable_libcuda(root, driver, dir).is_none()
    };
    process.dirs_in("LD_LIBRARY_PATH").filter(shadows).collect()
}

/// Mounts the host's file `source` read-only at `target` in the image.
fn bind(root: &Rootfs, source: &Path, target: &Path) -> io::Result<()> {
    root.clear_path(target)?;
    bind_mounts::attach(bind_mounts::read_only_copy(source)?, root.make_file(target)?)
}

/// Keeps the driver first in the cache even if the task runs `ldconfig`, as `apt install` does.
fn put_first_in_ld_config(root: &Rootfs) -> io::Result<()> {
    let others = root.read_whole(LD_CONFIG, MAX_LD_CONFIG_BYTES)?;
    root.write(LD_CONFIG, &[DRIVER_LIBRARIES.as_bytes(), b"\n", &others].concat())
}

/// Overwrites the image's own ICD file if it has one: with two, a loader lists each GPU twice.
fn write_icd_file(root: &Rootfs, IcdFile { paths, text }: &IcdFile) -> io::Result<()> {
    let mut targets: Vec<&PathBuf> = paths.iter().filter(|path| root.is_file(path)).collect();
    if targets.is_empty() {
        targets.extend(paths.first());
    }
    targets.into_iter().try_for_each(|target| root.write(target, text.as_bytes()))
}
