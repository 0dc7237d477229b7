//! Gangs, dependencies and evictions, as the history shows them.

use super::*;
use crate::{
    files::{queues, yaml},
    model::{Gang, Kill, Rendezvous},
};

const HARD: Gang = Gang { is_hard: true, timeout: None, one_per_host: true };

fn gang(gang: Gang, retries: u32) -> JobSpec {
    let mut spec = JobSpec { retries, ..job("cpus:1", 2) };
    spec.placement.gang = Some(gang);
    spec
}

/// Task N of job 1 runs on the agent in session N.
fn running_gang(spec: JobSpec) -> (Cluster, [AttemptId; 2]) {
    let mut cluster = cluster();
    for (session, name) in [(0, "a"), (1, "b")] {
        let address = format!("{name}.example");
        register(
            &mut cluster,
            session,
            pb::Register { address, ..registration(name, "cpus:1;ports:[7-9]") },
        );
    }
    cluster.submit(User::root(), spec, None);
    let launched = launches(cluster.finish_batch());
    for (session, launch) in &launched {
        assert_eq!(launch.rendezvous, Some(Rendezvous { host: Some("a.example".into()), port: 7 }));
        report(&mut cluster, *session, launch.id, TaskState::Running);
    }
    (cluster, [0, 1].map(|index| launched[index].1.id))
}

fn kills(effects: &Effects) -> Vec<(SessionId, Reason)> {
    let kill = |(session, message): &(SessionId, MasterMessage)| match message {
        MasterMessage::Kill(_, Kill { reason, .. }) => Some((*session, *reason)),
        _ => None,
    };
    effects.messages.iter().filter_map(kill).collect()
}

fn after(cluster: &mut Cluster, seconds: u64) -> Effects {
    cluster.set_time(at(cluster.now.monotonic.plus(Duration::from_secs(seconds)).0));
    cluster.tick(Duration::ZERO);
    cluster.finish_batch()
}

fn last_reason(effects: &Effects) -> Option<Reason> {
    effects.events().last()?.outcome.reason
}

#[test]
fn one_failure_stops_the_rest_and_gives_the_job_its_reason() {
    let (mut cluster, [first, second]) = running_gang(gang(HARD, 0));
    let failed = report(&mut cluster, 1, second, TaskState::Failed);
    assert_eq!(
        (&*states(&failed), kills(&failed)),
        ("TASK_FAILED FAILING", vec![(0, Reason::GangMemberFailed)])
    );
    cluster.kill(Target { job: 1, index: None }, None);
    let ended = report(&mut cluster, 0, first, TaskState::Killed);
    assert_eq!(
        (&*states(&ended), last_reason(&ended)),
        ("TASK_KILLED FAILED", Some(Reason::ExitCode))
    );
}

#[test]
fn a_retry_restarts_them_all_even_one_that_had_finished() {
    let (mut cluster, [first, second]) = running_gang(gang(HARD, 1));
    assert_eq!(states(&report(&mut cluster, 0, first, TaskState::Finished)), "TASK_FINISHED");
    let failed = report(&mut cluster, 1, second, TaskState::Failed);
    assert_eq!(states(&failed), "TASK_FAILED TASK_PENDING TASK_PENDING ACCEPTED");
    let again = launches(after(&mut cluster, 1));
    assert_eq!(again.iter().map(|(_, launch)| launch.attempt).collect::<Vec<_>>(), [2, 2]);
}

#[test]
fn killing_one_task_of_a_gang_that_would_restart_ends_it() {
    let (mut cluster, [first, second]) = running_gang(gang(HARD, 1));
    report(&mut cluster, 1, second, TaskState::Failed);
    cluster.kill(Target { job: 1, index: Some(1) }, None);
    assert_eq!(
        states(&report(&mut cluster, 0, first, TaskState::Killed)),
        "KILLING TASK_KILLED KILLED"
    );
}

#[test]
fn a_gang_stops_for_a_member_long_out_of_reach_and_restarts_once_that_has_ended() {
    let (mut cluster, [first, second]) = running_gang(gang(HARD, 0));
    let mut silence = || {
        cluster.on_agent_message(0, AgentMessage::Heartbeat);
        cluster.tick(TIMEOUT);
        kills(&cluster.finish_batch())
    };
    assert!((0..3).all(|_| silence().is_empty()));
    assert_eq!([silence(), silence()], [vec![(0, Reason::GangMemberFailed)], vec![]]);
    assert_eq!(states(&report(&mut cluster, 0, first, TaskState::Killed)), "TASK_KILLED");
    let back =
        register(&mut cluster, 2, reporting(second, registration("b", "cpus:1;ports:[7-9]")));
    assert_eq!(kills(&back), [(2, Reason::GangMemberFailed)]);
    assert_eq!(launches(report(&mut cluster, 2, second, TaskState::Killed)).len(), 2);
}

#[test]
fn a_gang_that_is_all_out_of_reach_is_left_to_run() {
    let (mut cluster, [first, _]) = running_gang(gang(HARD, 0));
    cluster.tick(TIMEOUT * 100);
    let back = register(&mut cluster, 2, reporting(first, registration("a", "cpus:1;ports:[7-9]")));
    assert_eq!(kills(&back), []);
    // The other agent may be a moment behind.
    cluster.tick(Duration::from_secs(1));
    assert_eq!(kills(&cluster.finish_batch()), []);
}

#[test]
fn at_the_timeout_a_hard_gang_fails_and_a_soft_one_goes_on_task_by_task() {
    for (is_hard, expected) in
        [(true, "FAILING TASK_FAILED TASK_FAILED FAILED"), (false, "TASK_STAGING")]
    {
        let mut cluster = cluster();
        register(&mut cluster, 1, registration("a", "cpus:1;ports:[7-9]"));
        let timeout = Some(Duration::from_secs(10));
        cluster.submit(User::root(), gang(Gang { is_hard, timeout, one_per_host: false }, 5), None);
        assert!(launches(after(&mut cluster, 9)).is_empty());
        let timed_out = after(&mut cluster, 1);
        assert_eq!(states(&timed_out), expected);
        assert_eq!(last_reason(&timed_out), is_hard.then_some(Reason::GangTimeout));
    }
}

fn ask_within_guarantee(cluster: &mut Cluster) -> Effects {
    let file =
        yaml::parse("queues: [{name: default}, {name: owner, guaranteed: {cpus: 1}}]").unwrap();
    cluster.set_queues(queues::interpret(&file).unwrap().into());
    cluster.submit(User::root(), JobSpec { queue: "root.owner".into(), ..job("cpus:1", 1) }, None);
    assert_eq!(kills(&after(cluster, 29)), []);
    after(cluster, 1)
}

#[test]
fn a_victim_is_requeued_unless_it_finished_or_was_killed_or_may_not_be() {
    for (requeue, is_killed, end, expected) in [
        (true, false, TaskState::Killed, "TASK_KILLED TASK_PENDING TASK_STAGING ACCEPTED"),
        (true, false, TaskState::Finished, "TASK_FINISHED TASK_STAGING COMPLETED"),
        (true, true, TaskState::Killed, "KILLING TASK_KILLED TASK_STAGING KILLED"),
        (false, false, TaskState::Killed, "TASK_KILLED TASK_STAGING KILLING KILLED"),
    ] {
        let (mut cluster, attempt) = running(JobSpec { requeue, ..job("cpus:1", 1) });
        assert_eq!(kills(&ask_within_guarantee(&mut cluster)), [(1, Reason::Preempted)]);
        if is_killed {
            cluster.kill(Target { job: 1, index: None }, None);
        }
        let ended = report(&mut cluster, 1, attempt, end);
        assert_eq!(states(&ended), expected);
        assert_eq!(last_reason(&ended) == Some(Reason::Preempted), !requeue);
    }
}

#[test]
fn an_evicted_gang_stops_whole_keeps_its_retries_and_does_not_time_out() {
    let timeout = Some(Duration::from_secs(1));
    let (mut cluster, [first, second]) = running_gang(gang(Gang { timeout, ..HARD }, 0));
    let evicted = ask_within_guarantee(&mut cluster);
    assert_eq!(kills(&evicted), [(0, Reason::Preempted), (1, Reason::Preempted)]);
    let preemptor = launches(report(&mut cluster, 0, first, TaskState::Killed))[0].1.id;
    let ended = report(&mut cluster, 1, second, TaskState::Failed);
    assert_eq!(states(&ended), "TASK_FAILED TASK_PENDING TASK_PENDING ACCEPTED");
    assert_eq!(states(&after(&mut cluster, 100)), "");
    assert_eq!(launches(report(&mut cluster, 0, preemptor, TaskState::Finished)).len(), 2);
}

#[test]
fn a_long_chain_of_jobs_starts_link_by_link_and_fails_at_once() {
    let (mut cluster, attempt) = running(job("cpus:1", 1));
    for first in 1..5000 {
        let mut spec = job("cpus:1", 1);
        spec.placement.after.insert(first);
        cluster.submit(User::root(), spec, None);
    }
    assert_eq!(cluster.explain(&[3].into())[&3].to_string(), "waiting for job 2 to complete");
    let [(_, second)] = &launches(report(&mut cluster, 1, attempt, TaskState::Finished))[..] else {
        panic!("one job starts")
    };
    let failed = report(&mut cluster, 1, second.id, TaskState::Failed);
    assert_eq!((last_reason(&failed), cluster.jobs.len()), (Some(Reason::DependencyFailed), 0));
}

#[test]
fn a_restarted_master_evicts_nothing_until_its_agents_are_back() {
    let (mut cluster, [_, second]) = running_gang(gang(HARD, 0));
    cluster = restarted(&cluster, Now::default());
    register(&mut cluster, 2, reporting(second, registration("b", "cpus:1;ports:[7-9]")));
    assert_eq!(kills(&ask_within_guarantee(&mut cluster)), []);
    cluster.on_agent_message(2, AgentMessage::Heartbeat);
    cluster.tick(TIMEOUT);
    cluster.on_agent_message(2, AgentMessage::Heartbeat);
    cluster.tick(Duration::from_secs(1));
    assert_eq!(kills(&cluster.finish_batch()), [(2, Reason::Preempted)]);
}

#[test]
fn a_gang_that_has_evicted_does_not_time_out_while_its_victim_stops() {
    let (mut cluster, [first, _]) = running_gang(gang(HARD, 0));
    let file =
        yaml::parse("queues: [{name: owner, preemption_delay: 0, guaranteed: {cpus: 1}}]").unwrap();
    cluster.set_queues(queues::interpret(&file).unwrap().into());
    let preemptor = gang(Gang { timeout: Some(Duration::from_secs(4)), ..HARD }, 0);
    cluster.submit(
        User::root(),
        JobSpec { queue: "root.owner".into(), task_count: 1, ..preemptor },
        None,
    );
    assert_eq!(kills(&cluster.finish_batch()).len(), 2);
    assert_eq!(states(&after(&mut cluster, 10)), "");
    assert_eq!(launches(report(&mut cluster, 0, first, TaskState::Killed)).len(), 1);
}
