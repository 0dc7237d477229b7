//! What an image lacks for its user to feel at home: an account, a home, and the host's names.

use std::{collections::BTreeSet, io, path::Path};

use rustix::fs::{Gid, Mode, Uid, fchmod, fchown};

use crate::{
    containerizer::{
        Error,
        error::Context,
        plan::{ImageRoot, Process},
    },
    image::Root,
    model::User,
};

const FROM_HOST: [&str; 3] = ["/etc/hosts", "/etc/resolv.conf", "/etc/hostname"];
const MAX_TABLE_BYTES: u64 = 1 << 20;

pub fn furnish(
    root: &Root,
    image: &ImageRoot,
    Process { user, workdir, .. }: &Process,
) -> Result<(), Error> {
    add_account(root, image, user).context(|| "add the user to the image's /etc/passwd")?;
    for path in FROM_HOST {
        // The task has the host's network, and so does as well without one as the host does.
        if let Ok(text) = std::fs::read(path) {
            root.write(path, &text).context(|| format!("write {path} in the image"))?;
        }
    }
    let make_tmp =
        || io::Result::Ok(fchmod(root.make_dirs(Path::new("/tmp"))?, Mode::from(0o1777))?);
    if !root.is_dir("/tmp") {
        make_tmp().context(|| "make /tmp in the image")?;
    }
    // Most images are made for root, and count on writing to these.
    let roots_home = Some(Path::new("/root")).filter(|home| root.is_dir(home));
    for dir in [image.home.as_path(), workdir.as_path()].into_iter().chain(roots_home) {
        if !root.is_dir(dir) || (user.uid != 0 && dir.parent().is_some()) {
            give(root, dir, user).context(|| format!("make {} in the image", dir.display()))?;
        }
    }
    Ok(())
}

pub fn give(root: &Root, dir: &Path, user: &User) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw_unchecked(user.uid), Gid::from_raw_unchecked(user.gid));
    Ok(fchown(root.make_dirs(dir)?, Some(uid), Some(gid))?)
}

fn add_account(
    root: &Root,
    ImageRoot { login, home, .. }: &ImageRoot,
    user: &User,
) -> io::Result<()> {
    // An image may have neither.
    let [passwd, groups] = ["/etc/passwd", "/etc/group"].map(|path| {
        String::from_utf8_lossy(&root.read(path, MAX_TABLE_BYTES).unwrap_or_default()).into_owned()
    });
    let shell = if root.read("/bin/bash", 0).is_ok() { "/bin/bash" } else { "/bin/sh" };
    // The first entry of a uid, or of a name, is the one that counts.
    let own = format!("{login}:x:{}:{}::{}:{shell}\n", user.uid, user.gid, home.display());
    root.write("/etc/passwd", (own + &passwd).as_bytes())?;

    let named: BTreeSet<u32> =
        groups.lines().filter_map(|line| line.split(':').nth(2)?.parse().ok()).collect();
    let own = BTreeSet::from_iter(user.groups.iter().copied().chain([user.gid]));
    let entry = |&gid: &u32| match gid == user.gid {
        true => format!("{login}:x:{gid}:\n"),
        false => format!("group{gid}:x:{gid}:{login}\n"),
    };
    let added: String = own.difference(&named).map(entry).collect();
    if added.is_empty() { Ok(()) } else { root.write("/etc/group", (added + &groups).as_bytes()) }
}
