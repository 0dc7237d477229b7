//! Hosts with several kinds of GPU, and tasks that share a GPU.

use super::*;

/// A request for a fraction of a GPU.
fn share(fraction: &str, uid: u32) -> JobRequest {
    gpus(0).by_user(uid).with_shape(|shape| {
        shape.resources.set("gpus", fraction.parse().unwrap());
        shape.gpu.is_share = true;
    })
}

/// `AGENT/SHARE_GROUP` for each running task.
fn share_groups(cluster: &TestCluster) -> Vec<String> {
    cluster
        .running
        .values()
        .map(|placed| format!("{}/{}", placed.agent, placed.grant.share_group.unwrap()))
        .collect()
}

#[test]
fn on_a_mixed_host_each_kind_is_counted_and_the_smallest_goes_first() {
    let mut cluster = TestCluster::new("", &[]);
    let devices = [gpu_device("H100", 80), gpu_device("L4", 24), gpu_device("H100", 80)];
    cluster.scheduler.set_agent(
        "mixed",
        AgentOffer {
            gpus: &devices.each_ref().map(|gpu| (gpu, false)),
            ..AgentOffer::of(&"cpus:9;gpus:3".parse().unwrap())
        },
    );
    cluster.submit(gpus(1));
    cluster.submit(gpus(1).with_shape(|shape| shape.gpu.model = Some("l4".into())));
    cluster.submit(gpus(3).with_shape(|shape| shape.gpu.least_memory_mib = Some(25)));
    assert_eq!(cluster.schedule(), "1.0@mixed");
    assert_eq!(cluster.running[&task("1")].grant.kinds, [devices[1].kind()]);
    assert_eq!(cluster.why(2), "waiting for 1 gpus of model `l4`: mixed has 0 of 1 free");
    assert_eq!(
        cluster.why(3),
        "no agent can fit it: it needs 3 gpus with 25 MiB, and the most on offer is 2; there is also `L4` with 24 MiB"
    );
    cluster.submit(gpus(2).with_shape(|shape| shape.gpu.model = Some("h1".into())));
    assert_eq!([cluster.schedule(), cluster.end("1")], ["4.0@mixed", "2.0@mixed"]);
}

#[test]
fn shares_fill_a_gpu_of_their_own_user_before_they_take_another() {
    let mut cluster = TestCluster::new("", &["cpus:9;gpus:2", "cpus:9;gpus:1"]);
    cluster.submit_tasks(share("0.4", 1), 3);
    cluster.schedule();
    cluster.submit(share("0.1", 2));
    cluster.submit(share("0.2", 1));
    cluster.submit(share("0.1", 3));
    cluster.schedule();
    assert_eq!(share_groups(&cluster), ["node2/0", "node2/0", "node1/0", "node1/1", "node2/0"]);
    assert!(cluster.why(4).starts_with("waiting for 0.1 gpus"), "{}", cluster.why(4));
    assert!(cluster.why(4).ends_with("no two users share a GPU"), "{}", cluster.why(4));
    assert_eq!([cluster.end("1.0"), cluster.end("2")], ["", "4.0@node1"]);
}

#[test]
fn preempting_for_a_whole_gpu_evicts_all_tasks_that_share_one() {
    let mut cluster = TestCluster::new(
        "queues: [{name: default}, {name: own, guaranteed: {gpus: 1}}]",
        &["cpus:9;gpus:2"],
    );
    cluster.submit_tasks(share("0.3", 1), 5);
    cluster.schedule();
    cluster.submit(request("own", "gpus:1"));
    assert_eq!(cluster.schedule_after_delay(), "-1.3 -1.4");
    assert_eq!([cluster.end("1.3"), cluster.end("1.4")], ["", "2.0@node1"]);
}
