//! What agents report of their GPUs and their use. None of it is stored, but for each attempt's total.

use std::collections::{BTreeMap, VecDeque};

use super::{Agent, Cluster};
use crate::model::{
    Gpu, JobId, MasterMessage, Samples, Task, TaskId, TaskSample, Usage, printable,
};

/// Samples of each GPU's utilization that are kept.
const RECENT: usize = 36;

#[derive(Default)]
pub struct Observed {
    pub latest: Samples,
    /// By UUID, the oldest first.
    pub recent: BTreeMap<String, VecDeque<Option<u32>>>,
}

#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    #[error("there is no GPU {}\n  help: give a UUID from `berth gpus`", printable(.0))]
    Unknown(String),
    #[error("its agent, {0}, is not connected")]
    Away(String),
}

impl Agent {
    /// Keeps only what is about its own GPUs and tasks.
    pub(super) fn observe(&mut self, mut samples: Samples) {
        let (gpus, Observed { latest, recent }) = (&self.record.info.gpus, &mut self.observed);
        samples.gpus.retain(|uuid, _| gpus.iter().any(|gpu| gpu.uuid == *uuid));
        samples.attempts.retain(|id, _| self.attempts.contains_key(id));
        recent.retain(|uuid, _| samples.gpus.contains_key(uuid));
        for (uuid, sample) in samples.gpus.iter().filter(|_| !samples.is_interim) {
            let recent = recent.entry(uuid.clone()).or_default();
            recent.drain(..(recent.len() + 1).saturating_sub(RECENT));
            recent.push_back(sample.utilization);
        }
        for (id, sample) in &mut samples.attempts {
            sample.usage =
                sample.usage.or(latest.attempts.get(id).map(|old| old.usage).unwrap_or_default());
        }
        *latest = samples;
    }
}

impl Cluster {
    pub fn holders_of<'a>(
        &'a self,
        agent: &'a Agent,
        gpu: &'a String,
    ) -> impl Iterator<Item = TaskId> {
        let holds = |id: &TaskId| self.task(*id).is_some_and(|task| task.gpus.contains(gpu));
        agent.attempts.values().copied().filter(holds)
    }

    pub fn sample_of(&self, task: &Task) -> Option<&TaskSample> {
        let run = task.current_run().filter(|_| task.state.is_placed())?;
        self.agents.get(&run.agent)?.observed.latest.attempts.get(&run.id)
    }

    /// By their indexes.
    pub fn samples_of(&self, job: JobId) -> BTreeMap<u32, TaskSample> {
        let tasks = self.jobs.get(&job).into_iter().flat_map(|live| &live.tasks);
        tasks.filter_map(|task| Some((task.id.index, self.sample_of(task)?.clone()))).collect()
    }

    /// Comes before the attempt is discharged. `last` is what its agent has said of it at the end.
    pub(super) fn close_run(&mut self, id: TaskId, last: Usage) {
        let (now, seen) =
            (self.now, self.task(id).and_then(|task| self.sample_of(task)).map(|s| s.usage));
        let Some(task) = self.edit_task(id) else { return };
        if let Some(run) =
            task.runs.last_mut().filter(|run| run.attempt == task.attempt && run.ended.is_none())
        {
            (run.ended, run.usage) =
                (Some(task.ended.unwrap_or(now)), last.or(seen.unwrap_or_default()));
        }
    }

    /// Takes a UUID, or its last part as `berth show` prints it. Gives whether it was quarantined.
    pub fn resume_gpu(&mut self, uuid: &str) -> Result<bool, GpuError> {
        let is_meant = |gpu: &&Gpu| {
            let tail = gpu.uuid.rsplit('-').take(1);
            tail.chain([&*gpu.uuid]).any(|name| name.eq_ignore_ascii_case(uuid))
        };
        let found = self.agents.values_mut().find_map(|agent| {
            let gpu = agent.record.info.gpus.iter().find(is_meant)?.clone();
            Some((agent, gpu))
        });
        let (agent, gpu) = found.ok_or_else(|| GpuError::Unknown(uuid.to_owned()))?;
        let name = agent.record.info.name.clone();
        if agent.session.is_none() {
            return Err(GpuError::Away(name));
        }
        let mut was_quarantined = false;
        // It stays withheld until its agent says otherwise.
        for unit in agent.record.info.gpus.iter().filter(|unit| unit.index == gpu.index) {
            agent.busy_gpus.entry(unit.uuid.clone()).and_modify(|withheld| {
                was_quarantined |= std::mem::take(&mut withheld.is_quarantined)
            });
        }
        self.send(&name, MasterMessage::ResumeGpu(gpu.uuid));
        Ok(was_quarantined)
    }
}
