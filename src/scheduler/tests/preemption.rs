//! Who is evicted, and who gets the room.

use super::*;

/// `c1` and `c2` are children of `P`, with these settings each.
fn family(parent: &str, c1: &str, c2: &str, agents: &[&str]) -> Lab {
    let children = format!("[{{name: c1, {c1}}}, {{name: c2, {c2}}}]");
    Lab::new(
        &format!("queues: [{{name: default}}, {{name: P, queues: {children}, {parent}}}]"),
        agents,
    )
}

fn g(amount: u32) -> String {
    format!("guaranteed: {{first: {amount}}}")
}

fn first(queue: &str, amount: u32) -> JobRequest {
    ask(queue, &format!("first:{amount}"))
}

fn evicted(mut lab: Lab, running: &[(u32, &str)], asked: u32) -> String {
    running.iter().for_each(|(amount, agent)| lab.runs(first("P.c1", *amount), &[agent]));
    lab.submit(first("P.c2", asked));
    lab.step_after_delay()
}

#[test]
fn only_the_quota_is_in_the_way_and_the_newer_goes() {
    let lab = family("max: {first: 10}", &g(5), &g(5), &["first:20"]);
    assert_eq!(evicted(lab, &[(5, "node1"), (5, "node1")], 5), "-2.0");
}

#[test]
fn nothing_goes_if_no_agent_could_hold_the_asker() {
    let lab = family("", &g(4), &g(6), &["first:5", "first:5"]);
    assert_eq!(evicted(lab, &[(5, "node1"), (5, "node2")], 6), "");
}

#[test]
fn a_large_task_cannot_keep_what_it_borrowed() {
    assert_eq!(evicted(family("", &g(4), &g(4), &["first:8"]), &[(8, "node1")], 4), "-1.0");
}

#[test]
fn a_parents_guarantee_is_no_claim_on_a_sibling() {
    assert_eq!(evicted(family(&g(10), "", "", &["first:2"]), &[(1, "node1"); 2], 1), "");
}

#[test]
fn a_guarantee_of_nothing_is_no_claim() {
    assert_eq!(evicted(family("", &g(10), &g(0), &["first:10"]), &[(5, "node1"); 2], 5), "");
}

#[test]
fn nothing_goes_unless_what_may_go_is_enough() {
    assert_eq!(evicted(family("", &g(4), &g(6), &["first:8"]), &[(2, "node1"); 4], 6), "");
}

/// YUNIKORN-1790: the victim followed a map's iteration order.
#[test]
fn the_victim_is_the_same_whatever_the_order() {
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut children =
            [format!("{{name: child1, {}}}", g(5)), format!("{{name: child2, {}}}", g(5))];
        random.shuffle(&mut children);
        let parent = format!(
            "{{name: parent, max: {{first: 20}}, {}, queues: [{}]}}",
            g(10),
            children.join(",")
        );
        let (mut top, mut agents) = ([parent, "{name: unlimited}".into()], ["node1", "node2"]);
        let mut tasks: Vec<_> = agents
            .iter()
            .flat_map(|&on| [("unlimited", 11, on), ("parent.child1", 5, on)])
            .collect();
        random.shuffle(&mut top);
        random.shuffle(&mut agents);
        random.shuffle(&mut tasks);

        let mut lab =
            Lab::new(&format!("{{max: {{first: 40}}, queues: [{}]}}", top.join(",")), &[]);
        agents.iter().for_each(|agent| lab.offer(agent, "first:20"));
        tasks.iter().for_each(|&(queue, amount, on)| lab.runs(first(queue, amount), &[on]));
        let victim = 1 + tasks.iter().position(|t| *t == ("parent.child1", 5, "node1")).unwrap();
        lab.submit(first("parent.child2", 5));
        lab.pass(29);
        assert_eq!(lab.step(), "");
        assert!(lab.why(5).ends_with("has 4 of 20 free; it may preempt in 1s"), "{}", lab.why(5));
        lab.pass(1);
        assert_eq!(lab.scheduler.next_wake(), Some(lab.now));
        assert_eq!([lab.step(), lab.step_after_delay()], [format!("-{victim}.0"), String::new()]);
        assert_eq!([lab.end(&victim.to_string()), lab.step_after_delay()], ["5.0@node1", ""]);
    }
}

#[test]
fn victims_go_by_priority_then_amount_then_number() {
    for (running, expected) in [
        (&[(4, -1), (2, 0), (2, 0)][..], "-1.0"),
        (&[(5, 0), (1, 0), (2, 0)], "-2.0 -3.0"),
        (&[(3, 0), (1, 0), (1, 0), (1, 0), (2, 0)], "-1.0"),
        (&[(3, 9), (4, 9), (1, 0)], "-1.0"),
        (&[(8, 100)], "-1.0"),
    ] {
        let mut lab = family("", "", &g(4), &["first:8"]);
        for &(amount, priority) in running {
            lab.runs(first("P.c1", amount).with_priority(priority), &["node1"]);
        }
        lab.submit(first("P.c2", 3));
        assert_eq!(lab.step_after_delay(), expected, "{running:?}");
    }
}

#[test]
fn the_room_goes_to_the_asker_and_the_victims_keep_their_place() {
    let mut lab = family("", "", &g(4), &["first:4"]);
    (0..2).for_each(|_| lab.runs(first("default", 2), &["node1"]));
    lab.submit(first("default", 2));
    lab.submit(first("P.c2", 4));
    assert_eq!(lab.step_after_delay(), "-1.0 -2.0");
    assert_eq!(lab.why(4), "waiting for the tasks that make room for it to end");
    lab.submit(first("P.c2", 1).with_priority(9));
    assert_eq!([lab.end("2"), lab.end("1")], ["", "4.0@node1"]);
    assert_eq!(lab.end("4"), "5.0@node1 1.0@node1");
}

#[test]
fn many_tasks_evict_at_once_up_to_the_guarantee_and_share_a_large_victim() {
    let mut lab = family("", "", &g(5), &["first:4", "first:4", "first:4"]);
    lab.runs(first("default", 4), &["node1", "node2", "node3"]);
    lab.submit_many(first("P.c2", 1), 100);
    assert_eq!([lab.step_after_delay(), lab.step_after_delay()], ["-1.0 -1.1", ""]);
}

#[test]
fn a_promise_lapses_with_its_asker_or_its_agent() {
    let mut lab = family("", "", &g(4), &["first:4", "first:4"]);
    lab.runs(first("default", 4), &["node1", "node2"]);
    lab.submit(first("P.c2", 4));
    assert_eq!(lab.step_after_delay(), "-1.0");
    lab.scheduler.set_agent("node1", &"first:4".parse().unwrap(), &[], [].into(), false);
    assert_eq!(lab.step(), "-1.1");
    lab.scheduler.withdraw(task("2"));
    lab.scheduler.remove_job(2);
    assert_eq!(lab.end("1.1"), "1.1@node2");
}

#[test]
fn a_task_that_wants_nothing_guaranteed_has_no_claim() {
    let mut lab = family("", "", &g(4), &["cpus:1;first:4"]);
    lab.runs(ask("default", "cpus:1"), &["node1"]);
    lab.submit(ask("P.c2", "cpus:1"));
    assert_eq!(lab.step_after_delay(), "");
    lab.submit(ask("P.c2", "cpus:1;first:1"));
    assert_eq!(lab.step_after_delay(), "-1.0");
}

#[test]
fn a_gang_is_evicted_whole_and_evicts_for_its_whole_self_or_not_at_all() {
    let mut lab = family("", &g(2), &g(6), &["first:2", "first:2", "first:2", "first:2"]);
    lab.runs(first("default", 2).gang(2), &["node1", "node4"]);
    lab.runs(first("P.c1", 2), &["node2", "node3"]);
    lab.submit(first("P.c2", 2).gang(4));
    assert_eq!(lab.step_after_delay(), "");
    lab.submit(first("P.c2", 2).gang(3).with_priority(1));
    assert_eq!(lab.step_after_delay(), "-1.0 -1.1 -2.0");
    assert_eq!([lab.end("1.0"), lab.end("2.0")], ["", ""]);
    assert_eq!(lab.end("1.1"), "4.0@node1 4.1@node2 4.2@node4");
}

#[test]
fn a_victim_that_a_later_one_makes_needless_is_spared() {
    let mut lab = family("", "", &g(4), &["first:2", "first:2", "first:2"]);
    lab.runs(first("default", 2), &["node1"]);
    lab.runs(first("default", 2).gang(2), &["node2", "node3"]);
    lab.submit(first("P.c2", 2).gang(2));
    assert_eq!(lab.step_after_delay(), "-2.0 -2.1");
}

#[test]
fn nothing_is_evicted_on_the_word_of_a_task_that_is_out_of_reach() {
    let mut lab = family("", "", &format!("{}, max: {{first: 4}}", g(4)), &["first:4", "first:4"]);
    lab.runs(first("P.c2", 4), &["node1"]);
    lab.runs(first("default", 4), &["node2"]);
    lab.scheduler.set_agent("node1", &"first:4".parse().unwrap(), &[], [].into(), false);
    lab.scheduler.set_outlook(task("1"), true, false);
    lab.submit(first("P.c2", 4));
    assert_eq!(lab.step_after_delay(), "");
}

#[test]
fn hopeless_askers_do_not_take_every_search() {
    let mut lab = family(&g(1000), &g(900), &g(1), &["first:100", "first:1"]);
    lab.runs(first("P.c1", 100), &["node1"]);
    lab.runs(first("default", 1), &["node2"]);
    let on_first_agent =
        |amount| first("P.c1", amount).shaped(|shape| shape.on = Some("node1".into()));
    (1..60).for_each(|amount| _ = lab.submit(on_first_agent(amount)));
    lab.submit(first("P.c1", 1));
    lab.pass(29);
    let steps: String = (0..12).map(|_| (lab.pass(1), lab.step()).1).collect();
    assert_eq!(steps, "-2.0");
}

#[test]
fn a_reservation_does_not_keep_a_guarantee_waiting_beside_a_borrower() {
    let mut lab = family("", "", &g(4), &["first:8"]);
    lab.runs(first("default", 7), &["node1"]);
    lab.submit(first("P.c2", 8));
    lab.submit_many(first("P.c2", 1), 1);
    assert_eq!([lab.step(), lab.step_after_delay()], ["", "3.0@node1"]);
    lab.submit(first("P.c2", 1));
    assert_eq!([lab.end("1"), lab.step_after_delay(), lab.end("3")], ["", "", "2.0@node1"]);
}
