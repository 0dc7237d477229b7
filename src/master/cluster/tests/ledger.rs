//! The usage ledger, and the report that adds live attempts to it.

use super::*;

const HOUR: i64 = 3_600_000;

/// Granted GPU-hours, by day.
fn hours(cluster: &Cluster, since: i64) -> Vec<(i64, f64)> {
    let charges = cluster.usage_since(Time(since)).charges;
    charges.iter().map(|(key, time)| (key.day.0, time.granted_seconds / 3600.0)).collect()
}

#[test]
fn an_attempt_counts_once_while_it_runs_and_after_it_has_ended() {
    let mut cluster = cluster();
    cluster.set_time(at(23 * HOUR));
    register(&mut cluster, 1, registration("a", "cpus:1;gpus:2"));
    cluster.submit(User::root(), job("cpus:1;gpus:2", 1), None);
    let attempt = launches(cluster.finish_batch())[0].1.id;
    assert_eq!(hours(&cluster, 0), []);
    report(&mut cluster, 1, attempt, TaskState::Running);
    cluster.set_time(at(26 * HOUR));
    assert_eq!(hours(&cluster, 0), [(0, 2.0), (1, 4.0)]);
    assert_eq!(hours(&cluster, 25 * HOUR), [(1, 2.0)]);

    let changes = report(&mut cluster, 1, attempt, TaskState::Finished).changes;
    assert_eq!(changes.iter().filter(|change| matches!(change, Change::Ledger(..))).count(), 2);
    let cluster = restarted(&cluster, at(99 * HOUR));
    assert_eq!(hours(&cluster, 0), [(0, 2.0), (1, 4.0)]);
    assert_eq!(hours(&cluster, 24 * HOUR), [(1, 4.0)]);
    assert_eq!(hours(&cluster, HOUR), [(1, 4.0)], "a part of a day is not the ledger's to give");
}

#[test]
fn a_forward_step_of_the_wall_clock_is_not_charged() {
    let mut cluster = cluster();
    cluster.set_time(at(HOUR));
    register(&mut cluster, 1, registration("a", "cpus:1;gpus:2"));
    cluster.submit(User::root(), job("cpus:1;gpus:2", 1), None);
    let attempt = launches(cluster.finish_batch())[0].1.id;
    report(&mut cluster, 1, attempt, TaskState::Running);
    cluster.set_time(Now { wall: Time(245 * HOUR), ..at(2 * HOUR) });
    assert_eq!(hours(&cluster, 0), [(10, 2.0)]);
    report(&mut cluster, 1, attempt, TaskState::Finished);
    assert_eq!(hours(&cluster, 0), [(10, 2.0)]);
}

#[test]
fn correcting_a_clock_that_was_wrong_from_the_start_corrects_what_a_live_job_was_charged() {
    let mut first = cluster();
    first.set_time(at(HOUR));
    register(&mut first, 1, registration("a", "cpus:1;gpus:2"));
    first.submit(User::root(), job("cpus:1;gpus:2", 2), None);
    let attempt = launches(first.finish_batch())[0].1.id;
    report(&mut first, 1, attempt, TaskState::Running);
    let mut second = restarted(&first, Now { wall: Time(20 * HOUR), ..at(0) });
    register(&mut second, 1, reporting(attempt, registration("a", "cpus:1;gpus:2")));
    report(&mut second, 1, attempt, TaskState::Finished);
    assert_eq!(hours(&second, 0), [(0, 38.0)]);
    second.set_time(Now { wall: Time(2 * HOUR), ..at(0) });
    assert_eq!(hours(&second, 0), [(0, 2.0)]);
}
