//! `berth login` and `berth logout`, and where a login is kept.

use std::{env, io, os::unix::fs::DirBuilderExt, path::PathBuf};

use anyhow::{Context, Result};

use super::{
    client::{ELECTION_PATIENCE, Waiting, failure},
    daemon_flags::Secret,
    terminal::say,
};
use crate::rpc::{Address, Route, Token, transport};

const CERTIFICATE: &str = "login.pem";
const MASTERS: &str = "master";

#[derive(clap::Args)]
pub struct Args {
    /// The masters, as HOST:PORT[,HOST:PORT...]
    #[arg(value_name = "ADDR")]
    address: Address,
    /// From `berth token create --user NAME`
    #[arg(long, env = "BERTH_TOKEN", hide_env_values = true, value_parser = Secret)]
    token: Token,
}

fn folder() -> Option<PathBuf> {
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

pub async fn login(Args { address, token }: Args) -> Result<u8> {
    let dir = folder().context("there is no home to keep the login in; set HOME")?;
    // Before the token is used up.
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    made.and_then(|()| tempfile::tempfile_in(&dir))
        .with_context(|| format!("cannot write in {}", dir.display()))?;
    let (route, key, mut waiting) =
        (route_to(address), rcgen::KeyPair::generate()?, Waiting::new());
    let name = loop {
        match route.join(&token, &key, None).await {
            Err(status)
                if transport::is_transient(&status)
                    && waiting.since.elapsed() < ELECTION_PATIENCE =>
            {
                waiting.pause(status).await
            }
            joined => break joined.map_err(failure)?,
        }
    };
    fs_err::write(dir.join(MASTERS), format!("{}\n", route.address))?;
    say(format_args!("berth: logged in to {} as {name}", route.address));
    Ok(0)
}

pub fn logout() -> Result<u8> {
    for path in folder().iter().flat_map(|dir| [MASTERS, CERTIFICATE].map(|name| dir.join(name))) {
        match fs_err::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            removed => removed?,
        }
    }
    Ok(0)
}
