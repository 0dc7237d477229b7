//! The order of queues, users and jobs, and the queues' limits.

use super::*;

/// The order in which the queues are served. `used` gives each queue's name, and what it uses of
/// the cluster's 100 cpus and 100 mem.
fn order(queue_file: &str, used: &[(&'static str, u32, u32)]) -> Vec<&'static str> {
    let mut cluster = TestCluster::new(queue_file, &["cpus:100;mem:100"]);
    for (queue, cpus, mem) in used {
        cluster.add_running(request(queue, &format!("cpus:{cpus};mem:{mem}")), &["node1"]);
    }
    for (queue, ..) in used {
        cluster.submit(request(queue, "cpus:0.001"));
    }
    // The running jobs have the first ids, and the waiting ones follow in the same order.
    let queue_of = |decision: &str| {
        let (id, _agent) = decision.split_once('@').unwrap();
        used[task(id).job as usize - used.len() - 1].0
    };
    cluster.schedule().split(' ').map(queue_of).collect()
}

#[test]
fn the_lowest_weighted_dominant_share_goes_first() {
    let flat = "queues: [{name: a}, {name: b}, {name: c}, {name: d}]";
    assert_eq!(
        order(flat, &[("a", 5, 5), ("b", 6, 6), ("c", 1, 1), ("d", 3, 1)]),
        ["c", "d", "a", "b"]
    );
    let weighted = "queues: [{name: a}, {name: b, weight: 2}, {name: c}, {name: d, weight: 10}]";
    let used = [("a", 5, 5), ("b", 6, 6), ("c", 4, 4), ("d", 10, 20)];
    assert_eq!(order(weighted, &used), ["d", "b", "c", "a"]);
    let nested = "queues: [{name: a}, {name: b, queues: [{name: c}, {name: d}]}]";
    assert_eq!(order(nested, &[("a", 6, 6), ("b.c", 4, 4), ("b.d", 3, 3)]), ["a", "b.d", "b.c"]);
}

#[test]
fn a_queue_below_its_guarantee_goes_first_even_under_a_parent_that_has_none() {
    let file =
        "queues: [{name: a}, {name: b, queues: [{name: c, guaranteed: {cpus: 50}}, {name: d}]}]";
    assert_eq!(order(file, &[("a", 1, 1), ("b.c", 40, 1), ("b.d", 2, 2)]), ["b.c", "a", "b.d"]);
    assert_eq!(order(file, &[("a", 1, 1), ("b.c", 50, 1), ("b.d", 2, 2)]), ["a", "b.d", "b.c"]);
}

#[test]
fn weights_divide_a_full_cluster() {
    let mut cluster = TestCluster::new("queues: [{name: a, weight: 3}, {name: b}]", &["gpus:8"]);
    for queue in ["a", "b"] {
        cluster.submit_tasks(request(queue, "gpus:1"), 100);
    }
    cluster.schedule();
    assert_eq!([1, 2].map(|job| cluster.running.keys().filter(|id| id.job == job).count()), [6, 2]);
}

#[test]
fn within_a_queue_it_is_priority_then_users_in_turn_then_age() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:1"]);
    for _ in 0..1000 {
        cluster.submit(gpus(1).by_user(1));
    }
    assert_eq!(cluster.schedule(), "1.0@node1");
    for _ in 0..2 {
        cluster.submit(gpus(1).by_user(2));
    }
    cluster.submit(gpus(1).by_user(1).with_priority(1));
    let mut order = vec!["1".to_owned()];
    for _ in 0..5 {
        order.push(cluster.end(order.last().unwrap()).replace(".0@node1", ""));
    }
    assert_eq!(order, ["1", "1003", "1001", "2", "1002", "3"]);
}

#[test]
fn queues_with_equal_shares_take_turns() {
    let mut cluster = TestCluster::new("queues: [{name: a}, {name: b}]", &["gpus:1"]);
    for queue in ["a", "b"] {
        cluster.submit_tasks(request(queue, "gpus:1"), 9);
    }
    assert_eq!(
        [cluster.schedule(), cluster.end("1.0"), cluster.end("2.0")],
        ["1.0@node1", "2.0@node1", "1.1@node1"]
    );
}

#[test]
fn limits_hold_and_are_explained_with_numbers() {
    let file = "queues: [{name: vision, max: {gpus: 4}}, {name: p, max_per_user: {gpus: 2}, queues: [{name: a}, {name: b}]}]";
    let mut cluster = TestCluster::new(file, &["cpus:64;gpus:16"]);
    cluster.submit_tasks(request("vision", "gpus:2"), 3);
    cluster.submit_tasks(request("p.a", "gpus:1"), 1);
    cluster.schedule();
    cluster.submit(request("p.b", "gpus:2"));
    cluster.submit(request("p.b", "gpus:2").by_user(1));
    cluster.submit(request("vision", "cpus:1"));
    cluster.submit_tasks(JobRequest { max_running: 2, ..request("vision", "cpus:1") }, 3);
    assert_eq!(cluster.schedule(), "4.0@node1 5.0@node1 6.0@node1 6.1@node1");
    assert_eq!(cluster.why(1), "queue root.vision is at its max of 4 gpus");
    let of_user =
        "it needs 2 more, and its user uses 1 of the max_per_user of 2 gpus in queue root.p";
    assert_eq!(cluster.why(3), of_user);
    assert_eq!(cluster.why(6), "it is at its --max-running of 2");
    assert_eq!([cluster.end("2"), cluster.end("6.1")], ["3.0@node1", "6.2@node1"]);
}

#[test]
fn a_queue_that_is_removed_finishes_its_jobs_within_the_limits_above_it() {
    let mut cluster = TestCluster::new("queues: [{name: old, max: {gpus: 1}}]", &["gpus:8"]);
    cluster.submit_tasks(request("old", "gpus:1"), 3);
    assert_eq!(cluster.schedule(), "1.0@node1");
    cluster.scheduler.set_queues(queues("max: {gpus: 2}"));
    assert_eq!([cluster.schedule(), cluster.end("1.0")], ["1.1@node1", "1.2@node1"]);
    let listed = |cluster: &TestCluster| {
        cluster.scheduler.queue_use().map(|row| row.queue.name.clone()).collect::<Vec<_>>()
    };
    assert_eq!(listed(&cluster), ["root", "root.default", "root.old"]);
    assert_eq!([cluster.end("1.1"), cluster.end("1.2")], ["", ""]);
    assert_eq!(listed(&cluster), ["root", "root.default"]);
}

#[test]
fn a_guarantee_of_gpus_does_not_favour_a_job_that_wants_none() {
    let file = "queues: [{name: a, guaranteed: {gpus: 1}}, {name: b}]";
    assert_eq!(order(file, &[("a", 2, 2), ("b", 1, 1)]), ["b", "a"]);
}
