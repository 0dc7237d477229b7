//! Whose turn it is.

use super::*;

/// The order in which queues that use so much of 100 cpus and 100 mem are served.
fn order(queue_file: &str, used: &[(&'static str, u32, u32)]) -> Vec<&'static str> {
    let mut lab = Lab::new(queue_file, &["cpus:100;mem:100"]);
    for (queue, cpus, mem) in used {
        lab.runs(ask(queue, &format!("cpus:{cpus};mem:{mem}")), &["node1"]);
    }
    used.iter().for_each(|(queue, ..)| _ = lab.submit(ask(queue, "cpus:0.001")));
    let served = lab.step();
    served.split(' ').map(|word| used[task(&word[..3]).job as usize - used.len() - 1].0).collect()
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
    let mut lab = Lab::new("queues: [{name: a, weight: 3}, {name: b}]", &["gpus:8"]);
    ["a", "b"].iter().for_each(|queue| _ = lab.submit_many(ask(queue, "gpus:1"), 100));
    lab.step();
    assert_eq!([1, 2].map(|job| lab.running.keys().filter(|id| id.job == job).count()), [6, 2]);
}

#[test]
fn within_a_queue_it_is_priority_then_users_in_turn_then_age() {
    let mut lab = Lab::new("", &["cpus:8;gpus:1"]);
    (0..1000).for_each(|_| _ = lab.submit(gpus(1).by(1)));
    assert_eq!(lab.step(), "1.0@node1");
    (0..2).for_each(|_| _ = lab.submit(gpus(1).by(2)));
    lab.submit(gpus(1).by(1).with_priority(1));
    let mut order = vec!["1".to_owned()];
    for _ in 0..5 {
        order.push(lab.end(order.last().unwrap()).replace(".0@node1", ""));
    }
    assert_eq!(order, ["1", "1003", "1001", "2", "1002", "3"]);
}

#[test]
fn queues_with_equal_shares_take_turns() {
    let mut lab = Lab::new("queues: [{name: a}, {name: b}]", &["gpus:1"]);
    ["a", "b"].iter().for_each(|queue| _ = lab.submit_many(ask(queue, "gpus:1"), 9));
    assert_eq!(
        [lab.step(), lab.end("1.0"), lab.end("2.0")],
        ["1.0@node1", "2.0@node1", "1.1@node1"]
    );
}

#[test]
fn limits_hold_and_are_explained_with_numbers() {
    let file = "queues: [{name: vision, max: {gpus: 4}}, {name: p, max_per_user: {gpus: 2}, queues: [{name: a}, {name: b}]}]";
    let mut lab = Lab::new(file, &["cpus:64;gpus:16"]);
    lab.submit_many(ask("vision", "gpus:2"), 3);
    lab.submit_many(ask("p.a", "gpus:1"), 1);
    lab.step();
    lab.submit(ask("p.b", "gpus:2"));
    lab.submit(ask("p.b", "gpus:2").by(1));
    lab.submit(ask("vision", "cpus:1"));
    lab.submit_many(JobRequest { max_running: 2, ..ask("vision", "cpus:1") }, 3);
    assert_eq!(lab.step(), "4.0@node1 5.0@node1 6.0@node1 6.1@node1");
    assert_eq!(lab.why(1), "queue root.vision is at its max of 4 gpus");
    let of_user =
        "it needs 2 more, and its user uses 1 of the max_per_user of 2 gpus in queue root.p";
    assert_eq!(lab.why(3), of_user);
    assert_eq!(lab.why(6), "it is at its --max-running of 2");
    assert_eq!([lab.end("2"), lab.end("6.1")], ["3.0@node1", "6.2@node1"]);
}

#[test]
fn a_queue_that_is_removed_finishes_its_jobs_within_the_limits_above_it() {
    let mut lab = Lab::new("queues: [{name: old, max: {gpus: 1}}]", &["gpus:8"]);
    lab.submit_many(ask("old", "gpus:1"), 3);
    assert_eq!(lab.step(), "1.0@node1");
    lab.scheduler.set_queues(queues("max: {gpus: 2}"));
    assert_eq!([lab.step(), lab.end("1.0")], ["1.1@node1", "1.2@node1"]);
    let listed =
        |lab: &Lab| lab.scheduler.queue_use().map(|q| q.queue.name.clone()).collect::<Vec<_>>();
    assert_eq!(listed(&lab), ["root", "root.default", "root.old"]);
    assert_eq!([lab.end("1.1"), lab.end("1.2")], ["", ""]);
    assert_eq!(listed(&lab), ["root", "root.default"]);
}

#[test]
fn a_guarantee_of_gpus_puts_no_job_first_that_wants_none() {
    let file = "queues: [{name: a, guaranteed: {gpus: 1}}, {name: b}]";
    assert_eq!(order(file, &[("a", 2, 2), ("b", 1, 1)]), ["b", "a"]);
}
