//! Puts the host's driver in an image. Nothing of the image's is run for that, not even `ldconfig`.

mod compat;
mod ld_cache;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
};

use super::trees;
use crate::{
    containerizer::plan::{DRIVER_LIBRARIES, Process},
    gpu::{Driver, IcdFile, Library, system_library_folders},
    image::Root,
};

const LD_CONFIG: &str = "/etc/ld.so.conf";
const MAX_LD_CONFIG_BYTES: u64 = 1 << 20;

/// Each name by which a library of the driver goes, and the file in the image that it leads to.
type Links = BTreeMap<String, PathBuf>;

pub fn inject(root: &Root, driver: &Driver, process: &Process) -> io::Result<()> {
    let own = Path::new(DRIVER_LIBRARIES);
    let libraries = driver.libraries()?;
    let mut links = links_to(&libraries);
    links.extend(compat::use_or_remove(root, driver)?);

    // The loader looks here whatever LD_LIBRARY_PATH says, and whatever its cache lacks.
    let [debian, red_hat, plain] = system_library_folders();
    let system = [debian, red_hat].into_iter().find(|folder| root.is_dir(folder)).unwrap_or(plain);
    let system = Path::new("/").join(system);
    for folder in shadowing_folders(root, driver, process, &links).iter().chain([&system]) {
        link_into(root, folder, &links)?;
    }
    // Last, since a folder above may be a link to this one.
    link_into(root, own, &links)?;
    for library in &libraries {
        let place = own.join(&library.name);
        if links.get(&library.name) == Some(&place) {
            bind(root, &library.path, &place)?;
        }
    }
    ld_cache::update(root, links.keys().map(String::as_str), DRIVER_LIBRARIES)?;
    put_first_in_ld_config(root)?;

    for file in driver.icd_files(&libraries) {
        write_icd_file(root, &file)?;
    }
    driver.other_files(&libraries).iter().try_for_each(|(source, place)| bind(root, source, place))
}

fn links_to(libraries: &[Library]) -> Links {
    let mut links = Links::new();
    for library in libraries {
        for name in library.aliases.iter().chain([&library.name]) {
            links.insert(name.clone(), Path::new(DRIVER_LIBRARIES).join(&library.name));
        }
    }
    links
}

/// Those in LD_LIBRARY_PATH where the loader would find a stub, or a driver that does not suit.
fn shadowing_folders(
    root: &Root,
    driver: &Driver,
    process: &Process,
    links: &Links,
) -> Vec<PathBuf> {
    // Only linkers ask for a name that ends with `.so`.
    let loaded: Vec<&String> = links.keys().filter(|name| !name.ends_with(".so")).collect();
    let shadows = |folder: &PathBuf| {
        loaded.iter().any(|name| root.is_file(&folder.join(name)))
            && compat::usable_libcuda(root, driver, folder).is_none()
    };
    process.folders_in("LD_LIBRARY_PATH").filter(shadows).collect()
}

/// Other versions of these libraries go, since `ldconfig` would link to the highest that it finds.
fn link_into(root: &Root, folder: &Path, links: &Links) -> io::Result<()> {
    let stems: BTreeSet<&str> = links.keys().filter_map(|name| stem_of(name)).collect();
    for name in root.names_in(folder).unwrap_or_default() {
        if name.to_str().and_then(stem_of).is_some_and(|stem| stems.contains(stem)) {
            root.make_room(&folder.join(name))?;
        }
    }
    links.iter().try_for_each(|(name, file)| root.link(&folder.join(name), file))
}

/// `libcuda` for `libcuda.so.1`, and nothing for `libcuda.so`.
fn stem_of(name: &str) -> Option<&str> {
    name.split_once(".so.").map(|(stem, _)| stem)
}

fn bind(root: &Root, source: &Path, place: &Path) -> io::Result<()> {
    root.make_room(place)?;
    trees::attach(trees::read_only_copy(source)?, root.make_file(place)?)
}

/// The driver then stays first in the cache if the task runs `ldconfig`, as `apt install` does.
fn put_first_in_ld_config(root: &Root) -> io::Result<()> {
    let others = root.read_whole(LD_CONFIG, MAX_LD_CONFIG_BYTES)?;
    root.write(LD_CONFIG, &[DRIVER_LIBRARIES.as_bytes(), b"\n", &others].concat())
}

/// It replaces the image's own, if there is one: with two, a loader lists each GPU twice.
fn write_icd_file(root: &Root, IcdFile { places, text }: &IcdFile) -> io::Result<()> {
    let mut targets: Vec<&PathBuf> = places.iter().filter(|place| root.is_file(place)).collect();
    if targets.is_empty() {
        targets.extend(places.first());
    }
    targets.into_iter().try_for_each(|place| root.write(place, text.as_bytes()))
}
