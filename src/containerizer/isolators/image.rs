//! Applies an image's entrypoint, command, environment and working directory, by Docker's rules.

use std::path::{Path, PathBuf};

use crate::{
    containerizer::{
        Plan,
        plan::{DRIVER_LIBRARIES, ImageRoot, Process},
    },
    image::Defaults,
    model::{OsText, User},
};

const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Completes the plan once the image has been pulled. `entrypoint` is the user's `--entrypoint`.
pub fn use_image(
    plan: &mut Plan,
    defaults: &Defaults,
    entrypoint: Option<&OsText>,
    layers: Vec<PathBuf>,
    scratch: PathBuf,
) {
    let process = &mut plan.process;
    set_command(process, defaults, entrypoint);
    let login = login_of(&process.user);
    let home = home_of(&process.user, &login, defaults);

    // Later entries win: the user's variables override the image's, and those override ours.
    let fallbacks = [DEFAULT_PATH, &format!("HOME={home}")].map(OsText::from);
    process.spec.environment.splice(..0, fallbacks.into_iter().chain(to_os_texts(&defaults.env)));
    if plan.driver.is_some() {
        append_driver_to_library_path(process);
    }
    if process.spec.workdir.0.is_empty() {
        let workdir = Path::new("/").join(defaults.working_dir.as_deref().unwrap_or_default());
        process.spec.workdir = OsText(workdir.into_os_string().into_encoded_bytes());
    }
    plan.image = Some(ImageRoot { layers, scratch, login, home: home.into() });
}

fn set_command(process: &mut Process, defaults: &Defaults, entrypoint: Option<&OsText>) {
    if process.spec.command.is_empty() && entrypoint.is_none() {
        process.spec.command = to_os_texts(&defaults.cmd);
    }
    let prefix = match entrypoint {
        Some(entrypoint) => vec![entrypoint.clone()],
        None => to_os_texts(&defaults.entrypoint),
    };
    // An entrypoint of `""` means none.
    if !matches!(&prefix[..], [only] if only.0.is_empty()) {
        process.spec.command.splice(..0, prefix);
    }
}

/// The image's `HOME` if that is an absolute path, and otherwise the usual one for the user.
fn home_of(user: &User, login: &str, defaults: &Defaults) -> String {
    let mut last_first = defaults.env.iter().flatten().rev();
    match last_first.find_map(|variable| variable.strip_prefix("HOME=")) {
        Some(home) if home.starts_with('/') => home.to_owned(),
        _ if user.uid == 0 => "/root".to_owned(),
        _ => format!("/home/{login}"),
    }
}

fn append_driver_to_library_path(process: &mut Process) {
    let current = process.variable("LD_LIBRARY_PATH").unwrap_or_default().as_encoded_bytes();
    let driver_dir = DRIVER_LIBRARIES.as_bytes();
    if current.split(|&byte| byte == b':').any(|dir| dir == driver_dir) {
        return;
    }
    let separator: &[u8] = if current.is_empty() { b"" } else { b":" };
    let variable = [b"LD_LIBRARY_PATH=", current, separator, driver_dir].concat();
    process.spec.environment.push(OsText(variable));
}

fn to_os_texts(list: &Option<Vec<String>>) -> Vec<OsText> {
    list.iter().flatten().map(|text| text.as_str().into()).collect()
}

/// The user's name if it is safe in a path and in `/etc/passwd`, and otherwise their uid.
fn login_of(user: &User) -> String {
    let is_safe = user.name.starts_with(|c: char| c.is_alphanumeric() || c == '_')
        && user.name.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
    if is_safe { user.name.clone() } else { user.uid.to_string() }
}
