//! The calls about queues: their use, their users' standings, and their reload.

use std::collections::BTreeMap;

use tonic::Status;

use super::{Master, views};
use crate::{
    master::{cluster::Cluster, engine::Core},
    model::{CPUS, GPUS, Scalar},
    rpc::{encode_quantities, pb},
};

pub async fn list(master: &Master) -> Result<Vec<pb::Queue>, Status> {
    let reload_error = master.queue_file.reload_error().unwrap_or_default();
    let list = |Core { cluster, .. }: &mut Core| {
        let mut queues: Vec<pb::Queue> = cluster.queue_use().map(views::queue).collect();
        let offers =
            cluster.agents().map(|agent| (&*agent.record.info.name, &agent.record.info.resources));
        if let Some(root) = queues.first_mut() {
            root.warnings = cluster.settings.queues.warnings(offers);
            root.reload_error = reload_error;
        }
        Ok(queues)
    };
    master.engine.call(list).await
}

pub fn standings(cluster: &Cluster) -> Vec<pb::Standing> {
    let all = cluster.standings();
    let mut sums: BTreeMap<&str, f64> = BTreeMap::new();
    for one in &all {
        *sums.entry(&one.queue).or_default() += one.standing.share;
    }
    let hours = |amount: Scalar| amount.thousandths() as f64 / 1000.0;
    let views = all.iter().map(|one| pb::Standing {
        queue: one.queue.clone(),
        user: one.user.clone(),
        used: encode_quantities(&one.standing.used),
        gpu_hours: hours(one.past.get(GPUS)),
        cpu_hours: hours(one.past.get(CPUS)),
        share: one.standing.share / sums[&*one.queue].max(f64::MIN_POSITIVE),
    });
    views.collect()
}

pub async fn reload(master: &Master, by: String) -> Result<(), Status> {
    let file = master.queue_file.clone();
    file.reload().await.map_err(Status::invalid_argument)?;
    let apply = move |core: &mut Core| {
        core.cluster.reload_queues(file.queues(), &by);
        Ok(())
    };
    master.engine.change(apply).await
}
