//! Makes sure that the master is new enough. An older one would silently ignore the flags that it
//! does not know, and would run a held job at once.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tonic::{Code, Response};

use super::client::{Client, persist};
use crate::{model::PROTOCOL_REVISION, rpc::pb};

/// It outlasts a master's restart, or an election.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// `what` needs this version's master. Returns the name by which that knows the caller.
pub async fn require_current(client: &Client, what: &str) -> Result<String> {
    Ok(describe_current(client, what).await?.caller)
}

pub async fn describe_current(client: &Client, what: &str) -> Result<pb::DescribeMasterResponse> {
    let describe = |mut client: Client| async move {
        match client.describe_master(pb::DescribeMasterRequest {}).await {
            // A master denies any call that it does not know. If it has denied the caller and not
            // the call, it denies this one too.
            Err(status) if status.code() == Code::PermissionDenied => {
                client.list_queues(pb::ListQueuesRequest {}).await?;
                Ok(Response::new(pb::DescribeMasterResponse::default()))
            }
            described => described,
        }
    };
    let described = tokio::time::timeout(ANSWER_TIMEOUT, persist(client, describe)).await;
    let master = described.ok().context("the master has not answered")??;
    ensure!(
        master.protocol_revision >= PROTOCOL_REVISION,
        "the master is too old for {what}\n  help: upgrade Berth on the master's host"
    );
    Ok(master)
}
