//! `berth login` and `berth logout`.

use std::os::unix::fs::DirBuilderExt;

use anyhow::{Context, Result};

use crate::{
    cli::{
        client::{ELECTION_PATIENCE, Waiting, failure},
        flags::values::Secret,
        home::{CERTIFICATE, MASTERS, folder, route_to},
        output::print::say,
    },
    os::if_present,
    rpc::{Address, Token, transport},
};

#[derive(clap::Args)]
pub struct Args {
    /// The masters, as HOST:PORT[,HOST:PORT...]
    #[arg(value_name = "ADDR")]
    address: Address,
    /// From `berth token create --user NAME`
    #[arg(long, env = "BERTH_TOKEN", hide_env_values = true, value_parser = Secret)]
    token: Token,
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
        if_present(fs_err::remove_file(path))?;
    }
    Ok(0)
}
