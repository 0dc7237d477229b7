//! A step of the wall clock neither fires a timer nor holds one back.

use super::*;
use crate::model::Gang;

const YEAR: i64 = 365 * 86_400_000;

fn tick_at(cluster: &mut Cluster, monotonic: i64, wall: i64) -> Effects {
    cluster.set_time(Now { wall: Time(wall), monotonic: MonotonicTime(monotonic) });
    cluster.tick(Duration::ZERO);
    cluster.finish_batch()
}

fn pausing_for_a_second() -> Cluster {
    let (mut cluster, attempt) = running(JobSpec { retries: 1, ..job("cpus:1", 1) });
    report(&mut cluster, 1, attempt, TaskState::Failed);
    cluster
}

#[test]
fn a_retrys_pause_is_timed_by_the_monotonic_clock() {
    let mut cluster = pausing_for_a_second();
    assert_eq!(launches(tick_at(&mut cluster, 999, YEAR)).len(), 0);
    assert_eq!(launches(tick_at(&mut cluster, 1000, -YEAR)).len(), 1);
}

#[test]
fn a_gangs_timeout_is_timed_by_the_monotonic_clock() {
    let mut cluster = cluster();
    let mut spec = job("cpus:1", 2);
    let timeout = Some(Duration::from_secs(5));
    spec.placement.gang = Some(Gang { is_hard: true, timeout, one_per_host: false });
    cluster.submit(User::root(), spec, None);
    cluster.finish_batch();
    assert_eq!(states(&tick_at(&mut cluster, 4999, YEAR)), "");
    assert!(states(&tick_at(&mut cluster, 5000, -YEAR)).ends_with("FAILED"));
}

#[test]
fn a_pause_goes_on_after_a_restart_and_never_grows() {
    for (wall, left) in [(400, 600), (-YEAR, 1000)] {
        let now = Now { wall: Time(wall), monotonic: MonotonicTime(0) };
        let mut cluster = restarted(&pausing_for_a_second(), now);
        register(&mut cluster, 2, registration("a", "cpus:1"));
        assert_eq!(launches(tick_at(&mut cluster, left - 1, wall)).len(), 0);
        assert_eq!(launches(tick_at(&mut cluster, left, wall)).len(), 1);
    }
}

#[test]
fn correcting_a_clock_that_was_wrong_from_the_start_moves_only_the_times_that_it_gave() {
    const YEAR: i64 = 365 * 24 * 3_600_000;
    let mut first = cluster();
    register(&mut first, 1, registration("a", "cpus:1"));
    first.submit(User::root(), job("cpus:1", 1), None);
    first.finish_batch();
    let mut second = restarted(&first, Now { wall: Time(YEAR + 5000), ..at(0) });
    second.submit(User::root(), job("cpus:1", 1), None);
    second.set_time(Now { wall: Time(6000), ..at(1000) });
    assert_eq!([1, 2].map(|id| second.job(id).unwrap().status.submitted), [Time(0), Time(5000)]);
}
