//! `ListImages` and `PruneImages`: asks each agent through a tunnel, and hides others' images.

use tokio::{task::JoinSet, time::timeout};
use tonic::{Request, Status};

use super::{
    Answer, Master,
    tunnel::{AuthorizedCall, DIAL_BACK_TIMEOUT, no_answer},
};
use crate::{
    master::{access::Caller, cluster::AgentError, engine::Core},
    rpc::{
        non_empty, pb,
        transport::Replies,
        tunnel::{DESCRIBE_IMAGES, decode, encode, last_frame},
    },
};

const AGENTS_ASKED_AT_ONCE: usize = 64;

/// The access rules have already settled whether the caller may prune.
pub fn describe(
    master: &Master,
    request: Request<pb::ImagesRequest>,
    query: pb::DescribeImagesRequest,
) -> Answer<Replies<pb::ImageCache>> {
    let caller = Caller::of(&request)?;
    let caller_uid = caller.identity.uid();
    let only_agent = non_empty(request.into_inner().agent);
    master.stream(caller_uid, |client| {
        let master = master.clone();
        async move {
            for batch in agent_names(&master, only_agent).await?.chunks(AGENTS_ASKED_AT_ONCE) {
                let mut calls = JoinSet::new();
                for agent in batch {
                    calls.spawn(ask_agent(master.clone(), agent.clone(), caller_uid, query));
                }
                for mut cache in calls.join_all().await {
                    cache.images.retain(|image| caller.may_see_details_of(owner_of(image)));
                    if client.send(Ok(cache)).await.is_err() {
                        return Ok(());
                    }
                }
            }
            Ok(())
        }
    })
}

/// Root, if the agent does not say.
fn owner_of(image: &pb::CachedImage) -> u32 {
    image.user.as_ref().and_then(|user| user.uid).unwrap_or(0)
}

async fn agent_names(master: &Master, only: Option<String>) -> Result<Vec<String>, Status> {
    let list = |core: &mut Core| {
        Ok(core.cluster.agents().map(|agent| agent.record.info.name.clone()).collect())
    };
    let names: Vec<String> = master.engine.call(list).await?;
    match only {
        None => Ok(names),
        Some(name) if names.contains(&name) => Ok(vec![name]),
        Some(name) => Err(Status::not_found(AgentError::Unknown(name).to_string())),
    }
}

/// A failure goes into the answer, so that one agent does not fail the whole listing.
async fn ask_agent(
    master: Master,
    agent: String,
    caller_uid: Option<u32>,
    query: pb::DescribeImagesRequest,
) -> pb::ImageCache {
    let method = DESCRIBE_IMAGES.to_owned();
    let call =
        AuthorizedCall { agent_id: None, agent: agent.clone(), attempt: None, method, caller_uid };
    let ask = async {
        let mut tunnel =
            call.open(master, last_frame(encode(query)), tokio_stream::empty()).await?;
        decode(tunnel.next_reply().await?.ok_or_else(no_answer)?)
    };
    // The timeout covers the reply too, since an agent may be stuck on its disk.
    match timeout(DIAL_BACK_TIMEOUT, ask).await.unwrap_or_else(|_| Err(no_answer())) {
        Ok(cache) => pb::ImageCache { agent, ..cache },
        Err(status) => {
            pb::ImageCache { agent, error: status.message().to_owned(), ..Default::default() }
        }
    }
}
