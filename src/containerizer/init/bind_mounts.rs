//! Bind mounts by descriptor. Each path is resolved once, so nobody can swap it after a check.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{self, Mode, OFlags},
    mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};

use crate::sys;

/// Follows symlinks with init's own rights. Use it only for a path that no user or image controls.
pub fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// Makes a detached bind mount of `source`. It is recursive, so that what a mount hides beneath
/// `source` stays hidden.
pub fn clone_tree(source: impl AsFd, is_read_only: bool) -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree =
        open_tree(source, "", how | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH)?;
    if is_read_only {
        sys::make_tree_read_only(tree.as_fd())?;
    }
    Ok(tree)
}

/// Makes a detached, read-only bind mount of `path`.
pub fn read_only_copy(path: &Path) -> io::Result<OwnedFd> {
    clone_tree(open(path)?, true)
}

/// Mounts the detached `tree` on `target`.
pub fn attach(tree: OwnedFd, target: OwnedFd) -> io::Result<()> {
    let by_descriptor =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, "", target, "", by_descriptor)?)
}
