//! The symlinks by which programs in an image find the driver's libraries.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
};

use crate::{containerizer::plan::DRIVER_LIBRARIES, gpu::Library, image::Rootfs};

/// Maps each name of a driver library to the file in the image that it points to.
pub type Links = BTreeMap<String, PathBuf>;

/// Links each library's name and aliases to its file in [`DRIVER_LIBRARIES`].
pub fn links_to(libraries: &[Library]) -> Links {
    let mut links = Links::new();
    for library in libraries {
        for name in library.aliases.iter().chain([&library.name]) {
            links.insert(name.clone(), Path::new(DRIVER_LIBRARIES).join(&library.name));
        }
    }
    links
}

/// Creates `links` in `dir`. First removes other versions of those libraries, since `ldconfig`
/// would link to the highest version that it finds.
pub fn link_into(root: &Rootfs, dir: &Path, links: &Links) -> io::Result<()> {
    let stems: BTreeSet<&str> = links.keys().filter_map(|name| stem_of(name)).collect();
    for name in root.names_in(dir).unwrap_or_default() {
        if name.to_str().and_then(stem_of).is_some_and(|stem| stems.contains(stem)) {
            root.clear_path(&dir.join(name))?;
        }
    }
    links.iter().try_for_each(|(name, file)| root.link(&dir.join(name), file))
}

/// `libcuda` for `libcuda.so.1`, and nothing for `libcuda.so`.
fn stem_of(name: &str) -> Option<&str> {
    name.split_once(".so.").map(|(stem, _)| stem)
}
