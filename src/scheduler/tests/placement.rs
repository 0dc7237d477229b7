//! Where tasks go, who may pass whom, and gangs.

use super::*;

#[test]
fn tasks_are_packed_and_those_without_gpus_keep_off_gpu_hosts() {
    let mut lab = Lab::new("", &["cpus:8;gpus:4", "cpus:8;gpus:4", "cpus:2"]);
    lab.runs(gpus(1), &["node2"]);
    lab.submit_many(gpus(1), 2);
    lab.submit_many(gpus(0), 3);
    lab.submit(gpus(4));
    assert_eq!(lab.step(), "2.0@node2 2.1@node2 3.0@node3 3.1@node3 3.2@node2 4.0@node1");
}

#[test]
fn a_large_task_reserves_and_only_what_cannot_delay_it_passes() {
    let mut lab = Lab::new("", &["cpus:8;gpus:4"]);
    lab.runs(gpus(1).lasting(100), &["node1"]);
    for ask in [gpus(4), gpus(1), gpus(1).lasting(101), gpus(1).lasting(100), gpus(0)] {
        lab.submit(ask);
    }
    assert_eq!(lab.step(), "5.0@node1 6.0@node1");
    assert_eq!(lab.why(2), "waiting for 4 gpus: node1 has 2 of 4 free");
    let why =
        "job 2, which has reserved the room; it could pass if its --time and --grace came to 1m40s";
    assert_eq!(lab.why(3), format!("waiting behind {why}"));
    assert_eq!([lab.end("1"), lab.end("5")], ["", "2.0@node1"]);
}

#[test]
fn what_a_reservation_leaves_over_is_given_once() {
    let mut lab = Lab::new("", &["cpus:8;gpus:8"]);
    lab.runs(gpus(5).lasting(100), &["node1"]);
    lab.submit(gpus(6));
    lab.submit_many(gpus(1), 3);
    assert_eq!(lab.step(), "3.0@node1 3.1@node1");
}

#[test]
fn nothing_passes_where_it_is_unknown_when_the_room_comes() {
    let mut lab = Lab::new("", &["cpus:8;gpus:2"]);
    lab.runs(gpus(1), &["node1"]);
    lab.submit(gpus(2));
    lab.submit(gpus(1).lasting(1));
    assert_eq!(lab.step(), "");
}

#[test]
fn a_reservation_is_on_the_one_agent_that_is_ready_first() {
    let mut lab = Lab::new("", &["cpus:8;gpus:4", "cpus:8;gpus:4"]);
    lab.runs(gpus(1).lasting(500), &["node1"]);
    lab.runs(gpus(2).lasting(100), &["node2"]);
    lab.submit(gpus(4));
    lab.submit_many(gpus(1), 9);
    assert_eq!(lab.step(), "4.0@node1 4.1@node1 4.2@node1");
}

#[test]
fn a_job_keeps_its_reservation_when_those_it_held_back_fall_to_a_lower_share() {
    let mut lab = Lab::new("", &["cpus:16;gpus:8"]);
    lab.runs(gpus(2).by(1), &["node1"]);
    lab.submit_many(gpus(1).by(2), 100);
    lab.step();
    lab.submit(gpus(6).by(1));
    let steps: Vec<String> = (0..6).map(|index| lab.end(&format!("2.{index}"))).collect();
    assert_eq!(steps, ["", "", "", "", "", "3.0@node1"]);
}

#[test]
fn small_tasks_do_not_starve_a_large_one_within_a_max() {
    let mut lab = Lab::new("max: {gpus: 2}", &["cpus:8;gpus:8"]);
    lab.runs(gpus(1).lasting(100), &["node1"]);
    for ask in [gpus(2), gpus(1), gpus(1).lasting(50)] {
        lab.submit(ask);
    }
    assert_eq!([lab.step(), lab.end("4"), lab.end("1")], ["4.0@node1", "", "2.0@node1"]);
}

#[test]
fn jobs_that_fit_nowhere_hold_up_no_other_however_many_they_are() {
    let mut lab = Lab::new("", &["cpus:64;gpus:1", "cpus:8;gpus:4"]);
    (16..216).for_each(|cpus| _ = lab.submit(ask("default", &format!("cpus:{cpus};gpus:2"))));
    lab.submit(gpus(4));
    assert_eq!(lab.step(), "201.0@node2");
    assert_eq!(lab.why(1), "no agent can fit it: it needs 2 gpus, and the most on offer is 1");
    lab.offer("large", "cpus:16;gpus:2");
    assert_eq!(lab.step(), "1.0@large");
}

#[test]
fn only_open_agents_get_tasks_and_on_names_one() {
    let mut lab = Lab::new("", &[]);
    lab.submit(gpus(1).shaped(|shape| shape.on = Some("b".into())));
    lab.offer("a", "cpus:1;gpus:1");
    assert_eq!([lab.step(), lab.why(1)], ["", "no agent is registered as b"]);
    let offer = "cpus:1;gpus:1".parse().unwrap();
    lab.scheduler.set_agent("b", &offer, &[], [].into(), false);
    assert_eq!([lab.step(), lab.why(1)], ["", "every agent that could fit it is draining or away"]);
    lab.scheduler.set_agent("b", &offer, &[(&card("A", 1), true)], [].into(), true);
    assert_eq!([lab.step(), lab.why(1)], ["", "waiting for 1 gpus: b has 0 of 1 free"]);
    lab.scheduler.set_agent("b", &offer, &[], [].into(), true);
    assert_eq!(lab.step(), "1.0@b");
}

#[test]
fn an_agent_takes_only_so_many_tasks_however_small() {
    let mut lab = Lab::new("", &["cpus:8"]);
    lab.submit_many(ask("default", "cpus:0.001"), 1001);
    assert_eq!(lab.decide().len(), 1000);
    assert_eq!(lab.why(1), "waiting for 1 task slots: node1 has 0 of 1000 free");
}

#[test]
fn what_is_reserved_for_a_role_is_used_first_and_by_its_queues_alone() {
    let file = "queues: [{name: systems}, {name: system, queues: [{name: logs}]}]";
    let mut lab = Lab::new(file, &["cpus:2;cpus(system):1"]);
    lab.submit_many(ask("systems", "cpus:1"), 3);
    assert_eq!(lab.step(), "1.0@node1 1.1@node1");
    lab.submit_many(ask("system.logs", "cpus:1"), 2);
    assert_eq!(
        [lab.step(), lab.end("1.0"), lab.end("2.0")],
        ["2.0@node1", "1.2@node1", "2.1@node1"]
    );
}

#[test]
fn ports_are_given_in_rotation_and_by_role() {
    let file = "queues: [{name: a}, {name: b}]";
    let mut lab = Lab::new(file, &["cpus:9;ports:[10-13];ports(b):[20-20]"]);
    let with_ports = |queue| ask(queue, "cpus:1").shaped(|shape| shape.ports = 2);
    lab.submit_many(with_ports("a"), 3);
    lab.submit(with_ports("b"));
    lab.step();
    let ports = |lab: &Lab| lab.running.values().map(|at| at.ports.clone()).collect::<Vec<_>>();
    assert_eq!(ports(&lab), [[10, 11], [20, 12]]);
    assert_eq!(lab.why(1), "waiting for 2 ports: node1 has 1 of 4 free");
    lab.end("1.0");
    assert_eq!(ports(&lab), [[13, 10], [20, 12]]);
}

#[test]
fn gangs_start_whole_and_never_deadlock() {
    let mut lab = Lab::new("", &["cpus:8;gpus:2", "cpus:8;gpus:2"]);
    lab.runs(gpus(2), &["node1"]);
    (1..3).for_each(|uid| _ = lab.submit(gpus(1).gang(3).by(uid)));
    lab.submit(gpus(1).by(3));
    assert_eq!(lab.step(), "");
    assert_eq!(lab.why(2), "waiting for room for all 3 tasks at once: there is room for 2");
    assert_eq!(lab.end("1"), "2.0@node1 2.1@node1 2.2@node2");
    assert_eq!([lab.end("2.0"), lab.end("2.1")], ["", "3.0@node2 3.1@node1 3.2@node1"]);
}

#[test]
fn nodes_means_one_to_a_host_even_once_disbanded() {
    let mut lab = Lab::new("", &["cpus:8;gpus:4", "cpus:8;gpus:4"]);
    let nodes = |count| gpus(1).gang(count).shaped(|shape| shape.one_per_host = true);
    lab.submit(nodes(3));
    lab.submit(nodes(2));
    assert_eq!(lab.step(), "2.0@node1 2.1@node2");
    let why = "no agents can fit it: it has 3 tasks, one to a host, and they could hold 2";
    assert_eq!(lab.why(1), why);
    lab.scheduler.disband(1);
    assert_eq!([lab.step(), lab.end("1.1")], ["1.0@node1 1.1@node2", "1.2@node2"]);
}

#[test]
fn a_job_at_its_own_queues_max_holds_none_of_its_parents() {
    let mut lab =
        Lab::new("{max: {gpus: 8}, queues: [{name: a, max: {gpus: 4}}, {name: b}]}", &["gpus:16"]);
    lab.runs(ask("a", "gpus:1"), &["node1"]);
    lab.runs(ask("b", "gpus:4"), &["node1"]);
    lab.submit(ask("a", "gpus:4"));
    lab.submit(ask("b", "gpus:1"));
    assert_eq!(lab.step(), "4.0@node1");
}
