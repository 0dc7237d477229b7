//! The files in which `berth login` saves a login, in the user's configuration directory.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

use crate::rpc::{Address, Route};

/// Holds the user's key and certificate.
pub const CERTIFICATE_FILE: &str = "login.pem";
/// Holds the masters' addresses, as `--master` takes them.
pub const ADDRESS_FILE: &str = "master";

/// `$XDG_CONFIG_HOME/berth`, or else `~/.config/berth`.
pub fn directory() -> Option<PathBuf> {
    let config_home = match env::var_os("XDG_CONFIG_HOME").map(PathBuf::from) {
        Some(dir) if dir.is_absolute() => dir,
        _ => env::home_dir()?.join(".config"),
    };
    Some(config_home.join("berth"))
}

/// A route that authenticates with the saved certificate, if it goes over TCP.
pub fn route_to(address: Address) -> Route {
    let credentials = match address {
        // Without HOME, finding the directory takes a user lookup, which may hang.
        Address::Socket(_) => PathBuf::new(),
        Address::Hosts(_) => directory().unwrap_or_default().join(CERTIFICATE_FILE),
    };
    Route { address, credentials, master_uid: None }
}

/// The masters that this user has logged in to, if any.
pub fn address() -> Result<Option<Address>> {
    let Some(path) = directory().map(|dir| dir.join(ADDRESS_FILE)).filter(|path| path.exists())
    else {
        return Ok(None);
    };
    let address = fs_err::read_to_string(&path)?.trim_start_matches('\u{feff}').trim().parse();
    address.map(Some).with_context(|| format!("{} is damaged; log in again", path.display()))
}
