//! Stacks layers with overlayfs.

use std::{
    env,
    ffi::CString,
    fs::{File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::mount::MountFlags;

/// The kernel takes 500, and we add one.
pub const MAX_LAYERS: usize = 499;
/// In the scratch directory: what was changed, in the form of a layer.
pub const UPPER: &str = "files";

/// Mounts `layers`, the base first, and gives the place. The caller has a mount namespace of its
/// own. No setuid program and no device node works there.
pub fn mount(layers: &[PathBuf], scratch: &Path) -> io::Result<PathBuf> {
    let [upper, work, merged] = [UPPER, "work", "merged"].map(|name| scratch.join(name));
    [&upper, &work, &merged].into_iter().try_for_each(fs_err::create_dir)?;
    fs_err::set_permissions(&upper, Permissions::from_mode(0o755))?;
    // The options must fit in a page, so each directory goes by the number of a descriptor.
    // `merged` is empty, and serves as the lowest layer, since there must be one.
    let paths = [&upper, &work].into_iter().chain(layers.iter().rev()).chain([&merged]);
    let dirs: Vec<File> = paths.map(File::open).collect::<Result<_, _>>()?;
    let names: Vec<String> = dirs.iter().map(|dir| dir.as_raw_fd().to_string()).collect();
    // With these three off, an upper directory is a whole layer. Nothing here needs a sync.
    let options = format!(
        "upperdir={},workdir={},lowerdir={},index=off,metacopy=off,redirect_dir=nofollow,volatile",
        names[0],
        names[1],
        names[2..].join(":")
    );
    env::set_current_dir("/proc/self/fd")?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    let mounted =
        rustix::mount::mount("overlay", &merged, "overlay", flags, &*CString::new(options)?);
    env::set_current_dir("/")?;
    mounted.map(|()| merged).map_err(|error| {
        io::Error::other(format!(
            "overlayfs cannot be mounted: {error}\n  help: the kernel needs the module `overlay`, and \
             the agent's --image-dir must be on a local file system such as ext4 or XFS"
        ))
    })
}
