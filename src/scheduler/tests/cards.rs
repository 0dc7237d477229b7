//! Kinds of GPU, and shares of one.

use super::*;

fn share(fraction: &str, uid: u32) -> JobRequest {
    gpus(0).by(uid).shaped(|shape| {
        shape.resources.set("gpus", fraction.parse().unwrap());
        shape.gpu.is_share = true;
    })
}

fn groups(lab: &Lab) -> Vec<String> {
    lab.running
        .values()
        .map(|at| format!("{}/{}", at.agent, at.grant.share_group.unwrap()))
        .collect()
}

#[test]
fn on_a_mixed_host_each_kind_is_counted_and_the_smallest_goes_first() {
    let mut lab = Lab::new("", &[]);
    let cards = [card("H100", 80), card("L4", 24), card("H100", 80)];
    lab.scheduler.set_agent(
        "mixed",
        &"cpus:9;gpus:3".parse().unwrap(),
        &cards.each_ref().map(|gpu| (gpu, false)),
        [].into(),
        true,
    );
    lab.submit(gpus(1));
    lab.submit(gpus(1).shaped(|shape| shape.gpu.model = Some("l4".into())));
    lab.submit(gpus(3).shaped(|shape| shape.gpu.least_memory_mib = Some(25)));
    assert_eq!(lab.step(), "1.0@mixed");
    assert_eq!(lab.running[&task("1")].grant.kinds, [cards[1].kind()]);
    assert_eq!(lab.why(2), "waiting for 1 gpus of model `l4`: mixed has 0 of 1 free");
    assert_eq!(
        lab.why(3),
        "no agent can fit it: it needs 3 gpus with 25 MiB, and the most on offer is 2; there is also `L4` with 24 MiB"
    );
    lab.submit(gpus(2).shaped(|shape| shape.gpu.model = Some("h1".into())));
    assert_eq!([lab.step(), lab.end("1")], ["4.0@mixed", "2.0@mixed"]);
}

#[test]
fn shares_fill_a_gpu_of_their_own_user_before_they_take_another() {
    let mut lab = Lab::new("", &["cpus:9;gpus:2", "cpus:9;gpus:1"]);
    lab.submit_many(share("0.4", 1), 3);
    lab.step();
    lab.submit(share("0.1", 2));
    lab.submit(share("0.2", 1));
    lab.submit(share("0.1", 3));
    lab.step();
    assert_eq!(groups(&lab), ["node2/0", "node2/0", "node1/0", "node1/1", "node1/0"]);
    assert!(lab.why(4).starts_with("waiting for 0.1 gpus"), "{}", lab.why(4));
    assert!(lab.why(4).ends_with("no two users share a GPU"), "{}", lab.why(4));
    assert_eq!([lab.end("1.0"), lab.end("2")], ["", "4.0@node1"]);
}

#[test]
fn a_whole_gpu_is_won_back_from_all_that_share_it() {
    let mut lab = Lab::new(
        "queues: [{name: default}, {name: own, guaranteed: {gpus: 1}}]",
        &["cpus:9;gpus:2"],
    );
    lab.submit_many(share("0.3", 1), 5);
    lab.step();
    lab.submit(ask("own", "gpus:1"));
    assert_eq!(lab.step_after_delay(), "-1.3 -1.4");
    assert_eq!([lab.end("1.3"), lab.end("1.4")], ["", "2.0@node1"]);
}
