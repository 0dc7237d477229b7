//! Finds the account on this host of a user who submitted on another.

use crate::{
    model::User,
    os::accounts::{self, AccountError},
};

/// A gid from another host may mean another group here, so only this host's groups count.
pub async fn find(user: &User) -> Result<User, AccountError> {
    let local = accounts::resolver().find(&user.name, Some(user.uid)).await?;
    Ok(if local.groups.contains(&user.gid) { User { gid: user.gid, ..local } } else { local })
}
