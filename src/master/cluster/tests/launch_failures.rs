//! A task whose launch fails neither waits nor is requeued for ever.

use super::*;
use crate::model::Gang;

const A: SessionId = 1;
const B: SessionId = 2;

/// Two agents with one CPU each. Those that come first by name are used first.
fn two_agents() -> Cluster {
    let mut cluster = cluster();
    register(&mut cluster, A, registration("a", "cpus:1;ports:[1-2]"));
    register(&mut cluster, B, registration("b", "cpus:1;ports:[1-2]"));
    cluster
}

fn submit(cluster: &mut Cluster, spec: JobSpec) -> Vec<(SessionId, Launch)> {
    cluster.submit(User::root(), spec, None);
    launches(cluster.finish_batch())
}

fn fill_b(cluster: &mut Cluster) {
    let mut spec = job("cpus:1", 1);
    spec.placement.on = Some("b".into());
    submit(cluster, spec);
}

fn fail(
    cluster: &mut Cluster,
    (session, launch): &(SessionId, Launch),
    reason: Reason,
    exit_code: Option<i32>,
) -> Vec<(SessionId, Launch)> {
    let update = Update {
        uuid: Uuid::nil(),
        attempt: launch.id,
        state: TaskState::Failed,
        time: cluster.now.wall,
        outcome: Outcome { reason: Some(reason), exit_code, ..Outcome::default() },
        gpus: Vec::new(),
        usage: None,
    };
    cluster.on_agent_message(*session, AgentMessage::Update(update));
    launches(cluster.finish_batch())
}

fn wait(cluster: &mut Cluster, seconds: i64) -> Vec<(SessionId, Launch)> {
    cluster.set_time(at(cluster.now.wall.0 + seconds * 1000));
    cluster.tick(Duration::ZERO);
    launches(cluster.finish_batch())
}

#[test]
fn only_a_program_that_the_submitter_lacks_too_gives_up_waiting_for_a_busy_host() {
    for (exit_code, is_program_known, comes_back) in
        [(Some(127), false, true), (Some(127), true, false), (None, false, false)]
    {
        let mut cluster = two_agents();
        fill_b(&mut cluster);
        let mut spec = job("cpus:1", 1);
        spec.task.is_program_known = is_program_known;
        let first = submit(&mut cluster, spec);
        assert!(fail(&mut cluster, &first[0], Reason::LaunchFailed, exit_code).is_empty());
        assert!(wait(&mut cluster, 9).is_empty());
        let again = wait(&mut cluster, if comes_back { 1 } else { 1000 });
        assert_eq!(again.len(), usize::from(comes_back));
        for launch in again {
            fail(&mut cluster, &launch, Reason::LaunchFailed, exit_code);
        }
        assert_eq!(cluster.job(2).is_none(), comes_back);
    }
}

#[test]
fn a_job_that_has_run_tries_an_avoided_host_again() {
    let mut cluster = two_agents();
    fill_b(&mut cluster);
    let first = submit(&mut cluster, job("cpus:1", 2));
    report(&mut cluster, A, first[0].1.id, TaskState::Running);
    let second = launches(report(&mut cluster, A, first[0].1.id, TaskState::Finished));
    assert!(fail(&mut cluster, &second[0], Reason::LaunchFailed, Some(126)).is_empty());
    assert!(wait(&mut cluster, 299).is_empty());
    assert_eq!(wait(&mut cluster, 1)[0].0, A);
}

#[test]
fn host_faults_that_no_self_test_confirms_end_as_a_failed_launch() {
    let mut cluster = cluster();
    register(&mut cluster, A, registration("a", "cpus:1;ports:[1-2]"));
    let mut placed = submit(&mut cluster, job("cpus:1", 1));
    for _ in 0..=20 {
        placed = fail(&mut cluster, &placed[0], Reason::HostFault, None);
        placed.extend(wait(&mut cluster, 30));
    }
    assert!(placed.is_empty() && cluster.job(1).is_none());
}

#[test]
fn a_gang_that_has_never_run_keeps_its_timeout() {
    let mut cluster = two_agents();
    fill_b(&mut cluster);
    let mut spec = job("cpus:1", 1);
    let timeout = Some(Duration::from_secs(20));
    spec.placement.gang = Some(Gang { is_hard: true, timeout, one_per_host: false });
    let first = submit(&mut cluster, spec);
    fail(&mut cluster, &first[0], Reason::LaunchFailed, None);
    assert!(cluster.job(2).is_some());
    wait(&mut cluster, 20);
    assert!(cluster.job(2).is_none());
}

#[test]
fn a_task_with_input_is_not_moved_while_an_agent_would_drop_that() {
    for passes_late_input in [false, true] {
        let mut cluster = cluster();
        for (session, name) in [(A, "a"), (B, "b")] {
            let agent = pb::Register { passes_late_input, ..registration(name, "cpus:1") };
            register(&mut cluster, session, agent);
        }
        let mut spec = job("cpus:1", 1);
        spec.task.takes_input = true;
        spec.task.input_awaits_running = true;
        let first = submit(&mut cluster, spec);
        let moved = fail(&mut cluster, &first[0], Reason::LaunchFailed, None);
        assert_eq!(moved.len(), usize::from(passes_late_input));
    }
}
