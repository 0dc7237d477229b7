//! The state machine's tests, and what they share.

mod clocks;
mod deferral;
mod fair_share;
mod idle_gpus;
mod job_changes;
mod launch_failures;
mod ledger;
mod registration;
mod sharing;
mod tasks;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use uuid::Uuid;

use super::*;
use crate::{
    model::{
        AgentMessage, AttemptId, Event, JobSpec, JobState, Launch, MasterMessage, MonotonicTime,
        Now, Outcome, Quantities, Reason, Resources, Subject, Target, TaskSpec, TaskState, Time,
        Update, User,
    },
    rpc::{pb, resource_list},
};

const TIMEOUT: Duration = Duration::from_secs(60);

fn empty() -> Snapshot {
    let head = Head { cluster_id: "c".into(), epoch: 1, last_job: 0, last_seq: 0 };
    Snapshot {
        head,
        agents: Vec::new(),
        removed_agents: BTreeSet::new(),
        credentials: Credentials::default(),
        ledger: Default::default(),
        reservations: Default::default(),
        jobs: Vec::new(),
        kept_environments: BTreeSet::new(),
    }
}

fn cluster() -> Cluster {
    let settings = Settings {
        agent_timeout: TIMEOUT,
        gang_patience: 2 * TIMEOUT,
        queues: Arc::default(),
        has_peers: false,
        keep_environments: Duration::ZERO,
        idle_after: Duration::ZERO,
    };
    Cluster::restore(empty(), settings, Now::default(), 1)
}

/// Both clocks at this many milliseconds.
fn at(millis: i64) -> Now {
    Now { wall: Time(millis), monotonic: MonotonicTime(millis) }
}

/// A new master, with what `cluster` has stored.
fn restarted(cluster: &Cluster, now: Now) -> Cluster {
    let stored = |live: &state::LiveJob| StoredJob {
        job: live.job.clone(),
        secrets: live.secrets.clone(),
        tasks: live.tasks.clone(),
    };
    let snapshot = Snapshot {
        head: cluster.head.clone(),
        agents: cluster.agents().map(|agent| agent.record.clone()).collect(),
        jobs: cluster.jobs.values().map(Box::as_ref).map(stored).collect(),
        ledger: cluster.ledger.clone(),
        reservations: cluster.reservations.clone(),
        ..empty()
    };
    Cluster::restore(snapshot, cluster.settings.clone(), now, 2)
}

/// Only what the protocol requires, and the resources.
fn registration(name: &str, resources: &str) -> pb::Register {
    let resources = resource_list(&resources.parse().unwrap());
    pb::Register {
        name: name.into(),
        agent_id: name.into(),
        boot_id: "boot".into(),
        resources,
        ..Default::default()
    }
}

fn register(cluster: &mut Cluster, session: SessionId, register: pb::Register) -> Effects {
    cluster
        .on_agent_message(session, AgentMessage::Register(Box::new(register.try_into().unwrap())));
    cluster.finish_batch()
}

fn job(resources: &str, task_count: u32) -> JobSpec {
    let task = TaskSpec {
        resources: resources.parse::<Resources>().unwrap().total(),
        ..Default::default()
    };
    JobSpec { task_count, ..JobSpec::new(String::new(), task) }
}

fn launches(effects: Effects) -> Vec<(SessionId, Launch)> {
    let launch = |(session, message)| match message {
        MasterMessage::Launch(launch) => Some((session, *launch)),
        _ => None,
    };
    effects.messages.into_iter().filter_map(launch).collect()
}

fn report(
    cluster: &mut Cluster,
    session: SessionId,
    attempt: AttemptId,
    state: TaskState,
) -> Effects {
    let reason = (state == TaskState::Failed).then_some(Reason::ExitCode);
    let outcome = Outcome { reason, ..Default::default() };
    let update = Update {
        uuid: Uuid::nil(),
        attempt,
        state,
        time: Time(0),
        outcome,
        gpus: Vec::new(),
        usage: None,
    };
    cluster.on_agent_message(session, AgentMessage::Update(update));
    cluster.finish_batch()
}

fn states(effects: &Effects) -> String {
    let name = |event: &Event| match event.subject {
        Subject::Job(state) => state.to_string(),
        Subject::Task { state, .. } => state.to_string(),
        Subject::Action(action) => action.to_string(),
    };
    effects.events().map(name).collect::<Vec<_>>().join(" ")
}

fn refusal(effects: &Effects) -> &str {
    match &effects.messages[..] {
        [(_, MasterMessage::Refused { message, .. })] if effects.changes.is_empty() => message,
        other => panic!("expected a refusal alone, got {other:?}"),
    }
}

/// One agent in session 1, which runs the one task of job 1.
fn running(spec: JobSpec) -> (Cluster, AttemptId) {
    let mut cluster = cluster();
    register(&mut cluster, 1, registration("a", "cpus:1"));
    cluster.submit(User::root(), spec, None);
    let attempt = launches(cluster.finish_batch())[0].1.id;
    report(&mut cluster, 1, attempt, TaskState::Running);
    (cluster, attempt)
}

fn reporting(attempt: AttemptId, register: pb::Register) -> pb::Register {
    let attempts =
        vec![pb::AttemptReport { attempt_id: attempt.to_string(), ..Default::default() }];
    pb::Register { attempts, ..register }
}

fn with_queues(file: &str) -> Cluster {
    let mut cluster = cluster();
    cluster.set_queues(
        crate::files::queues::interpret(&crate::files::yaml::parse(file).unwrap()).unwrap().into(),
    );
    cluster
}

fn numbered_user(uid: u32) -> User {
    User { name: format!("user{uid}"), uid, gid: uid, groups: Vec::new() }
}
