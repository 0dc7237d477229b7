//! A task's updates, its retries, and what it counts against.

use super::*;

#[test]
fn used_returns_to_exactly_zero_whatever_the_order() {
    for seed in 0..3 {
        let mut cluster = cluster();
        let mut random = fastrand::Rng::with_seed(seed);
        let offer =
            "cpus:7.3;cpus(system):0.7;mem:30155;mem(system):1000;disk:111570;ports:[80-32000]";
        for session in 0..15 {
            register(&mut cluster, session, registration(&format!("node{session}"), offer));
        }
        for shape in [
            "cpus:0.9;mem:878",
            "cpus:0.1;mem:33.3",
            "cpus:1.001;disk:0.007",
            "cpus:0.3;mem:4096.1",
        ] {
            cluster.submit(User::root(), job(shape, 150), None);
        }
        let mut live = launches(cluster.finish_batch());
        let mut ended = 0;
        assert!(cluster.agents().all(|agent| agent.used != Quantities::default()));
        while !live.is_empty() {
            let (session, launch) = live.swap_remove(random.usize(..live.len()));
            let state = if random.bool() { TaskState::Finished } else { TaskState::Failed };
            live.extend(launches(report(&mut cluster, session, launch.id, state)));
            ended += 1;
        }
        assert_eq!(ended, 600);
        assert!(cluster.agents().all(|agent| agent.used == Quantities::default()));
        (0..15)
            .for_each(|n| cluster.change_agent(&format!("node{n}"), AgentChange::Remove).unwrap());
        assert!(cluster.jobs.is_empty() && cluster.agents.is_empty());
    }
}

/// MESOS-7077: tasks that lacked a newer field crashed the master.
#[test]
fn an_interim_sample_adds_no_point_to_a_gpus_graph() {
    let mut cluster = cluster();
    let mut agent = registration("a", "gpus:1");
    agent.gpus = vec![pb::Gpu { uuid: "GPU-a".into(), ..Default::default() }];
    register(&mut cluster, 1, agent);
    for is_interim in [false, true, true, false] {
        let gpus = [("GPU-a".to_owned(), Default::default())].into();
        let samples = pb::Samples { gpus, is_interim, ..Default::default() };
        cluster.on_agent_message(1, AgentMessage::Samples(samples.into()));
    }
    assert_eq!(cluster.agents["a"].observed.recent["GPU-a"].len(), 2);
}

#[test]
fn the_history_has_each_state_once_whatever_is_repeated_or_left_out() {
    let mut cluster = cluster();
    register(&mut cluster, 1, registration("a", "cpus:1"));
    cluster.submit(User::root(), job("cpus:1", 1), None);
    let attempt = launches(cluster.finish_batch())[0].1.id;
    let mut after = |state| {
        let effects = report(&mut cluster, 1, attempt, state);
        assert!(matches!(effects.messages[..], [(1, MasterMessage::Acknowledge { .. })]));
        states(&effects)
    };
    assert_eq!(after(TaskState::Starting), "TASK_STARTING");
    assert_eq!(after(TaskState::Starting), "");
    assert_eq!(after(TaskState::Finished), "TASK_RUNNING RUNNING TASK_FINISHED COMPLETED");
    assert_eq!(after(TaskState::Running), "");
    assert_eq!(after(TaskState::Failed), "");
}

#[test]
fn an_agent_cannot_speak_for_anothers_task() {
    let (mut cluster, attempt) = running(job("cpus:1", 1));
    register(&mut cluster, 2, registration("b", "cpus:1"));
    assert_eq!(states(&report(&mut cluster, 2, attempt, TaskState::Failed)), "");
    assert_eq!(states(&report(&mut cluster, 3, attempt, TaskState::Failed)), "");
}

#[test]
fn a_silent_agents_task_is_not_started_elsewhere_until_the_agent_is_removed() {
    let (mut cluster, attempt) = running(job("cpus:1", 1));
    cluster.tick(TIMEOUT);
    assert_eq!(states(&cluster.finish_batch()), "");
    cluster.tick(Duration::from_secs(1));
    assert_eq!(states(&cluster.finish_batch()), "TASK_UNREACHABLE");
    assert_eq!(
        states(&register(&mut cluster, 2, reporting(attempt, registration("a", "cpus:1")))),
        "TASK_RUNNING"
    );

    cluster.tick(TIMEOUT * 1000);
    assert_eq!(states(&register(&mut cluster, 3, registration("b", "cpus:1"))), "TASK_UNREACHABLE");
    cluster.change_agent("a", AgentChange::Remove).unwrap();
    assert_eq!(states(&cluster.finish_batch()), "TASK_GONE TASK_PENDING TASK_STAGING");
    let returning = register(&mut cluster, 4, reporting(attempt, registration("a", "cpus:1")));
    assert!(matches!(returning.messages[..], [(4, MasterMessage::Refused { removed: true, .. })]));
}

#[test]
fn a_reboot_requeues_without_using_a_retry_and_a_drain_lasts_through_it() {
    for (requeue, expected) in
        [(true, "TASK_GONE TASK_PENDING ACCEPTED"), (false, "TASK_GONE FAILING FAILED")]
    {
        let (mut cluster, _) = running(JobSpec { requeue, ..job("cpus:1", 1) });
        cluster.change_agent("a", AgentChange::Drain { reason: None }).unwrap();
        let rebooted = pb::Register { boot_id: "next".into(), ..registration("a", "cpus:1") };
        assert_eq!(states(&register(&mut cluster, 2, rebooted)), expected);
    }
}

#[test]
fn retries_wait_twice_as_long_each_time_and_run_out() {
    let (mut cluster, mut attempt) = running(JobSpec { retries: 2, ..job("cpus:1", 1) });
    for due in [1000, 3000] {
        assert!(
            states(&report(&mut cluster, 1, attempt, TaskState::Failed))
                .starts_with("TASK_FAILED TASK_PENDING")
        );
        let mut launches_at = |now| {
            cluster.set_time(at(now));
            cluster.tick(Duration::ZERO);
            launches(cluster.finish_batch())
        };
        assert!(launches_at(due - 1).is_empty());
        attempt = launches_at(due)[0].1.id;
    }
    assert_eq!(
        states(&report(&mut cluster, 1, attempt, TaskState::Failed)),
        "TASK_FAILED FAILING FAILED"
    );
}

#[test]
fn a_kill_outlasts_the_agents_absence_and_rules_out_a_retry() {
    let (mut cluster, attempt) = running(JobSpec { retries: 5, ..job("cpus:1", 1) });
    cluster.disconnect(1);
    cluster.kill(Target { job: 1, index: None }, None);
    assert_eq!(cluster.job(1).unwrap().status.state, JobState::Killing);
    cluster.finish_batch();
    let effects = register(&mut cluster, 2, reporting(attempt, registration("a", "cpus:1")));
    assert!(
        matches!(effects.messages[..], [.., (2, MasterMessage::Kill(killed, _))] if killed == attempt)
    );
    assert_eq!(states(&report(&mut cluster, 2, attempt, TaskState::Failed)), "TASK_FAILED KILLED");
}

#[test]
fn a_jobs_times_are_those_of_its_agent_unless_they_are_absurd() {
    for (reported, expected) in [(1500, 1500), (-5, 9000), (9001, 9000)] {
        let (mut cluster, attempt) = running(job("cpus:1", 1));
        cluster.set_time(at(9000));
        let state = TaskState::Finished;
        let time = Time(reported);
        let outcome = Outcome::default();
        let update = Update {
            uuid: Uuid::nil(),
            attempt,
            state,
            time,
            outcome,
            gpus: Vec::new(),
            usage: None,
        };
        cluster.on_agent_message(1, AgentMessage::Update(update));
        let is_stored = |change: &Change| matches!(change, Change::Job(job) if job.status.ended == Some(Time(expected)));
        assert!(cluster.finish_batch().changes.iter().any(is_stored));
    }
}

#[test]
fn one_users_backlog_is_limited_and_is_given_back() {
    let mut cluster = cluster();
    let user = |uid| User { uid, ..User::root() };
    let mut spec = job("cpus:1", 1);
    spec.task.environment = vec![crate::model::OsText(vec![b'x'; 1 << 20])];
    while cluster.check_backlog(&user(1), &spec).is_ok() {
        cluster.submit(user(1), spec.clone(), None);
    }
    assert_eq!(cluster.jobs.len(), 511);
    assert!(cluster.check_backlog(&user(2), &spec).is_ok());
    cluster.kill(Target { job: 1, index: None }, None);
    cluster.finish_batch();
    assert!(cluster.check_backlog(&user(1), &spec).is_ok());
}
