//! GPU-hours, granted and busy, by user and queue.

use std::collections::BTreeMap;

use tonic::Status;

use super::Master;
use crate::{
    master::store::JobFilter,
    model::{GPUS, Job, MIG_PREFIX, Task, Time},
    rpc::pb,
};

/// By user and queue.
type Totals = BTreeMap<(String, String), pb::UsageTotal>;

pub async fn totals(master: &Master, since: Option<Time>) -> Result<Vec<pb::UsageTotal>, Status> {
    let filter =
        JobFilter { includes_ended: true, user: None, state: None, not_ended_before: since };
    let (mut totals, mut after, window) =
        (Totals::new(), 0, (since.unwrap_or_default(), Time::now()));
    loop {
        let filter = filter.clone();
        let mut jobs = master.read(move |store| store.jobs_after(after, &filter)).await?;
        let Some(last) = jobs.last() else { return Ok(totals.into_values().collect()) };
        after = last.id;
        jobs.retain(|job| units(job) != (0.0, 0.0));
        for job in jobs {
            let id = job.id;
            let mut tasks = master.read(move |store| store.tasks(id)).await?;
            if !job.state.has_ended() {
                let samples =
                    master.engine.call(move |core| Ok(core.cluster.samples_of(id))).await?;
                for (task, sample) in
                    tasks.iter_mut().filter_map(|t| samples.get(&t.id.index).map(|s| (t, s)))
                {
                    task.runs.last_mut().into_iter().for_each(|run| run.usage = sample.usage);
                }
            }
            tasks.iter().for_each(|task| add(&mut totals, &job, task, window));
        }
    }
}

/// The GPUs and the MIG instances of each of its tasks.
fn units(job: &Job) -> (f64, f64) {
    let instances = job.resources.iter().filter(|(name, _)| name.starts_with(MIG_PREFIX)).count();
    (job.resources.get(GPUS).thousandths() as f64 / 1000.0, instances as f64)
}

fn add(totals: &mut Totals, job: &Job, task: &Task, (from, until): (Time, Time)) {
    for run in task.runs.iter().filter(|run| run.started) {
        let is_live = run.attempt == task.attempt && task.state.is_placed();
        let Some(end) = run.ended.or(is_live.then_some(until)) else { continue };
        let seconds = end.since(run.placed.max(from).max(job.submitted)).as_secs_f64();
        let ((gpus, instances), (user, queue)) =
            (units(job), (job.user.name.clone(), job.queue.clone()));
        if end >= from {
            let total = totals
                .entry((user.clone(), queue.clone()))
                .or_insert_with(|| pb::UsageTotal { user, queue, ..Default::default() });
            total.granted_seconds += gpus * seconds;
            total.mig_seconds += instances * seconds;
            if let Some(percent) = run.usage.mean_gpu_utilization {
                total.measured_seconds += gpus * seconds;
                total.busy_seconds += gpus * seconds * f64::from(percent) / 100.0;
            }
        }
    }
}
