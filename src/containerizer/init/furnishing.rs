//! Adds what an image lacks: an account for the user, the host's names, and `/tmp`.

use std::{collections::BTreeSet, io, path::Path};

use rustix::fs::{Mode, fchmod};

use crate::{
    containerizer::{Error, error::Context, plan::ImageRoot},
    image::Root,
    model::User,
};

const FROM_HOST: [&str; 3] = ["/etc/hosts", "/etc/resolv.conf", "/etc/hostname"];
const MAX_TABLE_BYTES: u64 = 1 << 20;

pub fn furnish(root: &Root, image: &ImageRoot, user: &User) -> Result<(), Error> {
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
    Ok(())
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
