//! Bind mounts by descriptor, so that no path is resolved twice.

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

/// For a path that no user and no image controls.
pub fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// With all that is mounted beneath it, so that what is hidden there stays hidden.
pub fn copy(source: impl AsFd, is_read_only: bool) -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree =
        open_tree(source, "", how | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH)?;
    if is_read_only {
        sys::make_tree_read_only(tree.as_fd())?;
    }
    Ok(tree)
}

/// It is mounted nowhere.
pub fn read_only_copy(path: &Path) -> io::Result<OwnedFd> {
    copy(open(path)?, true)
}

pub fn attach(tree: OwnedFd, target: OwnedFd) -> io::Result<()> {
    let by_descriptor =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, "", target, "", by_descriptor)?)
}
