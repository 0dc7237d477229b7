//! An image's entrypoint, command, environment and directory, which mean what they do in Docker.

use std::path::{Path, PathBuf};

use crate::{
    containerizer::{
        Plan,
        plan::{DRIVER_LIBRARIES, ImageRoot},
    },
    image::Defaults,
    model::{OsText, User},
};

const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// `entrypoint` is the user's own.
pub fn use_image(
    plan: &mut Plan,
    defaults: &Defaults,
    entrypoint: Option<&OsText>,
    layers: Vec<PathBuf>,
    scratch: PathBuf,
) {
    let process = &mut plan.process;
    let words = |list: &Option<Vec<String>>| -> Vec<OsText> {
        list.iter().flatten().map(|word| word.as_str().into()).collect()
    };
    if process.command.is_empty() && entrypoint.is_none() {
        process.command = words(&defaults.cmd);
    }
    let mut first = entrypoint.map_or_else(|| words(&defaults.entrypoint), |own| vec![own.clone()]);
    if matches!(&first[..], [only] if only.0.is_empty()) {
        first.clear();
    }
    process.command.splice(..0, first);

    let login = login_of(&process.user);
    let usual = if process.user.uid == 0 { "/root".to_owned() } else { format!("/home/{login}") };
    let images_own =
        defaults.env.iter().flatten().rev().find_map(|variable| variable.strip_prefix("HOME="));
    let home = images_own.filter(|home| home.starts_with('/')).map_or(usual, str::to_owned);
    let lowest = [DEFAULT_PATH, &format!("HOME={home}")].map(OsText::from);
    process.environment.splice(..0, lowest.into_iter().chain(words(&defaults.env)));
    if plan.driver.is_some() {
        let others = process.variable("LD_LIBRARY_PATH").unwrap_or_default().as_encoded_bytes();
        if !others.split(|&byte| byte == b':').any(|folder| folder == DRIVER_LIBRARIES.as_bytes()) {
            let colon = if others.is_empty() { "" } else { ":" }.as_bytes();
            let variable =
                [b"LD_LIBRARY_PATH=", others, colon, DRIVER_LIBRARIES.as_bytes()].concat();
            process.environment.push(OsText(variable));
        }
    }
    if process.workdir.0.is_empty() {
        let own = Path::new("/").join(defaults.working_dir.as_deref().unwrap_or_default());
        process.workdir = OsText(own.into_os_string().into_encoded_bytes());
    }
    plan.image = Some(ImageRoot { layers, scratch, login, home: home.into() });
}

/// It goes into a path, and into `/etc/passwd`.
fn login_of(user: &User) -> String {
    let is_plain = user.name.starts_with(|c: char| c.is_alphanumeric() || c == '_')
        && user.name.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
    if is_plain { user.name.clone() } else { user.uid.to_string() }
}
