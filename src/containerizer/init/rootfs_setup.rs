//! Adds what an image's root file system lacks: an account for the user, the host's name resolution
//! files, and `/tmp`.

use std::{collections::BTreeSet, io, path::Path};

use rustix::fs::{Mode, fchmod};

use crate::{
    containerizer::{Error, error::Context, plan::ImageRoot},
    image::Rootfs,
    model::User,
};

const COPIED_FROM_HOST: [&str; 3] = ["/etc/hosts", "/etc/resolv.conf", "/etc/hostname"];
const MAX_ACCOUNT_FILE_BYTES: u64 = 1 << 20;

pub fn add_system_files(root: &Rootfs, image: &ImageRoot, user: &User) -> Result<(), Error> {
    add_account(root, image, user).context(|| "add the user to the image's /etc/passwd")?;
    for path in COPIED_FROM_HOST {
        // The task shares the host's network, so it needs no file that the host lacks.
        if let Ok(text) = std::fs::read(path) {
            root.write(path, &text).context(|| format!("write {path} in the image"))?;
        }
    }
    if !root.is_dir("/tmp") {
        make_tmp(root).context(|| "make /tmp in the image")?;
    }
    Ok(())
}

fn make_tmp(root: &Rootfs) -> io::Result<()> {
    let tmp = root.make_dirs(Path::new("/tmp"))?;
    Ok(fchmod(tmp, Mode::from(0o1777))?)
}

/// Puts the user at the top of `/etc/passwd`, and their unnamed groups at the top of `/etc/group`.
fn add_account(root: &Rootfs, image: &ImageRoot, user: &User) -> io::Result<()> {
    let ImageRoot { login, home, .. } = image;
    let passwd = read_or_empty(root, "/etc/passwd");
    let groups = read_or_empty(root, "/etc/group");
    let shell = if root.read("/bin/bash", 0).is_ok() { "/bin/bash" } else { "/bin/sh" };
    // A look-up by uid or by name takes the first entry that matches.
    let entry = format!("{login}:x:{}:{}::{}:{shell}\n", user.uid, user.gid, home.display());
    root.write("/etc/passwd", (entry + &passwd).as_bytes())?;

    let named_gids: BTreeSet<u32> =
        groups.lines().filter_map(|line| line.split(':').nth(2)?.parse().ok()).collect();
    let user_gids = BTreeSet::from_iter(user.groups.iter().copied().chain([user.gid]));
    let mut added = String::new();
    for &gid in user_gids.difference(&named_gids) {
        if gid == user.gid {
            added += &format!("{login}:x:{gid}:\n");
        } else {
            added += &format!("group{gid}:x:{gid}:{login}\n");
        }
    }
    if added.is_empty() {
        return Ok(());
    }
    root.write("/etc/group", (added + &groups).as_bytes())
}

fn read_or_empty(root: &Rootfs, path: &str) -> String {
    let bytes = root.read(path, MAX_ACCOUNT_FILE_BYTES).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}
