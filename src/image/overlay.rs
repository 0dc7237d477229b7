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

/// overlayfs allows 500 lower layers, and [`mount`] adds one of its own.
pub const MAX_LAYERS: usize = 499;
/// The overlay's upper directory within the scratch directory. It collects all changes, as a layer.
pub const UPPER: &str = "files";

/// Mounts `layers`, given with the base first, as `nosuid` and `nodev`. Returns the mount point.
/// The caller must be in a mount namespace of its own.
pub fn mount(layers: &[PathBuf], scratch: &Path) -> io::Result<PathBuf> {
    let upper = scratch.join(UPPER);
    let work = scratch.join("work");
    let merged = scratch.join("merged");
    for dir in [&upper, &work, &merged] {
        fs_err::create_dir(dir)?;
    }
    fs_err::set_permissions(&upper, Permissions::from_mode(0o755))?;
    // The options must fit in one page, so each directory is named by a descriptor's number,
    // relative to `/proc/self/fd`. overlayfs needs a lower layer even if the image has none, so the
    // empty `merged` serves as the lowest.
    let paths = [&upper, &work].into_iter().chain(layers.iter().rev()).chain([&merged]);
    let dirs: Vec<File> = paths.map(File::open).collect::<Result<_, _>>()?;
    let names: Vec<String> = dirs.iter().map(|dir| dir.as_raw_fd().to_string()).collect();
    // Without `index`, `metacopy` and `redirect_dir`, the upper directory is a self-contained
    // layer. `volatile` skips syncs, which nothing here needs.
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
    if let Err(error) = mounted {
        return Err(io::Error::other(format!(
            "overlayfs cannot be mounted: {error}\n  help: the kernel needs the module `overlay`, and \
             the agent's --image-dir must be on a local file system such as ext4 or XFS"
        )));
    }
    Ok(merged)
}
