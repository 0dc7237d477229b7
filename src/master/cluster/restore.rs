//! Builds the state machine from what the store has.
//!
//! Stored times are wall times, and waits go on from them by the monotonic clock. The wall clock may
//! have been set back meanwhile, so no wait is taken to have begun in the future.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Agent, AgentRecord, Cluster, Settings, Snapshot, StoredJob,
    state::{Avoidance, Batch, LiveJob},
    tasks::retry_pause,
};
use crate::{
    model::{MonotonicTime, Now, Task, TaskId, TaskState, Time},
    scheduler::Scheduler,
};

impl Cluster {
    pub fn restore(snapshot: Snapshot, settings: Settings, now: Now, random: u128) -> Self {
        let named = |record: AgentRecord| (record.info.name.clone(), Agent::new(record));
        let newest = snapshot.jobs.iter().map(newest_time).max();
        let mut cluster = Self {
            head: snapshot.head,
            scheduler: Scheduler::new(settings.queues.clone()),
            settings,
            now,
            record_time: now.wall,
            restored_at: now.wall,
            apparent_downtime_ms: newest.map_or(0, |newest| now.wall.0.saturating_sub(newest.0)),
            attempt_id_state: random,
            jobs: BTreeMap::new(),
            environments: BTreeMap::new(),
            kept_environments: BTreeSet::new(),
            backlogs: BTreeMap::new(),
            ledger: snapshot.ledger,
            fair_share_due: now.monotonic,
            uids: BTreeMap::new(),
            reservations: snapshot.reservations,
            idle_clocks: BTreeMap::new(),
            audit_count: 0,
            counters: Default::default(),
            dependents: BTreeSet::new(),
            throttles: BTreeMap::new(),
            avoidances: BTreeMap::new(),
            gang_deadlines: BTreeSet::new(),
            retry_timers: BTreeSet::new(),
            begin_times: BTreeSet::new(),
            agents: snapshot.agents.into_iter().map(named).collect(),
            awaited_agents: BTreeSet::new(),
            removed_agents: snapshot.removed_agents,
            credentials: snapshot.credentials,
            sessions: BTreeMap::new(),
            batch: Batch::default(),
        };
        for name in cluster.agents.keys().cloned().collect::<Vec<_>>() {
            cluster.update_offer(&name);
        }
        for kept in snapshot.kept_environments {
            cluster.keep_environment(kept);
        }
        for stored in snapshot.jobs {
            cluster.restore_job(stored);
        }
        cluster.apply_denials();
        cluster.sync_reservations();
        cluster
    }

    fn restore_job(&mut self, StoredJob { job, secrets, tasks }: StoredJob) {
        let now = self.now;
        let states: Vec<(TaskId, TaskState)> = tasks.iter().map(|t| (t.id, t.state)).collect();
        let waiting_since = job.status.waiting_since.map(|since| now.to_monotonic(since));
        if !job.status.failed_agents.is_empty() {
            self.avoidances.insert(job.id, Avoidance::default());
        }
        self.add_job(LiveJob {
            placed_count: 0,
            ended_count: tasks.iter().filter(|task| task.state.has_ended()).count(),
            waiting_since: waiting_since.map(|since| since.min(now.monotonic)),
            retry_times: tasks.iter().filter_map(|task| retry_time(task, now)).collect(),
            job,
            secrets,
            tasks,
        });
        for (id, state) in states {
            if state == TaskState::Pending {
                self.enqueue(id);
            } else if state.is_placed() {
                self.occupy(id);
            }
        }
    }
}

fn newest_time(StoredJob { job, tasks, .. }: &StoredJob) -> Time {
    let attempts = tasks.iter().flat_map(|task| &task.attempts);
    attempts
        .map(|attempt| attempt.ended.unwrap_or(attempt.placed))
        .fold(job.status.submitted, Time::max)
}

/// The task's index, and when its pause before a retry ends.
fn retry_time(task: &Task, now: Now) -> Option<(u32, MonotonicTime)> {
    let stored = task.not_before.filter(|_| task.state == TaskState::Pending)?;
    let latest = now.monotonic.plus(retry_pause(task.retries_used.max(task.host_faults)));
    Some((task.id.index, now.to_monotonic(stored).min(latest)))
}
