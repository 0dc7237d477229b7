//! Who is evicted, and who gets the room.

use super::*;

/// The queues are `default`, `P`, and its children `P.c1` and `P.c2`. The first three arguments are
/// more keys for `P`, `c1` and `c2`.
fn with_sibling_queues(parent: &str, c1: &str, c2: &str, agents: &[&str]) -> TestCluster {
    let children = format!("[{{name: c1, {c1}}}, {{name: c2, {c2}}}]");
    TestCluster::new(
        &format!("queues: [{{name: default}}, {{name: P, queues: {children}, {parent}}}]"),
        agents,
    )
}

fn guaranteed(amount: u32) -> String {
    format!("guaranteed: {{units: {amount}}}")
}

/// A request for `units`, a made-up resource that stands for any.
fn units(queue: &str, amount: u32) -> JobRequest {
    request(queue, &format!("units:{amount}"))
}

/// Runs tasks of those sizes on those agents in `P.c1`, asks for `asked` in `P.c2`, and returns the
/// decisions.
fn preempt_sibling(mut cluster: TestCluster, running: &[(u32, &str)], asked: u32) -> String {
    for (amount, agent) in running {
        cluster.add_running(units("P.c1", *amount), &[agent]);
    }
    cluster.submit(units("P.c2", asked));
    cluster.schedule_after_delay()
}

#[test]
fn the_newer_task_is_evicted_when_only_a_max_is_in_the_way() {
    let cluster =
        with_sibling_queues("max: {units: 10}", &guaranteed(5), &guaranteed(5), &["units:20"]);
    assert_eq!(preempt_sibling(cluster, &[(5, "node1"), (5, "node1")], 5), "-2.0");
}

#[test]
fn nothing_is_evicted_if_no_agent_could_hold_the_preemptor() {
    let cluster = with_sibling_queues("", &guaranteed(4), &guaranteed(6), &["units:5", "units:5"]);
    assert_eq!(preempt_sibling(cluster, &[(5, "node1"), (5, "node2")], 6), "");
}

#[test]
fn a_large_task_cannot_keep_what_it_borrowed() {
    assert_eq!(
        preempt_sibling(
            with_sibling_queues("", &guaranteed(4), &guaranteed(4), &["units:8"]),
            &[(8, "node1")],
            4
        ),
        "-1.0"
    );
}

#[test]
fn a_parents_guarantee_does_not_let_its_children_preempt_each_other() {
    assert_eq!(
        preempt_sibling(
            with_sibling_queues(&guaranteed(10), "", "", &["units:2"]),
            &[(1, "node1"); 2],
            1
        ),
        ""
    );
}

#[test]
fn a_guarantee_of_zero_allows_no_preemption() {
    assert_eq!(
        preempt_sibling(
            with_sibling_queues("", &guaranteed(10), &guaranteed(0), &["units:10"]),
            &[(5, "node1"); 2],
            5
        ),
        ""
    );
}

#[test]
fn nothing_is_evicted_unless_the_allowed_victims_free_enough() {
    assert_eq!(
        preempt_sibling(
            with_sibling_queues("", &guaranteed(4), &guaranteed(6), &["units:8"]),
            &[(2, "node1"); 4],
            6
        ),
        ""
    );
}

/// YUNIKORN-1790: the victim followed a map's iteration order.
#[test]
fn the_victim_is_the_same_whatever_the_order() {
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut children = [
            format!("{{name: child1, {}}}", guaranteed(5)),
            format!("{{name: child2, {}}}", guaranteed(5)),
        ];
        random.shuffle(&mut children);
        let parent = format!(
            "{{name: parent, max: {{units: 20}}, {}, queues: [{}]}}",
            guaranteed(10),
            children.join(",")
        );
        let mut top = [parent, "{name: unlimited}".into()];
        let mut agents = ["node1", "node2"];
        let mut tasks: Vec<_> = agents
            .iter()
            .flat_map(|&on| [("unlimited", 11, on), ("parent.child1", 5, on)])
            .collect();
        random.shuffle(&mut top);
        random.shuffle(&mut agents);
        random.shuffle(&mut tasks);

        let mut cluster =
            TestCluster::new(&format!("{{max: {{units: 40}}, queues: [{}]}}", top.join(",")), &[]);
        for agent in &agents {
            cluster.add_agent(agent, "units:20");
        }
        for &(queue, amount, on) in &tasks {
            cluster.add_running(units(queue, amount), &[on]);
        }
        let victim = 1 + tasks.iter().position(|t| *t == ("parent.child1", 5, "node1")).unwrap();
        cluster.submit(units("parent.child2", 5));
        cluster.advance(29);
        assert_eq!(cluster.schedule(), "");
        assert!(
            cluster.why(5).ends_with("has 4 of 20 free; it may preempt in 1s"),
            "{}",
            cluster.why(5)
        );
        cluster.advance(1);
        assert_eq!(cluster.scheduler.next_wake(), Some(cluster.now));
        assert_eq!(
            [cluster.schedule(), cluster.schedule_after_delay()],
            [format!("-{victim}.0"), String::new()]
        );
        assert_eq!(
            [cluster.end(&victim.to_string()), cluster.schedule_after_delay()],
            ["5.0@node1", ""]
        );
    }
}

#[test]
fn victims_are_chosen_by_priority_then_amount_then_number() {
    for (running, expected) in [
        (&[(4, -1), (2, 0), (2, 0)][..], "-1.0"),
        (&[(5, 0), (1, 0), (2, 0)], "-2.0 -3.0"),
        (&[(3, 0), (1, 0), (1, 0), (1, 0), (2, 0)], "-1.0"),
        (&[(3, 9), (4, 9), (1, 0)], "-1.0"),
        (&[(8, 100)], "-1.0"),
    ] {
        let mut cluster = with_sibling_queues("", "", &guaranteed(4), &["units:8"]);
        for &(amount, priority) in running {
            cluster.add_running(units("P.c1", amount).with_priority(priority), &["node1"]);
        }
        cluster.submit(units("P.c2", 3));
        assert_eq!(cluster.schedule_after_delay(), expected, "{running:?}");
    }
}

#[test]
fn the_room_goes_to_the_preemptor_and_the_victims_keep_their_place() {
    let mut cluster = with_sibling_queues("", "", &guaranteed(4), &["units:4"]);
    for _ in 0..2 {
        cluster.add_running(units("default", 2), &["node1"]);
    }
    cluster.submit(units("default", 2));
    cluster.submit(units("P.c2", 4));
    assert_eq!(cluster.schedule_after_delay(), "-1.0 -2.0");
    assert_eq!(cluster.why(4), "waiting for the tasks that make room for it to end");
    cluster.submit(units("P.c2", 1).with_priority(9));
    assert_eq!([cluster.end("2"), cluster.end("1")], ["", "4.0@node1"]);
    assert_eq!(cluster.end("4"), "5.0@node1 1.0@node1");
}

#[test]
fn many_tasks_evict_at_once_up_to_the_guarantee_and_share_a_large_victim() {
    let mut cluster =
        with_sibling_queues("", "", &guaranteed(5), &["units:4", "units:4", "units:4"]);
    cluster.add_running(units("default", 4), &["node1", "node2", "node3"]);
    cluster.submit_tasks(units("P.c2", 1), 100);
    assert_eq!([cluster.schedule_after_delay(), cluster.schedule_after_delay()], ["-1.0 -1.1", ""]);
}

#[test]
fn a_promise_is_dropped_when_its_agent_closes_or_its_job_is_removed() {
    let mut cluster = with_sibling_queues("", "", &guaranteed(4), &["units:4", "units:4"]);
    cluster.add_running(units("default", 4), &["node1", "node2"]);
    cluster.submit(units("P.c2", 4));
    assert_eq!(cluster.schedule_after_delay(), "-1.0");
    cluster.close_agent("node1", "units:4");
    assert_eq!(cluster.schedule(), "-1.1");
    cluster.scheduler.withdraw(task("2"));
    cluster.scheduler.remove_job(2);
    assert_eq!(cluster.end("1.1"), "1.1@node2");
}

#[test]
fn a_task_that_wants_nothing_guaranteed_does_not_preempt() {
    let mut cluster = with_sibling_queues("", "", &guaranteed(4), &["cpus:1;units:4"]);
    cluster.add_running(request("default", "cpus:1"), &["node1"]);
    cluster.submit(request("P.c2", "cpus:1"));
    assert_eq!(cluster.schedule_after_delay(), "");
    cluster.submit(request("P.c2", "cpus:1;units:1"));
    assert_eq!(cluster.schedule_after_delay(), "-1.0");
}

#[test]
fn a_gang_is_evicted_whole_and_preempts_for_all_its_tasks_or_none() {
    let mut cluster = with_sibling_queues(
        "",
        &guaranteed(2),
        &guaranteed(6),
        &["units:2", "units:2", "units:2", "units:2"],
    );
    cluster.add_running(units("default", 2).gang_of(2), &["node1", "node4"]);
    cluster.add_running(units("P.c1", 2), &["node2", "node3"]);
    cluster.submit(units("P.c2", 2).gang_of(4));
    assert_eq!(cluster.schedule_after_delay(), "");
    cluster.submit(units("P.c2", 2).gang_of(3).with_priority(1));
    assert_eq!(cluster.schedule_after_delay(), "-1.0 -1.1 -2.0");
    assert_eq!([cluster.end("1.0"), cluster.end("2.0")], ["", ""]);
    assert_eq!(cluster.end("1.1"), "4.0@node1 4.1@node2 4.2@node4");
}

#[test]
fn a_victim_that_a_later_one_makes_needless_is_spared() {
    let mut cluster =
        with_sibling_queues("", "", &guaranteed(4), &["units:2", "units:2", "units:2"]);
    cluster.add_running(units("default", 2), &["node1"]);
    cluster.add_running(units("default", 2).gang_of(2), &["node2", "node3"]);
    cluster.submit(units("P.c2", 2).gang_of(2));
    assert_eq!(cluster.schedule_after_delay(), "-2.0 -2.1");
}

#[test]
fn a_stopping_task_on_an_unreachable_agent_still_counts_against_its_queue() {
    let mut cluster = with_sibling_queues(
        "",
        "",
        &format!("{}, max: {{units: 4}}", guaranteed(4)),
        &["units:4", "units:4"],
    );
    cluster.add_running(units("P.c2", 4), &["node1"]);
    cluster.add_running(units("default", 4), &["node2"]);
    cluster.close_agent("node1", "units:4");
    cluster.scheduler.set_stopping_and_reachable(task("1"), true, false);
    cluster.submit(units("P.c2", 4));
    assert_eq!(cluster.schedule_after_delay(), "");
}

#[test]
fn jobs_whose_searches_fail_do_not_use_up_every_search() {
    let mut cluster = with_sibling_queues(
        &guaranteed(1000),
        &guaranteed(900),
        &guaranteed(1),
        &["units:100", "units:1"],
    );
    cluster.add_running(units("P.c1", 100), &["node1"]);
    cluster.add_running(units("default", 1), &["node2"]);
    let on_first_agent =
        |amount| units("P.c1", amount).with_shape(|shape| shape.on = Some("node1".into()));
    for amount in 1..60 {
        cluster.submit(on_first_agent(amount));
    }
    cluster.submit(units("P.c1", 1));
    cluster.advance(29);
    let mut decisions = String::new();
    for _ in 0..12 {
        cluster.advance(1);
        decisions += &cluster.schedule();
    }
    assert_eq!(decisions, "-2.0");
}

#[test]
fn a_backfill_hold_does_not_block_a_job_that_could_preempt_on_that_agent() {
    let mut cluster = with_sibling_queues("", "", &guaranteed(4), &["units:8"]);
    cluster.add_running(units("default", 7), &["node1"]);
    cluster.submit(units("P.c2", 8));
    cluster.submit_tasks(units("P.c2", 1), 1);
    assert_eq!([cluster.schedule(), cluster.schedule_after_delay()], ["", "3.0@node1"]);
    cluster.submit(units("P.c2", 1));
    assert_eq!(
        [cluster.end("1"), cluster.schedule_after_delay(), cluster.end("3")],
        ["", "", "2.0@node1"]
    );
}

#[test]
fn the_victims_lose_the_fewest_gpu_hours() {
    let queues = "queues: [{name: default}, {name: a, guaranteed: {gpus: 2}}]";
    for (age_of_younger, victims) in [(100, "-2.0"), (9000, "-1.0")] {
        let mut cluster = TestCluster::new(queues, &["cpus:8;gpus:2", "cpus:8;gpus:4"]);
        cluster.add_running(gpus(2), &["node1"]);
        cluster.advance(3600);
        cluster.add_running(gpus(4), &["node2"]);
        cluster.advance(age_of_younger);
        cluster.submit(request("a", "gpus:2"));
        assert_eq!(cluster.schedule_after_delay(), victims);
    }
}

#[test]
fn a_guarantee_of_gpus_is_good_for_their_cpus_and_memory() {
    let queues = "queues: [{name: a, guaranteed: {gpus: 4}}, {name: b, guaranteed: {gpus: 4}}]";
    for (hog, wanted, victims) in [
        ("cpus:32", "cpus:1;gpus:1", "-1.0"),
        ("cpus:32;gpus:1", "cpus:16;gpus:1", "-3.0"),
        ("mem:100", "mem:10;gpus:1", "-1.0"),
        // It asks for more than goes with its own guarantee, or for no GPU.
        ("cpus:32", "cpus:1;gpus:1;mem:101", ""),
        ("cpus:32", "cpus:1", ""),
    ] {
        let mut cluster = TestCluster::new(queues, &["cpus:32;gpus:4;mem:100"; 3]);
        for agent in ["node1", "node2", "node3"] {
            cluster.add_running(request("a", hog), &[agent]);
        }
        cluster.submit(request("b", wanted));
        assert_eq!(cluster.schedule(), "");
        assert_eq!(cluster.schedule_after_delay(), victims, "{hog}, {wanted}");
        if let Some(victim) = victims.strip_prefix('-') {
            assert!(cluster.end(victim).starts_with("4.0@"));
            assert_eq!(cluster.schedule_after_delay(), "");
        }
    }
}

#[test]
fn a_queue_within_its_guarantee_keeps_its_gpus_however_many_cpus_it_has() {
    let queues = "queues: [{name: a, guaranteed: {gpus: 4}}, {name: b, guaranteed: {gpus: 4}}]";
    let mut cluster = TestCluster::new(queues, &["cpus:32;gpus:4", "cpus:64"]);
    cluster.add_running(request("a", "cpus:64"), &["node2"]);
    cluster.add_running(request("a", "cpus:24;gpus:2"), &["node1"]);
    cluster.add_running(request("a", "cpus:1;gpus:2"), &["node1"]);
    cluster.submit(request("b", "cpus:1;gpus:1"));
    assert_eq!(cluster.schedule_after_delay(), "");
}

const TWO_HALVES: &str =
    "queues: [{name: a, guaranteed: {gpus: 4}}, {name: b, guaranteed: {gpus: 4}}]";

#[test]
fn a_job_that_was_evicted_for_its_cpus_does_not_preempt_for_them_again() {
    let mut cluster = TestCluster::new(TWO_HALVES, &["cpus:64;gpus:8"]);
    cluster.add_running(request("b", "cpus:4;gpus:1").with_time_limit(36_000), &["node1"]);
    cluster.add_running(request("b", "cpus:4;gpus:5").with_time_limit(3600), &["node1"]);
    cluster.submit(request("a", "cpus:62;gpus:1"));
    let mut evictions = Vec::new();
    for _ in 0..20 {
        cluster.schedule_after_delay();
        for victim in cluster.evicted.clone() {
            evictions.push(victim.job);
            cluster.release(victim);
        }
    }
    assert_eq!(evictions, [1, 2, 3]);
}

#[test]
fn a_job_is_woken_for_a_victim_that_starts_after_it_was_tried() {
    let mut cluster = TestCluster::new(TWO_HALVES, &["cpus:64;gpus:8"]);
    cluster.add_running(request("b", "cpus:4;gpus:1").with_time_limit(36_000), &["node1"]);
    cluster.submit(request("a", "cpus:62;gpus:1"));
    cluster.submit(request("b", "cpus:4;gpus:5").with_time_limit(3600));
    assert_eq!(cluster.schedule(), "3.0@node1");
    assert_eq!(cluster.scheduler.next_wake(), Some(cluster.now.plus(Duration::from_secs(30))));
}

#[test]
fn between_siblings_only_their_own_implied_cpus_count() {
    let file = format!("queues: [{{name: r, guaranteed: {{gpus: 8}}, {TWO_HALVES}}}]");
    let mut cluster = TestCluster::new(&file, &["cpus:64;gpus:8"]);
    cluster.add_running(request("r.a", "cpus:64"), &["node1"]);
    cluster.submit(request("r.b", "cpus:1;gpus:1"));
    assert_eq!(cluster.schedule_after_delay(), "-1.0");
}

#[test]
fn a_guarantee_without_gpus_implies_nothing() {
    let file = "queues: [{name: a, guaranteed: {gpus: 4}}, {name: b, guaranteed: {mem: 100}}]";
    let mut cluster = TestCluster::new(file, &["cpus:64;gpus:8;mem:1000"]);
    cluster.add_running(request("a", "cpus:64"), &["node1"]);
    cluster.submit(request("b", "cpus:1;gpus:1;mem:10"));
    assert_eq!(cluster.schedule_after_delay(), "");
}

#[test]
fn a_mig_instance_loses_its_time_as_a_gpu_does() {
    let file = "queues: [{name: default}, {name: a, guaranteed: {cpus: 4}}]";
    let mig = crate::model::mig_resource("1g.10gb");
    let mut cluster = TestCluster::new(file, &[&format!("cpus:2;gpus:1;{mig}:1")]);
    cluster.add_running(request("default", &format!("cpus:1;{mig}:1")), &["node1"]);
    cluster.advance(3600);
    cluster.add_running(gpus(1), &["node1"]);
    cluster.submit(request("a", "cpus:1"));
    assert_eq!(cluster.schedule_after_delay(), "-2.0");
}
