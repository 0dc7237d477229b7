//! When the waiting jobs are expected to start, and in which order.

use super::*;

impl TestCluster {
    /// Such as `2@60 3?1`, in the order of position: job 2 starts in 60 s, and job 3 awaits job 1,
    /// which has no time limit.
    fn estimates_with(&self, deferred: Vec<Deferred>, resumes: u32) -> String {
        let lifetime = |job| Lifetime {
            time_limit: self.request_of(job).shape.span,
            resumes,
            requeues: true,
            is_held: false,
        };
        let estimates = Estimator::new(&self.scheduler, self.now, deferred, lifetime).run(|| true);
        let mut by_position: Vec<_> = estimates.by_job.into_iter().collect();
        by_position.sort_by_key(|(_, estimate)| estimate.position);
        let words = by_position.iter().map(|(job, estimate)| match estimate.start {
            Ok(start) => format!("{job}@{}", start.since(self.now).as_secs()),
            Err(unlimited) => format!("{job}?{unlimited}"),
        });
        words.chain(estimates.is_cut_short.then(|| "...".to_owned())).collect::<Vec<_>>().join(" ")
    }

    fn estimates(&self) -> String {
        self.estimates_with(Vec::new(), 0)
    }
}

fn four_gpus(jobs: impl IntoIterator<Item = JobRequest>) -> TestCluster {
    let mut cluster = TestCluster::new("", &["cpus:8;gpus:4"]);
    for job in jobs {
        cluster.submit(job);
        cluster.schedule();
    }
    cluster
}

#[test]
fn the_third_of_three_jobs_of_an_hour_starts_in_two_hours() {
    let mut cluster = four_gpus([(); 3].map(|()| gpus(4).with_time_limit(3600)));
    assert_eq!(cluster.estimates(), "2@3600 3@7200");
    assert_eq!(cluster.estimates_with(Vec::new(), 1), "2@7200 3@14400");
    // A task that is past its limit is about to end.
    cluster.advance(4000);
    assert_eq!(cluster.estimates(), "2@0 3@3600");
}

#[test]
fn a_job_behind_one_with_no_limit_has_a_place_and_no_time() {
    let no_gpu = request("default", "cpus:1");
    let cluster = four_gpus([
        no_gpu,
        gpus(4).with_time_limit(60),
        gpus(4),
        gpus(4).with_time_limit(5),
        gpus(4),
    ]);
    assert_eq!(cluster.estimates(), "3@60 4?3 5?3");
}

#[test]
fn a_sweep_with_no_limit_does_not_wait_for_the_limit_of_another_job() {
    let mut cluster = four_gpus([gpus(2).with_time_limit(86_400)]);
    cluster.submit_tasks(gpus(1), 5);
    assert_eq!(cluster.estimates(), "2@0");
    cluster.schedule();
    assert_eq!(cluster.estimates(), "2?2");
}

#[test]
fn estimates_follow_backfill_fair_share_and_preemption() {
    let timed = |count, seconds| gpus(count).with_time_limit(seconds);
    let cluster =
        four_gpus([timed(2, 100), timed(2, 10), timed(4, 50), timed(2, 500), timed(2, 20)]);
    assert_eq!(cluster.estimates(), "5@10 3@100 4@150");

    let cluster = four_gpus([timed(4, 10), timed(4, 10), timed(4, 10), timed(4, 10).by_user(7)]);
    assert_eq!(cluster.estimates(), "4@10 2@20 3@30");

    let file = "queues: [{name: default}, {name: a, guaranteed: {gpus: 4}}]";
    let mut cluster = TestCluster::new(file, &["cpus:8;gpus:4"]);
    cluster.add_running(gpus(4), &["node1"]);
    cluster.submit(request("a", "cpus:1;gpus:4"));
    cluster.schedule();
    assert_eq!(cluster.estimates(), "2@30");
}

#[test]
fn a_job_that_awaits_a_time_or_other_jobs_has_an_estimate_too() {
    let mut cluster = four_gpus([gpus(1).with_time_limit(60)]);
    let mut deferred = |seconds: i64, after: &[JobId]| Deferred {
        job: cluster.add_job(gpus(1).with_time_limit(10)),
        tasks: vec![0],
        not_before: MonotonicTime(seconds * 1000),
        after: after.iter().copied().collect(),
    };
    // Job 99 stands for one whose own start is unknown.
    let jobs = vec![deferred(0, &[1]), deferred(0, &[2]), deferred(20, &[]), deferred(0, &[99])];
    assert_eq!(cluster.estimates_with(jobs, 0), "4@20 2@60 3@70");
}

#[test]
fn a_long_line_of_jobs_with_several_tasks_is_known_to_be_cut_short() {
    let mut cluster = four_gpus([]);
    for _ in 0..2001 {
        cluster.submit_tasks(gpus(4).with_time_limit(1), 2);
    }
    assert!(cluster.estimates().ends_with("2000@3998 ..."));
}

#[test]
fn only_the_front_of_a_long_line_is_estimated() {
    let mut cluster = four_gpus([]);
    for _ in 0..2100 {
        cluster.submit(gpus(4).with_time_limit(1));
    }
    cluster.schedule();
    assert!(cluster.estimates().ends_with(" 2001@2000 ..."));
}

/// Whatever the mix, jobs that all run to their limits start exactly when they were expected to.
#[test]
fn estimates_come_true() {
    for seed in 0..50 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut cluster = TestCluster::new("", &["cpus:8;gpus:4", "cpus:8;gpus:8"]);
        for _ in 0..30 {
            let job =
                gpus(random.u32(1..=4)).with_time_limit(random.u64(1..20)).by_user(random.u32(..3));
            cluster.submit(job.gang_of(random.u32(1..=2)).with_priority(random.i32(0..2)));
        }
        cluster.schedule();
        let expected = cluster.estimates();
        let mut actual = Vec::new();
        while !cluster.running.is_empty() {
            let end = |(task, placed): (&TaskId, &Placed)| {
                (placed.since.plus(cluster.request_of(task.job).shape.span.unwrap()), *task)
            };
            let ends: Vec<_> = cluster.running.iter().map(end).collect();
            cluster.now = ends.iter().min().unwrap().0;
            for (end, task) in ends {
                if end == cluster.now {
                    // The master charges it through its ledger.
                    cluster.scheduler.charge(task.job, end.since(cluster.running[&task].since));
                    cluster.release(task);
                }
            }
            for decision in cluster.decide() {
                let Decision::Place(tasks) = decision else { panic!("nothing is guaranteed") };
                actual.push(format!("{}@{}", tasks[0].0.job, cluster.now.0 / 1000));
            }
        }
        assert_eq!(actual.join(" "), expected, "seed {seed}");
    }
}
