//! Reservations beside preemption, backfill and each other.

use super::*;

const HOST: &str = "cpus:8;gpus:4";

/// With `None`, it has all of `node1`.
fn reserved(name: &str, seconds: std::ops::Range<i64>, part: Option<&str>) -> Reserved {
    Reserved {
        name: name.into(),
        from: MonotonicTime(seconds.start * 1000),
        until: MonotonicTime(seconds.end * 1000),
        is_maintenance: name == "maintenance",
        room: [("node1".to_owned(), part.map(amounts))].into(),
    }
}

fn within(name: &str, request: JobRequest) -> JobRequest {
    JobRequest {
        may_use_reservation: true,
        ..request.with_shape(|shape| shape.reservation = Some(name.into()))
    }
}

#[test]
fn a_guarantee_preempts_within_the_part_that_is_not_reserved() {
    let mut cluster =
        TestCluster::new("queues: [{name: default}, {name: a, guaranteed: {gpus: 2}}]", &[HOST]);
    cluster.scheduler.set_reservations(vec![reserved("r", 1000..2000, Some("gpus:1"))]);
    (0..3).for_each(|_| cluster.add_running(gpus(1), &["node1"]));
    cluster.submit(request("a", "gpus:2"));
    assert_eq!(cluster.schedule_after_delay(), "-2.0 -3.0");
    assert_eq!(cluster.end("3") + &cluster.end("2"), "4.0@node1");
}

#[test]
fn a_large_job_holds_its_own_part_of_a_host_and_not_the_other() {
    let mut cluster = TestCluster::new("", &[HOST]);
    cluster.scheduler.set_reservations(vec![reserved("r", 0..1000, Some("gpus:2"))]);
    cluster.add_running(within("r", gpus(1)), &["node1"]);
    let large = cluster.submit(within("r", gpus(2)));
    cluster.submit(within("r", gpus(1)));
    cluster.submit(gpus(2));
    assert_eq!(cluster.schedule(), "4.0@node1");
    assert_eq!(cluster.why(large), "waiting for room in its reservation r");
    assert_eq!(cluster.end("1"), "2.0@node1");
    let too_large = cluster.submit(within("r", gpus(3)));
    cluster.schedule();
    assert!(
        cluster.why(too_large).starts_with("it does not fit on the agents of its reservation r")
    );
}

#[test]
fn maintenance_comes_on_top_of_a_reservation() {
    let mut cluster = TestCluster::new("", &[HOST]);
    cluster.scheduler.set_reservations(vec![
        reserved("r", 0..1000, None),
        reserved("maintenance", 100..200, None),
    ]);
    let endless = cluster.submit(within("r", gpus(1)));
    cluster.submit(within("r", gpus(1).with_time_limit(50)));
    cluster.submit(within("maintenance", gpus(1)));
    assert_eq!(cluster.schedule(), "2.0@node1");
    assert!(
        cluster
            .why(endless)
            .starts_with("the room is kept for the reservation maintenance; it could start if")
    );
    assert_eq!(cluster.scheduler.tasks_in_the_way("maintenance"), []);
    cluster.advance(100);
    assert_eq!(cluster.schedule(), "3.0@node1");
    // It has outlasted its limit, as after a slow pull of its image.
    assert_eq!(cluster.scheduler.tasks_in_the_way("maintenance"), [task("2")]);
}

#[test]
fn an_idle_task_lets_no_job_pass_a_backfill_hold() {
    let mut cluster = TestCluster::new("", &[HOST]);
    (0..3).for_each(|_| cluster.add_running(gpus(1), &["node1"]));
    cluster.scheduler.set_idle(task("1"), true);
    cluster.submit(gpus(4));
    cluster.submit(gpus(1));
    assert_eq!(cluster.schedule_after_delay(), "");
}
