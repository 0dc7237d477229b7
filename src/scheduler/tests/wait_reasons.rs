//! Which situation gives which `WaitReason`.

use super::*;
use crate::model::{Obstacle, WaitReason};

/// Runs a pass, and checks the code and the start of the message for why `job` still waits.
#[track_caller]
fn assert_waits(cluster: &mut TestCluster, job: JobId, reason: WaitReason, message: &str) {
    cluster.schedule();
    assert_eq!(cluster.explain(job).obstacle.reason(), reason);
    assert!(cluster.why(job).starts_with(message), "{}", cluster.why(job));
}

#[test]
fn no_agent_fits_if_idle_agents_could_not_run_it() {
    let mut cluster = TestCluster::new("", &[]);
    let large = cluster.submit(gpus(4));
    assert_waits(&mut cluster, large, WaitReason::NoAgentFits, "no agent is registered");
    cluster.add_agent("a", "cpus:8;gpus:2");
    assert_waits(&mut cluster, large, WaitReason::NoAgentFits, "no agent can fit it");
    let gang = cluster.submit(gpus(1).gang_of(3));
    assert_waits(&mut cluster, gang, WaitReason::NoAgentFits, "no agents can fit it");
}

#[test]
fn resources_if_the_agents_are_busy_or_closed() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:2"]);
    cluster.add_running(gpus(1), &["node1"]);
    let single = cluster.submit(gpus(2));
    let gang = cluster.submit(gpus(1).gang_of(2));
    assert_waits(&mut cluster, single, WaitReason::Resources, "waiting for 2 gpus");
    assert_waits(&mut cluster, gang, WaitReason::Resources, "waiting for room for all 2 tasks");
    cluster.close_agent("node1", "cpus:8;gpus:2");
    assert_waits(&mut cluster, single, WaitReason::Resources, "every agent that could fit it");
}

#[test]
fn priority_if_it_fits_but_would_delay_an_earlier_job() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:2"]);
    cluster.add_running(gpus(1).with_time_limit(100), &["node1"]);
    let holder = cluster.submit(gpus(2));
    let later = cluster.submit(gpus(1));
    assert_waits(&mut cluster, later, WaitReason::Priority, "waiting behind job 2");
    let window = Some(Duration::from_secs(100));
    assert_eq!(cluster.explain(later).obstacle, Obstacle::BackfillHold { holder, window });
}

#[test]
fn priority_if_no_pass_reaches_it_behind_its_users_other_shapes() {
    let mut cluster = TestCluster::new("", &["cpus:200"]);
    cluster.add_running(request("default", "cpus:199"), &["node1"]);
    for cpus in 2..100 {
        cluster.submit(request("default", &format!("cpus:{cpus}")));
    }
    let last = cluster.submit(request("default", "cpus:1"));
    assert_waits(
        &mut cluster,
        last,
        WaitReason::Priority,
        "waiting behind its user's earlier jobs",
    );
}

#[test]
fn a_preemptor_waits_for_resources_and_has_priority_for_the_free_room() {
    let file = "queues: [{name: default}, {name: own, guaranteed: {gpus: 2}}]";
    let mut cluster = TestCluster::new(file, &["cpus:8;gpus:2"]);
    cluster.add_running(gpus(1), &["node1"]);
    let preemptor = cluster.submit(request("own", "gpus:2"));
    assert_eq!(cluster.explain(preemptor).may_preempt_in, Some(Duration::from_secs(30)));
    assert_eq!(cluster.schedule_after_delay(), "-1.0");
    let other = cluster.submit(gpus(1));
    assert_waits(&mut cluster, preemptor, WaitReason::Resources, "waiting for the tasks that make");
    assert_waits(&mut cluster, other, WaitReason::Priority, "the free room is kept");
}

#[test]
fn a_max_is_a_queue_limit_and_the_other_limits_are_the_users() {
    let file = "queues: [{name: a, max: {gpus: 1}}, {name: b, max_per_user: {gpus: 1}}, {name: c}]";
    let mut cluster = TestCluster::new(file, &["gpus:8"]);
    let at_max = cluster.submit_tasks(request("a", "gpus:1"), 2);
    let at_max_per_user = cluster.submit_tasks(request("b", "gpus:1"), 2);
    let throttled =
        cluster.submit_tasks(JobRequest { max_running: 1, ..request("c", "gpus:1") }, 2);
    assert_waits(&mut cluster, at_max, WaitReason::QueueLimit, "queue root.a is at its max");
    assert_waits(&mut cluster, at_max_per_user, WaitReason::UserLimit, "its user is at");
    assert_waits(&mut cluster, throttled, WaitReason::UserLimit, "it is at its --max-running");
}

#[test]
fn a_job_that_excludes_every_agent_is_not_told_that_there_is_none() {
    let mut cluster = TestCluster::new("", &["cpus:1"]);
    cluster.submit(gpus(0).with_shape(|shape| shape.excluded = ["node1".to_owned()].into()));
    assert_eq!(cluster.why(1), "no agent is left for it");
}
