//! What users do to their live jobs.

use std::time::Duration;

use super::workload;
use crate::{
    master::cluster::Cluster,
    model::{GPUS, JobId, JobUpdate, NewTime, Scalar, Target, Time, User},
};

pub enum JobChange {
    Update(JobUpdate),
    Hold,
    Release,
    Requeue(Option<u32>),
}

impl JobChange {
    pub fn random(random: &mut fastrand::Rng, now: Time) -> Self {
        let seconds = Duration::from_secs(random.u64(1..30));
        let nothing = JobUpdate::default();
        Self::Update(match random.u32(..14) {
            0 | 1 => return Self::Hold,
            2..=4 => return Self::Release,
            5 | 6 => return Self::Requeue(random.bool().then_some(0)),
            7 | 8 => JobUpdate { time: Some(NewTime::Extra(seconds)), ..nothing },
            9 | 10 => JobUpdate { time: Some(NewTime::Limit(seconds)), ..nothing },
            11 => JobUpdate { priority: Some(random.i32(-1..=1)), first: random.bool(), ..nothing },
            12 => JobUpdate { begin: Some(now.plus(seconds / 4)), ..nothing },
            _ => JobUpdate {
                queue: Some(workload::queue(random)),
                resources: [(GPUS.to_owned(), Scalar::whole(random.u64(..2)))].into(),
                ..nothing
            },
        })
    }

    /// A change that is refused must leave no trace.
    pub fn apply(&self, master: &mut Cluster, job: JobId, caller: &User) {
        let before = (master.last_seq(), master.job(job).cloned());
        let result = match self {
            Self::Update(update) => master.update(job, update, caller).map(drop),
            Self::Hold => master.hold(job, caller),
            Self::Release => master.release_hold(job, caller),
            Self::Requeue(index) => master.requeue(Target { job, index: *index }, caller),
        };
        let has_event = master.last_seq() > before.0;
        assert!(result.is_ok() || !has_event, "a refused change of job {job} is an event");
        assert!(
            has_event || master.job(job) == before.1.as_ref(),
            "job {job} has changed with no event"
        );
    }
}
