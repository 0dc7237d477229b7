//! Fair share over days and weeks, on virtual time.

use std::collections::BTreeMap;

use super::*;

const HOUR_MS: i64 = 3_600_000;

/// A cluster whose tasks each run until their time limit, and then finish.
struct Lab {
    cluster: Cluster,
    now_ms: i64,
    /// By when they end.
    running: BTreeMap<(i64, AttemptId), SessionId>,
    /// By uid: the wait of each job that has started.
    waits: BTreeMap<u32, Vec<i64>>,
}

impl Lab {
    fn new(queues: &str, hosts: u64, gpus: u32) -> Self {
        let mut cluster = with_queues(queues);
        // `report` dates its updates 0, which must be before any job.
        cluster.set_time(at(1));
        for host in 0..hosts {
            register(
                &mut cluster,
                host,
                registration(&format!("node{host}"), &format!("cpus:64;gpus:{gpus}")),
            );
        }
        Self { cluster, now_ms: 1, running: BTreeMap::new(), waits: BTreeMap::new() }
    }

    fn submit(&mut self, uid: u32, queue: &str, gpus: u32, minutes: u64) {
        let mut spec = job(&format!("cpus:{gpus};gpus:{gpus}"), 1);
        spec.task.time_limit = Some(Duration::from_mins(minutes));
        self.cluster.submit(
            numbered_user(uid),
            JobSpec { queue: format!("root.{queue}"), ..spec },
            None,
        );
    }

    /// Moves on by half an hour, and returns the users whose jobs have started.
    fn step(&mut self) -> Vec<u32> {
        self.now_ms += HOUR_MS / 2;
        self.cluster.set_time(at(self.now_ms));
        let mut placed = launches(self.cluster.finish_batch());
        while let Some(due) = self.running.first_entry().filter(|due| due.key().0 <= self.now_ms) {
            let ((_, attempt), session) = due.remove_entry();
            placed.extend(launches(report(
                &mut self.cluster,
                session,
                attempt,
                TaskState::Finished,
            )));
        }
        let mut users = Vec::new();
        while let Some((session, launch)) = placed.pop() {
            let submitted = self.cluster.job(launch.task.job).unwrap().status.submitted;
            self.waits.entry(launch.user.uid).or_default().push(self.now_ms - submitted.0);
            self.running.insert(
                (self.now_ms + launch.spec.time_limit.unwrap().as_millis() as i64, launch.id),
                session,
            );
            placed.extend(launches(report(
                &mut self.cluster,
                session,
                launch.id,
                TaskState::Running,
            )));
            users.push(launch.user.uid);
        }
        users
    }

    fn gpu_hours(&self, uid: u32) -> f64 {
        let charges = self.cluster.usage_since(Time(0)).charges;
        let own = charges.iter().filter(|(key, _)| key.user == numbered_user(uid).name);
        own.map(|(_, charge)| charge.granted_seconds / 3600.0).sum()
    }

    fn median_wait(&self, uid: u32) -> i64 {
        let mut waits = self.waits[&uid].clone();
        waits.sort_unstable();
        waits[waits.len() / 2]
    }
}

/// Each of the forty always has a job waiting. Some run short jobs of one GPU, and others long ones
/// of four. Three more users each come once a day.
#[test]
fn forty_users_get_their_shares_in_a_month_and_a_light_user_waits_little() {
    let mut lab = Lab::new("queues: [{name: a, weight: 2}, {name: b}, {name: c}]", 6, 8);
    let mut random = fastrand::Rng::with_seed(18);
    let (heavy, light) = (1..=40, [41, 42, 43]);
    let queue_of = |uid| match uid {
        1..=16 | 41 => ("a", 0.5, 16.0),
        17..=30 | 42 => ("b", 0.25, 14.0),
        _ => ("c", 0.25, 10.0),
    };
    let mut submit = |lab: &mut Lab, uid: u32| {
        let gpus = if light.contains(&uid) { 1 } else { [1, 1, 2, 4][uid as usize % 4] };
        let longest = if light.contains(&uid) { 2 } else { [4, 8, 16][uid as usize % 3] };
        lab.submit(uid, queue_of(uid).0, gpus, 30 * random.u64(1..=longest));
    };
    for uid in heavy.clone().chain(heavy.clone()) {
        submit(&mut lab, uid);
    }
    for step in 0..30 * 48 {
        let comers = light.into_iter().filter(|uid| step % 48 == *uid);
        for uid in lab.step().into_iter().filter(|uid| heavy.contains(uid)).chain(comers) {
            submit(&mut lab, uid);
        }
    }
    let all: f64 = heavy.clone().map(|uid| lab.gpu_hours(uid)).sum();
    assert!(all > 0.9 * 48.0 * 720.0, "only {all} GPU-hours");
    let error = |uid| {
        let (_, queue_share, users) = queue_of(uid);
        (lab.gpu_hours(uid) / (all * queue_share / users) - 1.0).abs()
    };
    let worst = heavy.clone().map(error).fold(0.0, f64::max);
    let light_wait = light.map(|uid| lab.median_wait(uid)).into_iter().max().unwrap();
    let heavy_wait = heavy.map(|uid| lab.median_wait(uid)).min().unwrap();
    println!(
        "{all:.0} GPU-hours; worst error {worst:.3}; median waits {light_wait} and {heavy_wait} ms"
    );
    assert!(worst < 0.1 && light_wait < heavy_wait / 2);
}

/// The users whose jobs start in the next `hours`, after user 1 has had the only GPU for ten days.
fn turns_after_a_hog(queues: &str, newcomers_queue: &str, hours: i64) -> Vec<u32> {
    let mut lab = Lab::new(queues, 1, 1);
    lab.submit(1, "a", 1, 240 * 60);
    while lab.step().len() + lab.running.len() > 0 {}
    lab.cluster = restarted(&lab.cluster, at(lab.now_ms));
    register(&mut lab.cluster, 0, registration("node0", "cpus:64;gpus:1"));
    for _ in 0..hours {
        lab.submit(1, "a", 1, 60);
        lab.submit(2, newcomers_queue, 1, 60);
    }
    (0..hours * 2).flat_map(|_| lab.step()).collect()
}

#[test]
fn a_newcomer_goes_before_last_weeks_hog_who_does_not_starve() {
    for queue in ["a", "b"] {
        let turns = turns_after_a_hog("queues: [{name: a}, {name: b}]", queue, 30);
        let hogs: Vec<usize> = (0..turns.len()).filter(|&hour| turns[hour] == 1).collect();
        assert_eq!(hogs, [24], "{turns:?}");
    }
    let turns = turns_after_a_hog("{usage_half_life: 0, queues: [{name: a}]}", "a", 4);
    assert_eq!(turns, [1, 2, 1, 2]);
    let turns = turns_after_a_hog("queues: [{name: a, guaranteed: {gpus: 1}}, {name: b}]", "b", 4);
    assert_eq!(turns, [1, 1, 1, 1]);
}
