//! The ranks that steps have in this task, by the ids that their clients have given them.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::sync::watch;
use tonic::{Status, Streaming};
use uuid::Uuid;

use super::{
    exec_process::Init,
    rank::{Client, Rank, check_limits},
};
use crate::{model::units::MAX_DURATION, rpc::pb};

/// Of all steps together. Each may take a megabyte of the executor's memory.
const MAX_RANKS: usize = 256;
/// So many ids are remembered after their ranks, so that a start which comes twice or late runs
/// nothing.
const MAX_RETIRED_IDS: usize = 16 * MAX_RANKS;

#[derive(Clone, Default)]
pub struct Steps(watch::Sender<Ranks>);

#[derive(Default)]
struct Ranks {
    live: BTreeMap<Uuid, Arc<Rank>>,
    /// Oldest first.
    retired: VecDeque<Uuid>,
}

impl Ranks {
    fn retire(&mut self, id: Uuid) {
        self.live.remove(&id);
        if self.retired.len() == MAX_RETIRED_IDS {
            self.retired.pop_front();
        }
        self.retired.push_back(id);
    }
}

impl Steps {
    pub async fn serve(
        &self,
        init: Arc<Init>,
        mut requests: Streaming<pb::StepRequest>,
        client: &Client,
    ) -> Result<(), Status> {
        let broken = || Status::unavailable("the connection broke");
        let mut first = requests.message().await.ok().flatten().ok_or_else(broken)?;
        check_limits(&first)?;
        let id = first.rank_id.parse();
        let id = id.map_err(|_| Status::invalid_argument("a rank's id must be a UUID"))?;
        let live = self.0.borrow().live.get(&id).cloned();
        let rank = match (live, first.start.take()) {
            (Some(rank), _) => rank,
            (None, _) if first.release => {
                self.0.send_modify(|ranks| ranks.retire(id));
                return Ok(());
            }
            (None, Some(start)) if !self.0.borrow().retired.contains(&id) => {
                let timeout =
                    first.reconnect_timeout_ms.map_or(MAX_DURATION, Duration::from_millis);
                self.start(init, id, start, timeout)?
            }
            (None, _) => {
                return Err(Status::not_found(
                    "it was killed, because its client was cut off for too long\n  \
                     help: start the step from inside the same task or gang, where it waits for its client",
                ));
            }
        };
        rank.serve(first, requests, client).await
    }

    pub fn signal(&self, number: i32) {
        self.0.borrow().live.values().for_each(|rank| rank.signal(number));
    }

    /// Waits until every rank's client has all its output.
    pub async fn until_all_ended(&self) {
        self.0.subscribe().wait_for(|ranks| ranks.live.is_empty()).await.ok();
    }

    fn start(
        &self,
        init: Arc<Init>,
        id: Uuid,
        start: pb::ExecStart,
        reconnect_timeout: Duration,
    ) -> Result<Arc<Rank>, Status> {
        if self.0.borrow().live.len() >= MAX_RANKS {
            return Err(Status::resource_exhausted(format!(
                "the task has {MAX_RANKS} ranks already\n  help: start fewer, or wait for a step to end"
            )));
        }
        let rank = Arc::new(Rank::default());
        self.0.send_modify(|ranks| drop(ranks.live.insert(id, rank.clone())));
        let steps = self.clone();
        let running = rank.clone();
        tokio::spawn(async move {
            running.run(&init, start, reconnect_timeout).await;
            steps.0.send_modify(|ranks| ranks.retire(id));
        });
        Ok(rank)
    }
}
