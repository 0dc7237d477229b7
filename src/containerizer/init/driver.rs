//! Puts the host's driver in an image. Nothing of the image's is run for that, not even `ldconfig`.

use std::{io, path::Path};

use super::trees;
use crate::{
    containerizer::plan::DRIVER_LIBRARIES,
    gpu::{Driver, system_library_folders},
    image::Root,
};

const COMPAT: &str = "/usr/local/cuda/compat";

pub fn inject(root: &Root, driver: &Driver) -> io::Result<()> {
    // The loader looks here whatever LD_LIBRARY_PATH says, and whatever its cache lacks.
    let [debian, red_hat, plain] = system_library_folders();
    let system = [debian, red_hat].into_iter().find(|folder| root.is_dir(folder)).unwrap_or(plain);
    let (own, system) = (Path::new(DRIVER_LIBRARIES), Path::new("/").join(system));
    for library in driver.libraries()? {
        let place = own.join(&library.name);
        bind(root, &library.path, &place)?;
        let in_both =
            library.aliases.iter().flat_map(|alias| [own.join(alias), system.join(alias)]);
        for link in in_both.chain([system.join(&library.name)]) {
            root.link(&link, &place)?;
        }
    }
    driver.other_files().iter().try_for_each(|(source, place)| bind(root, source, place))?;
    remove_old_compat(root, driver.version.as_deref().unwrap_or_default())
}

fn bind(root: &Root, source: &Path, place: &Path) -> io::Result<()> {
    root.make_room(place)?;
    trees::attach(trees::read_only_copy(source)?, root.make_file(place)?)
}

/// A libcuda that is no newer than the host's driver fails with error 803.
fn remove_old_compat(root: &Root, host_version: &str) -> io::Result<()> {
    let major = |version: &str| version.split_once('.')?.0.parse::<u32>().ok();
    let names = root.names_in(Path::new(COMPAT)).unwrap_or_default();
    // Newer images keep it one folder down.
    let below = root.names_in(&Path::new(COMPAT).join("lib.real")).unwrap_or_default();
    let own = names
        .iter()
        .chain(&below)
        .filter_map(|name| major(name.to_str()?.strip_prefix("libcuda.so.")?))
        .max();
    if own.is_some() && own <= major(host_version) {
        root.make_room(Path::new(COMPAT))?;
    }
    Ok(())
}
