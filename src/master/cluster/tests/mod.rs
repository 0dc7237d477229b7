mod clocks;
mod deferral;
mod fair_share;
mod idle_gpus;
mod job_changes;
mod launch_failures;
mod ledger;
mod sharing;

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

/// MESOS-4715: an idle agent was left with 2.22e-16 cpus in use, and that crashed the master.
#[test]
fn used_returns_to_exactly_zero_whatever_the_order() {
    for seed in 0..3 {
        let mut cluster = cluster();
        let mut random = fastrand::Rng::with_seed(seed);
        let offer =
            "cpus:7.3;cpus(system):0.7;mem:30155;mem(system):1000;disk:111570;ports:[80-32000]";
        for session in 0..15 {
            register(&mut cluster, session, registration(&format!("node{session}"), offer));
        }
        for shape in [
            "cpus:0.9;mem:878",
            "cpus:0.1;mem:33.3",
            "cpus:1.001;disk:0.007",
            "cpus:0.3;mem:4096.1",
        ] {
            cluster.submit(User::root(), job(shape, 150), None);
        }
        let mut live = launches(cluster.finish_batch());
        let mut ended = 0;
        assert!(cluster.agents().all(|agent| agent.used != Quantities::default()));
        while !live.is_empty() {
            let (session, launch) = live.swap_remove(random.usize(..live.len()));
            let state = if random.bool() { TaskState::Finished } else { TaskState::Failed };
            live.extend(launches(report(&mut cluster, session, launch.id, state)));
            ended += 1;
        }
        assert_eq!(ended, 600);
        assert!(cluster.agents().all(|agent| agent.used == Quantities::default()));
        (0..15)
            .for_each(|n| cluster.change_agent(&format!("node{n}"), AgentChange::Remove).unwrap());
        assert!(cluster.jobs.is_empty() && cluster.agents.is_empty());
    }
}

/// MESOS-7077: tasks that lacked a newer field crashed the master.
#[test]
fn tasks_of_an_older_agent_are_adopted_and_charged_to_the_default_queue() {
    let mut cluster = cluster();
    let attempt = AttemptId(Uuid::max());
    let mut older = reporting(attempt, registration("a", "cpus:4;gpus:1"));
    older.attempts[0].gpus = vec!["GPU-a".into()];
    older.attempts[0].task = Some(pb::TaskId { job: 41, index: 0 });
    register(&mut cluster, 1, older.clone());
    register(&mut cluster, 2, older);
    let adopted = cluster.job(42).unwrap();
    assert_eq!(
        (adopted.spec.queue.as_str(), adopted.user.uid, cluster.jobs.len()),
        ("root.default", 0, 1)
    );
    assert_eq!(cluster.agents["a"].used.to_string(), "gpus:1");

    cluster.submit(User::root(), job("cpus:1;gpus:1", 1), None);
    assert!(launches(cluster.finish_batch()).is_empty());
    assert_eq!(launches(report(&mut cluster, 2, attempt, TaskState::Finished)).len(), 1);
}

#[test]
fn adopted_shares_of_one_gpu_take_only_that_gpu() {
    let mut cluster = cluster();
    let mut agent = registration("a", "cpus:4;gpus:2");
    let share = |n| pb::AttemptReport {
        attempt_id: Uuid::from_u128(n).to_string(),
        resources: [("gpus".to_owned(), 250)].into(),
        gpus: vec!["GPU-a".into()],
        share_group: Some(0),
        ..Default::default()
    };
    agent.attempts = (1..=3).map(share).collect();
    register(&mut cluster, 1, agent);
    assert_eq!(cluster.agents["a"].used.to_string(), "gpus:0.75");
    cluster.submit(User::root(), job("cpus:1;gpus:1", 2), None);
    assert_eq!(launches(cluster.finish_batch()).len(), 1);
}

#[test]
fn an_adopted_share_keeps_other_users_off_its_gpu() {
    let mut cluster = cluster();
    let mut agent = registration("a", "cpus:4;gpus:2");
    register(&mut cluster, 1, agent.clone());
    let mut share = job("cpus:1", 1);
    share.task.resources.add(&[("gpus", "0.25".parse().unwrap())].into_iter().collect());
    share.task.gpu.is_share = true;
    let ana = User { uid: 1000, ..User::root() };
    cluster.submit(ana.clone(), share.clone(), None);
    let (_, stale) = launches(cluster.finish_batch()).remove(0);
    report(&mut cluster, 1, stale.id, TaskState::Running);

    // As after a restore: that task has long ended, and its group has gone to another user.
    agent.attempts = vec![pb::AttemptReport {
        attempt_id: Uuid::max().to_string(),
        resources: [("gpus".to_owned(), 250)].into(),
        gpus: vec!["GPU-a".into()],
        share_group: stale.grant.share_group,
        ..Default::default()
    }];
    register(&mut cluster, 2, agent);
    report(&mut cluster, 2, stale.id, TaskState::Finished);
    for (user, joins) in [(ana, false), (User::root(), true)] {
        cluster.submit(user, share.clone(), None);
        let (_, next) = launches(cluster.finish_batch()).remove(0);
        assert_eq!(next.grant.share_group == stale.grant.share_group, joins);
    }
}

#[test]
fn an_interim_sample_adds_no_point_to_a_gpus_graph() {
    let mut cluster = cluster();
    let mut agent = registration("a", "gpus:1");
    agent.gpus = vec![pb::Gpu { uuid: "GPU-a".into(), ..Default::default() }];
    register(&mut cluster, 1, agent);
    for is_interim in [false, true, true, false] {
        let gpus = [("GPU-a".to_owned(), Default::default())].into();
        let samples = pb::Samples { gpus, is_interim, ..Default::default() };
        cluster.on_agent_message(1, AgentMessage::Samples(samples.into()));
    }
    assert_eq!(cluster.agents["a"].observed.recent["GPU-a"].len(), 2);
}

#[test]
fn the_history_has_each_state_once_whatever_is_repeated_or_left_out() {
    let mut cluster = cluster();
    register(&mut cluster, 1, registration("a", "cpus:1"));
    cluster.submit(User::root(), job("cpus:1", 1), None);
    let attempt = launches(cluster.finish_batch())[0].1.id;
    let mut after = |state| {
        let effects = report(&mut cluster, 1, attempt, state);
        assert!(matches!(effects.messages[..], [(1, MasterMessage::Acknowledge { .. })]));
        states(&effects)
    };
    assert_eq!(after(TaskState::Starting), "TASK_STARTING");
    assert_eq!(after(TaskState::Starting), "");
    assert_eq!(after(TaskState::Finished), "TASK_RUNNING RUNNING TASK_FINISHED COMPLETED");
    assert_eq!(after(TaskState::Running), "");
    assert_eq!(after(TaskState::Failed), "");
}

#[test]
fn an_agent_cannot_speak_for_anothers_task() {
    let (mut cluster, attempt) = running(job("cpus:1", 1));
    register(&mut cluster, 2, registration("b", "cpus:1"));
    assert_eq!(states(&report(&mut cluster, 2, attempt, TaskState::Failed)), "");
    assert_eq!(states(&report(&mut cluster, 3, attempt, TaskState::Failed)), "");
}

#[test]
fn a_silent_agents_task_is_not_started_elsewhere_until_the_agent_is_removed() {
    let (mut cluster, attempt) = running(job("cpus:1", 1));
    cluster.tick(TIMEOUT);
    assert_eq!(states(&cluster.finish_batch()), "");
    cluster.tick(Duration::from_secs(1));
    assert_eq!(states(&cluster.finish_batch()), "TASK_UNREACHABLE");
    assert_eq!(
        states(&register(&mut cluster, 2, reporting(attempt, registration("a", "cpus:1")))),
        "TASK_RUNNING"
    );

    cluster.tick(TIMEOUT * 1000);
    assert_eq!(states(&register(&mut cluster, 3, registration("b", "cpus:1"))), "TASK_UNREACHABLE");
    cluster.change_agent("a", AgentChange::Remove).unwrap();
    assert_eq!(states(&cluster.finish_batch()), "TASK_GONE TASK_PENDING TASK_STAGING");
    let returning = register(&mut cluster, 4, reporting(attempt, registration("a", "cpus:1")));
    assert!(matches!(returning.messages[..], [(4, MasterMessage::Refused { removed: true, .. })]));
}

#[test]
fn a_reboot_requeues_without_using_a_retry_and_a_drain_lasts_through_it() {
    for (requeue, expected) in
        [(true, "TASK_GONE TASK_PENDING ACCEPTED"), (false, "TASK_GONE FAILING FAILED")]
    {
        let (mut cluster, _) = running(JobSpec { requeue, ..job("cpus:1", 1) });
        cluster.change_agent("a", AgentChange::Drain { reason: None }).unwrap();
        let rebooted = pb::Register { boot_id: "next".into(), ..registration("a", "cpus:1") };
        assert_eq!(states(&register(&mut cluster, 2, rebooted)), expected);
    }
}

#[test]
fn retries_wait_twice_as_long_each_time_and_run_out() {
    let (mut cluster, mut attempt) = running(JobSpec { retries: 2, ..job("cpus:1", 1) });
    for due in [1000, 3000] {
        assert!(
            states(&report(&mut cluster, 1, attempt, TaskState::Failed))
                .starts_with("TASK_FAILED TASK_PENDING")
        );
        let mut launches_at = |now| {
            cluster.set_time(at(now));
            cluster.tick(Duration::ZERO);
            launches(cluster.finish_batch())
        };
        assert!(launches_at(due - 1).is_empty());
        attempt = launches_at(due)[0].1.id;
    }
    assert_eq!(
        states(&report(&mut cluster, 1, attempt, TaskState::Failed)),
        "TASK_FAILED FAILING FAILED"
    );
}

#[test]
fn a_kill_outlasts_the_agents_absence_and_rules_out_a_retry() {
    let (mut cluster, attempt) = running(JobSpec { retries: 5, ..job("cpus:1", 1) });
    cluster.disconnect(1);
    cluster.kill(Target { job: 1, index: None }, None);
    assert_eq!(cluster.job(1).unwrap().status.state, JobState::Killing);
    cluster.finish_batch();
    let effects = register(&mut cluster, 2, reporting(attempt, registration("a", "cpus:1")));
    assert!(
        matches!(effects.messages[..], [.., (2, MasterMessage::Kill(killed, _))] if killed == attempt)
    );
    assert_eq!(states(&report(&mut cluster, 2, attempt, TaskState::Failed)), "TASK_FAILED KILLED");
}

#[test]
fn an_agent_that_could_be_mistaken_for_another_is_refused_and_changes_nothing() {
    let (mut cluster, attempt) = running(job("cpus:1", 1));
    cluster.disconnect(1);
    let namesake = pb::Register { agent_id: "other".into(), ..registration("a", "") };
    assert!(refusal(&register(&mut cluster, 2, namesake)).contains("another agent is named a"));
    let renamed = pb::Register { name: "b".into(), ..registration("a", "") };
    assert!(refusal(&register(&mut cluster, 3, renamed)).contains("it is registered as a"));
    let foreign =
        pb::Register { cluster_id: "other".into(), ..reporting(attempt, registration("b", "")) };
    assert!(refusal(&register(&mut cluster, 4, foreign)).contains("another cluster"));
}

#[test]
fn a_jobs_times_are_those_of_its_agent_unless_they_are_absurd() {
    for (reported, expected) in [(1500, 1500), (-5, 9000), (9001, 9000)] {
        let (mut cluster, attempt) = running(job("cpus:1", 1));
        cluster.set_time(at(9000));
        let state = TaskState::Finished;
        let time = Time(reported);
        let outcome = Outcome::default();
        let update = Update {
            uuid: Uuid::nil(),
            attempt,
            state,
            time,
            outcome,
            gpus: Vec::new(),
            usage: None,
        };
        cluster.on_agent_message(1, AgentMessage::Update(update));
        let is_stored = |change: &Change| matches!(change, Change::Job(job) if job.status.ended == Some(Time(expected)));
        assert!(cluster.finish_batch().changes.iter().any(is_stored));
    }
}

#[test]
fn one_users_backlog_is_limited_and_is_given_back() {
    let mut cluster = cluster();
    let user = |uid| User { uid, ..User::root() };
    let mut spec = job("cpus:1", 1);
    spec.task.environment = vec![crate::model::OsText(vec![b'x'; 1 << 20])];
    while cluster.check_backlog(&user(1), &spec).is_ok() {
        cluster.submit(user(1), spec.clone(), None);
    }
    assert_eq!(cluster.jobs.len(), 511);
    assert!(cluster.check_backlog(&user(2), &spec).is_ok());
    cluster.kill(Target { job: 1, index: None }, None);
    cluster.finish_batch();
    assert!(cluster.check_backlog(&user(1), &spec).is_ok());
}

#[test]
fn a_registration_that_arrives_after_a_later_session_is_refused() {
    let (mut cluster, attempt) = running(job("cpus:1", 1));
    register(&mut cluster, 3, reporting(attempt, registration("a", "cpus:1")));
    report(&mut cluster, 3, attempt, TaskState::Finished);
    cluster.disconnect(3);
    let late = register(&mut cluster, 2, reporting(attempt, registration("a", "cpus:1")));
    assert!(refusal(&late).contains("newer session"));
}

#[test]
fn an_adopted_task_keeps_its_ports() {
    let mut cluster = cluster();
    let attempt_id = Uuid::from_u128(1).to_string();
    let running = pb::AttemptReport { attempt_id, ports: vec![1], ..Default::default() };
    let agent = pb::Register { attempts: vec![running], ..registration("a", "cpus:9;ports:[1-2]") };
    register(&mut cluster, 1, agent);
    let mut spec = job("cpus:1", 2);
    spec.placement.ports = 1;
    cluster.submit(User::root(), spec, None);
    let granted: Vec<_> = launches(cluster.finish_batch()).into_iter().map(|l| l.1.ports).collect();
    assert_eq!(granted, [[2]]);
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
