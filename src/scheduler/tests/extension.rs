//! Changes to jobs: more time, and a place at the front of the user's line.

use super::*;

impl TestCluster {
    /// The job that would be delayed, and the seconds that could be added without that.
    fn extend(&mut self, job: JobId, seconds: u64) -> Option<(JobId, u64)> {
        let request = self.request_of(job).clone().with_time_limit(seconds);
        self.scheduler
            .delay_by(job, request, self.now)
            .map(|delay| (delay.job, delay.spare.unwrap_or_default().as_secs()))
    }
}

#[test]
fn a_backfilled_job_cannot_grow_into_the_one_that_it_passed() {
    for file in ["", "queues: [{name: default, max: {gpus: 4}}]"] {
        let host = if file.is_empty() { "cpus:8;gpus:4" } else { "cpus:8;gpus:16" };
        let mut cluster = TestCluster::new(file, &[host]);
        cluster.submit(gpus(2).with_time_limit(100));
        cluster.submit(gpus(4));
        cluster.submit(gpus(2).with_time_limit(30));
        assert_eq!(cluster.schedule(), "1.0@node1 3.0@node1");
        assert_eq!(cluster.extend(3, 101), Some((2, 70)));
        assert_eq!(cluster.extend(3, 100), None);
        // Job 1 came first, and has passed nobody.
        assert_eq!(cluster.extend(1, 1000), None);
        cluster.scheduler.withdraw(task("2"));
        assert_eq!(cluster.extend(3, 1000), None);
    }
}

#[test]
fn the_promise_holds_for_the_next_job_in_line_and_while_the_agent_is_away() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:4"]);
    cluster.submit(gpus(2).with_time_limit(100));
    cluster.submit(gpus(4));
    cluster.submit(gpus(4));
    cluster.submit(gpus(2).with_time_limit(30));
    cluster.submit(gpus(4));
    assert_eq!(cluster.schedule(), "1.0@node1 4.0@node1");
    cluster.scheduler.withdraw(task("2"));
    assert_eq!(cluster.extend(4, 101), Some((3, 70)));
    cluster.close_agent("node1", "cpus:8;gpus:4");
    assert_eq!(cluster.extend(4, 31), Some((3, 0)));
    assert_eq!(cluster.extend(4, 29), None);
    // Job 5 came later, and was never passed.
    cluster.scheduler.withdraw(task("3"));
    assert_eq!(cluster.extend(4, 1000), None);
}

#[test]
fn a_job_that_is_held_or_resized_loses_its_protection() {
    let first_to_start = |change: &dyn Fn(&mut Scheduler)| {
        let mut cluster = TestCluster::new("", &["cpus:8;gpus:4"]);
        cluster.submit(request("default", "cpus:5"));
        cluster.submit(gpus(2).by_user(9));
        cluster.schedule();
        cluster.submit(gpus(4));
        cluster.submit(gpus(1));
        assert_eq!(cluster.schedule(), "");
        cluster.scheduler.withdraw(task("4"));
        change(&mut cluster.scheduler);
        cluster.submit(gpus(4).by_user(7));
        cluster.end("2")
    };
    assert_eq!(first_to_start(&|_| {}), "3.0@node1");
    assert_eq!(first_to_start(&|scheduler| scheduler.end_protection(3)), "5.0@node1");
    assert_eq!(first_to_start(&|scheduler| scheduler.update_job(3, gpus(3))), "5.0@node1");
}

#[test]
fn a_whole_host_without_gpus_is_not_one_that_has_some() {
    let mut cluster = TestCluster::new("", &["cpus:8", "cpus:8;gpus:4"]);
    cluster.submit_tasks(request("default", "cpus:8").with_shape(|s| s.is_exclusive = true), 2);
    assert_eq!(cluster.schedule(), "1.0@node1");
}

#[test]
fn room_that_the_waiting_job_leaves_over_can_be_kept_only_once() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:4"]);
    cluster.submit(gpus(2).with_time_limit(100));
    cluster.submit(gpus(3));
    cluster.submit(gpus(1).with_time_limit(30));
    cluster.submit(gpus(1).with_time_limit(30));
    assert_eq!(cluster.schedule(), "1.0@node1 3.0@node1 4.0@node1");
    assert_eq!(cluster.extend(3, 1000), None);
    cluster.scheduler.update_job(3, gpus(1).with_time_limit(1000));
    assert_eq!(cluster.extend(4, 1000), Some((2, 70)));
}

#[test]
fn a_job_that_goes_first_passes_only_its_own_users_jobs() {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:1"]);
    cluster.submit(gpus(1).by_user(7));
    cluster.submit(gpus(1).with_priority(-1));
    cluster.submit(gpus(1));
    cluster.submit(gpus(1).with_priority(-1));
    cluster.scheduler.update_job(4, JobRequest { precedence: 1, ..gpus(1).with_priority(-1) });
    assert_eq!(cluster.schedule(), "1.0@node1");
    assert_eq!(cluster.end("1"), "4.0@node1");
    assert_eq!(cluster.end("4"), "3.0@node1");
}
