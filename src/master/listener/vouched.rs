//! Connections over which an agent forwards a caller on its own socket.

use std::io;

use crate::{
    master::{
        access::Identity,
        cluster::{Account, Holder},
    },
    model::printable,
    rpc::{
        pb::{Vouch, VouchReply},
        transport::Duplex,
        vouching,
    },
};

/// `UID_MIN` of login.defs(5). The accounts below it belong to services, such as etcd.
const FIRST_ORDINARY_UID: u32 = 1000;
const NOBODY_UID: u32 = 65_534;

/// Learns from `peer` whom it forwards. Gives `None` if it has told the peer that it refuses.
pub async fn identify(
    stream: &mut impl Duplex,
    peer: Identity,
    trusts_agents: bool,
) -> io::Result<Option<Identity>> {
    let agent = match peer {
        Identity::Certified { holder: Holder::Agent { name, .. }, .. } => name,
        _ => return refuse(stream, "this host's agent is not in the cluster", true).await,
    };
    if !trusts_agents {
        let why =
            "the master runs without --trust-agents, so this host's agent cannot say who you are";
        return refuse(stream, why, true).await;
    }
    vouching::send(stream, VouchReply::default()).await?;
    let Vouch { name, uid } = vouching::receive(stream).await?;
    if is_operator(uid) {
        return refuse(stream, "no agent may speak for root or for the master's user", true).await;
    }
    if uid < FIRST_ORDINARY_UID || uid == NOBODY_UID {
        let why = format!("no agent may speak for uid {uid}, which is a system account");
        return refuse(stream, &why, true).await;
    }
    tracing::debug!("agent {agent} vouches for {}", printable(&name));
    match Identity::Vouched(Account { name, uid }).checked_against_accounts().await? {
        Identity::Mismatched(why) => refuse(stream, &why, false).await,
        user => vouching::send(stream, VouchReply::default()).await.map(|()| Some(user)),
    }
}

fn is_operator(uid: u32) -> bool {
    [0, rustix::process::geteuid().as_raw()].contains(&uid)
}

async fn refuse(
    stream: &mut impl Duplex,
    why: &str,
    needs_login: bool,
) -> io::Result<Option<Identity>> {
    vouching::send(stream, VouchReply { refusal: why.to_owned(), needs_login }).await?;
    Ok(None)
}
