//! Why jobs wait. Worked out when asked, and never stored.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cluster, LiveJob};
use crate::{
    model::{JobId, TaskState, units::format_duration},
    scheduler::Wait,
};

const AWAITED_JOBS_SHOWN: usize = 5;

#[derive(Default)]
pub struct Explanation {
    pub message: String,
    /// The part of it that holds for each waiting task.
    pub of_task: Option<String>,
    pub fits_no_agent: bool,
}

impl Cluster {
    /// For those of the jobs that wait.
    pub fn explain(&self, asked: &BTreeSet<JobId>) -> BTreeMap<JobId, Explanation> {
        let mut waits = self.scheduler.explain(asked.iter().copied(), self.now);
        let is_any_misfit = waits.values().any(|wait| wait.fits_no_agent);
        let trouble = self.agents.iter().take_while(|_| is_any_misfit).find_map(|(name, agent)| {
            Some(format!(
                "; on {name}, {}",
                agent.record.info.gpu_problem.as_ref()?.lines().next()?
            ))
        });
        let outage = self.why_no_gpu_serves();
        let explain = |&id: &JobId| {
            let live = self.jobs.get(&id)?;
            let Some(Wait { message: why, fits_no_agent }) = waits.remove(&id) else {
                return Some((
                    id,
                    Explanation { message: self.other_delay(live)?, ..Default::default() },
                ));
            };
            let trouble = if fits_no_agent { &trouble } else { &outage };
            let wants_gpus = live.spec.task.gpu_units().is_some();
            let why = why + trouble.as_deref().filter(|_| wants_gpus).unwrap_or_default();
            let (ready, all) = (self.scheduler.waiting(id), live.tasks.len());
            let message = if ready < all {
                format!("{ready} of {all} tasks wait: {why}")
            } else {
                why.clone()
            };
            Some((id, Explanation { message, of_task: Some(why), fits_no_agent }))
        };
        asked.iter().filter_map(explain).collect()
    }

    /// If every GPU is withheld, why the first is. Without that, the fleet would only seem busy.
    fn why_no_gpu_serves(&self) -> Option<String> {
        let mut first = None;
        for (name, agent) in &self.agents {
            for gpu in &agent.record.info.gpus {
                let withheld = agent.busy_gpus.get(&gpu.uuid)?;
                first.get_or_insert((name, gpu.index, withheld.why.lines().next()?));
            }
        }
        first.map(|(name, index, why)| format!("; on {name}, GPU {index} is withheld: {why}"))
    }

    fn other_delay(&self, LiveJob { job, tasks, .. }: &LiveJob) -> Option<String> {
        if !job.awaits.is_empty() {
            let shown: Vec<String> =
                job.awaits.iter().take(AWAITED_JOBS_SHOWN).map(u64::to_string).collect();
            let more = job.awaits.len() - shown.len();
            let more = if more > 0 { format!(" and {more} more") } else { String::new() };
            return Some(format!("waiting for job {}{more} to complete", shown.join(", ")));
        }
        let of_task = tasks.iter().find_map(|task| match task.state {
            TaskState::Unreachable => {
                Some(format!("agent {} is unreachable", task.current_run()?.agent))
            }
            TaskState::Pending => {
                let pause = task.not_before?.since(self.now);
                Some(format!("task {} is retried in {}", task.id, format_duration(pause)))
            }
            TaskState::Starting => {
                Some(format!("task {}: {}", task.id, self.sample_of(task)?.note.as_ref()?))
            }
            _ => None,
        });
        of_task.or(job.restart.map(|_| "it starts again once all its tasks have ended".to_owned()))
    }
}
