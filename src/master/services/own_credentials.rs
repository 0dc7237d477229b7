//! What a user who is no operator may do with tokens and logins: make, list and revoke their own.

use std::time::Duration;

use tonic::Status;

use super::views;
use crate::{
    master::{
        access::{Caller, Identity},
        cluster::{Account, Cluster, Revocation},
    },
    model::units::format_duration,
};

/// Of a user's logins and the unspent uses of their tokens, together.
const MAX_LOGINS: u64 = 10;
const MAX_TOKEN_LIFETIME: Duration = Duration::from_secs(86_400);

/// The only account whose tokens the caller may touch, or `None` for an operator.
pub async fn restriction(caller: &Caller) -> Result<Option<Account>, Status> {
    if caller.identity.is_operator() {
        return Ok(None);
    }
    let user = caller.clone().into_user().await?;
    Ok(Some(Account { name: user.name, uid: user.uid }))
}

/// `user` is empty for an agent's token.
pub fn check_request(
    caller: &Caller,
    own: &Account,
    user: &str,
    lifetime: Duration,
) -> Result<(), Status> {
    if user != own.name {
        Err(Status::permission_denied(format!(
            "only root and the master's own user may make a token for an agent or for another \
             user\n  help: make your own with `berth token create --user {}`",
            own.name
        )))
    } else if matches!(caller.identity, Identity::Vouched(_)) {
        // The login would outlast the agent's removal, and the end of `--trust-agents`.
        Err(Status::permission_denied(
            "a token cannot be made through an agent's socket\n  help: run this on a master's host",
        ))
    } else if lifetime > MAX_TOKEN_LIFETIME {
        let most = format_duration(MAX_TOKEN_LIFETIME);
        Err(Status::invalid_argument(format!(
            "your own token can last {most} at most\n  help: shorten --lifetime; the login that you \
             get for it renews itself"
        )))
    } else {
        Ok(())
    }
}

pub fn check_count(cluster: &Cluster, own: &Account, new_uses: u32) -> Result<(), Status> {
    let uses = |id: &String| cluster.credentials().tokens.get(id).map_or(1, |t| t.uses_left);
    let grants = views::grants(cluster);
    let held: u64 =
        grants.iter().filter(|g| g.user == own.name).map(|g| u64::from(uses(&g.id))).sum();
    if held + u64::from(new_uses) > MAX_LOGINS {
        return Err(Status::resource_exhausted(format!(
            "you may have {MAX_LOGINS} logins and unused tokens, and have {held}\n  help: see them \
             with `berth token list`, and end one with `berth token revoke ID`"
        )));
    }
    Ok(())
}

pub fn check_revocation(
    cluster: &Cluster,
    own: &Account,
    which: &Revocation,
) -> Result<(), Status> {
    let is_own = match which {
        Revocation::User(name) => *name == own.name,
        Revocation::Id(id) => {
            views::grants(cluster).iter().any(|g| g.id == *id && g.user == own.name)
        }
    };
    if !is_own {
        return Err(Status::permission_denied(
            "that is no token or login of yours, and only root and the master's own user may revoke \
             another's\n  help: see yours with `berth token list`",
        ));
    }
    Ok(())
}
