//! `berth login` and `berth logout`.

use std::os::unix::fs::DirBuilderExt;

use anyhow::{Context, Result};

use crate::{
    cli::{
        client::{ELECTION_TIMEOUT, Waiting, failure},
        flags::values::TokenParser,
        output::print::say,
        saved_login::{self, ADDRESS_FILE, CERTIFICATE_FILE},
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
    #[arg(long, env = "BERTH_TOKEN", hide_env_values = true, value_parser = TokenParser)]
    token: Token,
}

pub async fn login(Args { address, token }: Args) -> Result<u8> {
    let dir =
        saved_login::directory().context("there is no home to keep the login in; set HOME")?;
    // Check that the login can be saved before the token is used up.
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    made.and_then(|()| tempfile::tempfile_in(&dir))
        .with_context(|| format!("cannot write in {}", dir.display()))?;
    let route = saved_login::route_to(address);
    let key = rcgen::KeyPair::generate()?;
    let mut waiting = Waiting::new();
    let name = loop {
        match route.join(&token, &key, None).await {
            Err(status)
                if transport::is_transient(&status)
                    && waiting.since.elapsed() < ELECTION_TIMEOUT =>
            {
                waiting.pause(status).await
            }
            joined => break joined.map_err(failure)?,
        }
    };
    fs_err::write(dir.join(ADDRESS_FILE), format!("{}\n", route.address))?;
    say(format_args!("berth: logged in to {} as {name}", route.address));
    Ok(0)
}

pub fn logout() -> Result<u8> {
    if let Some(dir) = saved_login::directory() {
        if_present(fs_err::remove_file(dir.join(ADDRESS_FILE)))?;
        if_present(fs_err::remove_file(dir.join(CERTIFICATE_FILE)))?;
    }
    Ok(0)
}
