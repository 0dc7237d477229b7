//! An agent on another host than its master: it joins with a token, and keeps its certificate fresh.

use std::{io, time::Duration};

use rcgen::KeyPair;
use tokio::task::spawn_blocking;
use tonic::Status;

use crate::{
    model::AgentInfo,
    rpc::{Backoff, Credentials, Route, Token, transport},
};

/// A sleep does not notice the clock being set, or the host being suspended.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
const RENEWAL_PAUSE: Duration = Duration::from_secs(1);

/// The token stays in the agent's flags, and is not used while its certificate will do.
pub async fn join_if_needed(
    route: &Route,
    token: Option<&Token>,
    info: &AgentInfo,
) -> Result<(), String> {
    match (token, load_credentials(route).await) {
        (Some(token), Ok(own)) if own.pin == token.pin && !own.has_expired() => Ok(()),
        (Some(token), _) => join(route, token, info).await,
        (None, Ok(_)) => Ok(()),
        (None, Err(error)) if error.kind() == io::ErrorKind::NotFound => {
            Err("it has no certificate\n  help: give --join a token from `berth token create`"
                .into())
        }
        (None, Err(error)) => Err(error.to_string()),
    }
}

pub async fn join(route: &Route, token: &Token, info: &AgentInfo) -> Result<(), String> {
    let mut backoff = Backoff::default();
    let mut last_problem = None;
    let key = KeyPair::generate().map_err(|error| error.to_string())?;
    while let Err(status) = route.join(token, &key, Some(info)).await {
        let problem = transport::describe(&status);
        if !transport::is_transient(&status) {
            return Err(problem);
        } else if last_problem.replace(problem.clone()).is_none_or(|last| last != problem) {
            tracing::warn!("cannot join yet; trying again: {problem}");
        }
        backoff.pause().await;
    }
    tracing::info!("joined the cluster");
    Ok(())
}

pub async fn keep_renewing(route: &Route) {
    let mut is_failing = false;
    loop {
        let renew = async {
            let own = load_credentials(route).await?;
            if own.until_renewal().is_zero() {
                route.renew(route.dial().await?, &own.key).await?;
                tracing::info!("renewed the agent's certificate");
            }
            Ok::<_, Status>(own.until_renewal())
        };
        let renewed = renew.await;
        if let Some(status) = renewed.as_ref().err().filter(|_| !is_failing) {
            tracing::warn!(
                "cannot renew the agent's certificate yet: {}",
                transport::describe(status)
            );
        }
        is_failing = renewed.is_err();
        tokio::time::sleep(renewed.unwrap_or_default().clamp(RENEWAL_PAUSE, LONGEST_SLEEP)).await;
    }
}

async fn load_credentials(route: &Route) -> io::Result<Credentials> {
    let path = route.credentials.clone();
    spawn_blocking(move || Credentials::load(&path)).await?
}
