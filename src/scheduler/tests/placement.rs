//! Which agent a task goes to, backfill, and gangs.

use super::*;

#[test]
fn tasks_are_packed_and_those_without_gpus_keep_off_gpu_hosts() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:4", "cpus:8;gpus:4", "cpus:2"]);
    cluster.add_running(gpus(1), &["node2"]);
    cluster.submit_tasks(gpus(1), 2);
    cluster.submit_tasks(gpus(0), 3);
    cluster.submit(gpus(4));
    assert_eq!(cluster.schedule(), "2.0@node2 2.1@node2 3.0@node3 3.1@node3 3.2@node2 4.0@node1");
}

#[test]
fn a_task_goes_where_it_leaves_the_other_gpus_their_cpus() {
    let mut cluster = TestCluster::new("", &["cpus:16;gpus:4", "cpus:64;gpus:4"]);
    for agent in ["node1", "node2"] {
        cluster.add_running(request("default", "cpus:4;gpus:1"), &[agent]);
    }
    cluster.submit(request("default", "cpus:12;gpus:1"));
    cluster.submit_tasks(request("default", "cpus:4;gpus:1"), 5);
    assert_eq!(cluster.schedule().split(' ').filter(|word| word.contains('@')).count(), 6);
    assert_eq!(&*cluster.running[&task("3")].agent, "node2");
}

#[test]
fn a_task_leaves_room_for_the_sizes_that_are_asked_for() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:8"; 2]);
    cluster.add_running(gpus(4), &["node1"]);
    cluster.add_running(gpus(3), &["node2"]);
    cluster.submit(gpus(1));
    cluster.submit_tasks(gpus(4), 2);
    assert_eq!(cluster.schedule(), "3.0@node2 4.0@node2 4.1@node1");
}

#[test]
fn only_jobs_that_cannot_delay_a_waiting_job_are_backfilled() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:4"]);
    cluster.add_running(gpus(1).with_time_limit(100), &["node1"]);
    for job in
        [gpus(4), gpus(1), gpus(1).with_time_limit(101), gpus(1).with_time_limit(100), gpus(0)]
    {
        cluster.submit(job);
    }
    assert_eq!(cluster.schedule(), "5.0@node1 6.0@node1");
    assert_eq!(cluster.why(2), "waiting for 4 gpus: node1 has 2 of 4 free");
    let why = "job 2, which has a backfill hold on the room; it could pass if its --time and --grace came to 1m40s";
    assert_eq!(cluster.why(3), format!("waiting behind {why}"));
    assert_eq!([cluster.end("1"), cluster.end("5")], ["", "2.0@node1"]);
}

#[test]
fn what_a_backfill_hold_leaves_over_is_given_out_once() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:8"]);
    cluster.add_running(gpus(5).with_time_limit(100), &["node1"]);
    cluster.submit(gpus(6));
    cluster.submit_tasks(gpus(1), 3);
    assert_eq!(cluster.schedule(), "3.0@node1 3.1@node1");
}

#[test]
fn nothing_is_backfilled_if_the_waiting_jobs_start_is_unknown() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:2"]);
    cluster.add_running(gpus(1), &["node1"]);
    cluster.submit(gpus(2));
    cluster.submit(gpus(1).with_time_limit(1));
    assert_eq!(cluster.schedule(), "");
}

#[test]
fn a_backfill_hold_is_only_on_the_agent_that_is_ready_first() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:4", "cpus:8;gpus:4"]);
    cluster.add_running(gpus(1).with_time_limit(500), &["node1"]);
    cluster.add_running(gpus(2).with_time_limit(100), &["node2"]);
    cluster.submit(gpus(4));
    cluster.submit_tasks(gpus(1), 9);
    assert_eq!(cluster.schedule(), "4.0@node1 4.1@node1 4.2@node1");
}

#[test]
fn a_job_keeps_its_backfill_hold_when_those_it_blocked_fall_to_a_lower_share() {
    let mut cluster = TestCluster::new("", &["cpus:16;gpus:8"]);
    cluster.add_running(gpus(2).by_user(1), &["node1"]);
    cluster.submit_tasks(gpus(1).by_user(2), 100);
    cluster.schedule();
    cluster.submit(gpus(6).by_user(1));
    let steps: Vec<String> = (0..6).map(|index| cluster.end(&format!("2.{index}"))).collect();
    assert_eq!(steps, ["", "", "", "", "", "3.0@node1"]);
}

#[test]
fn small_tasks_do_not_starve_a_large_one_within_a_max() {
    let mut cluster = TestCluster::new("max: {gpus: 2}", &["cpus:8;gpus:8"]);
    cluster.add_running(gpus(1).with_time_limit(100), &["node1"]);
    for job in [gpus(2), gpus(1), gpus(1).with_time_limit(50)] {
        cluster.submit(job);
    }
    assert_eq!(
        [cluster.schedule(), cluster.end("4"), cluster.end("1")],
        ["4.0@node1", "", "2.0@node1"]
    );
}

#[test]
fn jobs_that_fit_nowhere_hold_up_no_other_however_many_they_are() {
    let mut cluster = TestCluster::new("", &["cpus:64;gpus:1", "cpus:8;gpus:4"]);
    for cpus in 16..216 {
        cluster.submit(request("default", &format!("cpus:{cpus};gpus:2")));
    }
    cluster.submit(gpus(4));
    assert_eq!(cluster.schedule(), "201.0@node2");
    assert_eq!(cluster.why(1), "no agent can fit it: it needs 2 gpus, and the most on offer is 1");
    cluster.add_agent("large", "cpus:16;gpus:2");
    assert_eq!(cluster.schedule(), "1.0@large");
}

#[test]
fn a_job_with_on_waits_until_that_agent_is_open_and_has_room() {
    let mut cluster = TestCluster::new("", &[]);
    cluster.submit(gpus(1).with_shape(|shape| shape.on = Some("b".into())));
    cluster.add_agent("a", "cpus:1;gpus:1");
    assert_eq!([cluster.schedule(), cluster.why(1)], ["", "no agent is registered as b"]);
    let offer = "cpus:1;gpus:1".parse().unwrap();
    cluster.scheduler.set_agent("b", AgentOffer { is_open: false, ..AgentOffer::of(&offer) });
    assert_eq!(
        [cluster.schedule(), cluster.why(1)],
        ["", "every agent that could fit it is draining or away"]
    );
    cluster.scheduler.set_agent(
        "b",
        AgentOffer { gpus: &[(&gpu_device("A", 1), true)], ..AgentOffer::of(&offer) },
    );
    assert_eq!([cluster.schedule(), cluster.why(1)], ["", "waiting for 1 gpus: b has 0 of 1 free"]);
    cluster.scheduler.set_agent("b", AgentOffer::of(&offer));
    assert_eq!(cluster.schedule(), "1.0@b");
}

#[test]
fn an_agent_takes_only_so_many_tasks_however_small() {
    let mut cluster = TestCluster::new("", &["cpus:8"]);
    cluster.submit_tasks(request("default", "cpus:0.001"), 1001);
    assert_eq!(cluster.decide().len(), 1000);
    assert_eq!(cluster.why(1), "waiting for 1 task slots: node1 has 0 of 1000 free");
}

#[test]
fn what_is_reserved_for_a_role_is_used_first_and_by_its_queues_alone() {
    let file = "queues: [{name: systems}, {name: system, queues: [{name: logs}]}]";
    let mut cluster = TestCluster::new(file, &["cpus:2;cpus(system):1"]);
    cluster.submit_tasks(request("systems", "cpus:1"), 3);
    assert_eq!(cluster.schedule(), "1.0@node1 1.1@node1");
    cluster.submit_tasks(request("system.logs", "cpus:1"), 2);
    assert_eq!(
        [cluster.schedule(), cluster.end("1.0"), cluster.end("2.0")],
        ["2.0@node1", "1.2@node1", "2.1@node1"]
    );
}

#[test]
fn ports_are_given_in_rotation_and_by_role() {
    let file = "queues: [{name: a}, {name: b}]";
    let mut cluster = TestCluster::new(file, &["cpus:9;ports:[10-13];ports(b):[20-20]"]);
    let with_ports = |queue| request(queue, "cpus:1").with_shape(|shape| shape.ports = 2);
    cluster.submit_tasks(with_ports("a"), 3);
    cluster.submit(with_ports("b"));
    cluster.schedule();
    let ports = |cluster: &TestCluster| {
        cluster.running.values().map(|placed| placed.ports.clone()).collect::<Vec<_>>()
    };
    assert_eq!(ports(&cluster), [[10, 11], [20, 12]]);
    assert_eq!(cluster.why(1), "waiting for 2 ports: node1 has 1 of 4 free");
    cluster.end("1.0");
    assert_eq!(ports(&cluster), [[13, 10], [20, 12]]);
}

#[test]
fn gangs_start_whole_and_never_deadlock() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:2", "cpus:8;gpus:2"]);
    cluster.add_running(gpus(2), &["node1"]);
    for uid in 1..3 {
        cluster.submit(gpus(1).gang_of(3).by_user(uid));
    }
    cluster.submit(gpus(1).by_user(3));
    assert_eq!(cluster.schedule(), "");
    assert_eq!(cluster.why(2), "waiting for room for all 3 tasks at once: there is room for 2");
    assert_eq!(cluster.end("1"), "2.0@node1 2.1@node1 2.2@node2");
    assert_eq!([cluster.end("2.0"), cluster.end("2.1")], ["", "3.0@node2 3.1@node1 3.2@node1"]);
}

#[test]
fn one_task_per_host_still_holds_after_a_gang_is_disbanded() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:4", "cpus:8;gpus:4"]);
    let nodes = |count| gpus(1).gang_of(count).with_shape(|shape| shape.one_per_host = true);
    cluster.submit(nodes(3));
    cluster.submit(nodes(2));
    assert_eq!(cluster.schedule(), "2.0@node1 2.1@node2");
    let why = "no agents can fit it: it has 3 tasks, one to a host, and they could hold 2";
    assert_eq!(cluster.why(1), why);
    cluster.scheduler.disband(1);
    assert_eq!([cluster.schedule(), cluster.end("1.1")], ["1.0@node1 1.1@node2", "1.2@node2"]);
}

#[test]
fn a_job_at_its_own_queues_max_holds_nothing_of_the_parent_queues_max() {
    let mut cluster = TestCluster::new(
        "{max: {gpus: 8}, queues: [{name: a, max: {gpus: 4}}, {name: b}]}",
        &["gpus:16"],
    );
    cluster.add_running(request("a", "gpus:1"), &["node1"]);
    cluster.add_running(request("b", "gpus:4"), &["node1"]);
    cluster.submit(request("a", "gpus:4"));
    cluster.submit(request("b", "gpus:1"));
    assert_eq!(cluster.schedule(), "4.0@node1");
}

#[test]
fn a_cpu_job_tries_every_host_without_gpus_before_one_with() {
    let mut hosts: Vec<String> = (1..=9).map(|cpus| format!("cpus:{cpus}")).collect();
    hosts.push("cpus:8;gpus:1".into());
    let mut cluster = TestCluster::new("", &hosts.iter().map(String::as_str).collect::<Vec<_>>());
    let excluded = (1..=8).map(|number| format!("node{number}")).collect();
    cluster.submit(gpus(0).with_shape(|shape| shape.excluded = excluded));
    assert_eq!(cluster.schedule(), "1.0@node9");
}
