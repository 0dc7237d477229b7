//! Where a login is kept.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

use crate::rpc::{Address, Route};

pub const CERTIFICATE: &str = "login.pem";
pub const MASTERS: &str = "master";

pub fn folder() -> Option<PathBuf> {
    let given = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(given.or_else(|| Some(env::home_dir()?.join(".config")))?.join("berth"))
}

pub fn route_to(address: Address) -> Route {
    Route { address, credentials: folder().unwrap_or_default().join(CERTIFICATE), master_uid: None }
}

/// Those that this user has logged in to.
pub fn masters() -> Result<Option<Address>> {
    let Some(path) = folder().map(|dir| dir.join(MASTERS)).filter(|path| path.exists()) else {
        return Ok(None);
    };
    let address = fs_err::read_to_string(&path)?.trim_start_matches('\u{feff}').trim().parse();
    address.map(Some).with_context(|| format!("{} is damaged; log in again", path.display()))
}
