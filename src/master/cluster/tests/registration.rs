//! Agents that register, and the tasks that the master adopts from them.

use super::*;

#[test]
fn tasks_of_an_older_agent_are_adopted_and_charged_to_the_default_queue() {
    let mut cluster = cluster();
    let attempt = AttemptId(Uuid::max());
    let mut older = reporting(attempt, registration("a", "cpus:4;gpus:1"));
    older.attempts[0].gpus = vec!["GPU-a".into()];
    older.attempts[0].task = Some(pb::TaskId { job: 41, index: 0 });
    register(&mut cluster, 1, older.clone());
    register(&mut cluster, 2, older);
    let adopted = cluster.job(42).unwrap();
    assert_eq!(
        (adopted.spec.queue.as_str(), adopted.user.uid, cluster.jobs.len()),
        ("root.default", 0, 1)
    );
    assert_eq!(cluster.agents["a"].used.to_string(), "gpus:1");

    cluster.submit(User::root(), job("cpus:1;gpus:1", 1), None);
    assert!(launches(cluster.finish_batch()).is_empty());
    assert_eq!(launches(report(&mut cluster, 2, attempt, TaskState::Finished)).len(), 1);
}

#[test]
fn adopted_shares_of_one_gpu_take_only_that_gpu() {
    let mut cluster = cluster();
    let mut agent = registration("a", "cpus:4;gpus:2");
    let share = |n| pb::AttemptReport {
        attempt_id: Uuid::from_u128(n).to_string(),
        resources: [("gpus".to_owned(), 250)].into(),
        gpus: vec!["GPU-a".into()],
        share_group: Some(0),
        ..Default::default()
    };
    agent.attempts = (1..=3).map(share).collect();
    register(&mut cluster, 1, agent);
    assert_eq!(cluster.agents["a"].used.to_string(), "gpus:0.75");
    cluster.submit(User::root(), job("cpus:1;gpus:1", 2), None);
    assert_eq!(launches(cluster.finish_batch()).len(), 1);
}

#[test]
fn an_adopted_share_keeps_other_users_off_its_gpu() {
    let mut cluster = cluster();
    let mut agent = registration("a", "cpus:4;gpus:2");
    register(&mut cluster, 1, agent.clone());
    let mut share = job("cpus:1", 1);
    share.task.resources.add(&[("gpus", "0.25".parse().unwrap())].into_iter().collect());
    share.task.gpu.is_share = true;
    let ana = User { uid: 1000, ..User::root() };
    cluster.submit(ana.clone(), share.clone(), None);
    let (_, stale) = launches(cluster.finish_batch()).remove(0);
    report(&mut cluster, 1, stale.id, TaskState::Running);

    // As after a restore: that task has long ended, and its group has gone to another user.
    agent.attempts = vec![pb::AttemptReport {
        attempt_id: Uuid::max().to_string(),
        resources: [("gpus".to_owned(), 250)].into(),
        gpus: vec!["GPU-a".into()],
        share_group: stale.grant.share_group,
        ..Default::default()
    }];
    register(&mut cluster, 2, agent);
    report(&mut cluster, 2, stale.id, TaskState::Finished);
    for (user, joins) in [(ana, false), (User::root(), true)] {
        cluster.submit(user, share.clone(), None);
        let (_, next) = launches(cluster.finish_batch()).remove(0);
        assert_eq!(next.grant.share_group == stale.grant.share_group, joins);
    }
}

#[test]
fn an_agent_that_could_be_mistaken_for_another_is_refused_and_changes_nothing() {
    let (mut cluster, attempt) = running(job("cpus:1", 1));
    cluster.disconnect(1);
    let namesake = pb::Register { agent_id: "other".into(), ..registration("a", "") };
    assert!(refusal(&register(&mut cluster, 2, namesake)).contains("another agent is named a"));
    let renamed = pb::Register { name: "b".into(), ..registration("a", "") };
    assert!(refusal(&register(&mut cluster, 3, renamed)).contains("it is registered as a"));
    let foreign =
        pb::Register { cluster_id: "other".into(), ..reporting(attempt, registration("b", "")) };
    assert!(refusal(&register(&mut cluster, 4, foreign)).contains("another cluster"));
}

#[test]
fn a_registration_that_arrives_after_a_later_session_is_refused() {
    let (mut cluster, attempt) = running(job("cpus:1", 1));
    register(&mut cluster, 3, reporting(attempt, registration("a", "cpus:1")));
    report(&mut cluster, 3, attempt, TaskState::Finished);
    cluster.disconnect(3);
    let late = register(&mut cluster, 2, reporting(attempt, registration("a", "cpus:1")));
    assert!(refusal(&late).contains("newer session"));
}

#[test]
fn an_adopted_task_keeps_its_ports() {
    let mut cluster = cluster();
    let attempt_id = Uuid::from_u128(1).to_string();
    let running = pb::AttemptReport { attempt_id, ports: vec![1], ..Default::default() };
    let agent = pb::Register { attempts: vec![running], ..registration("a", "cpus:9;ports:[1-2]") };
    register(&mut cluster, 1, agent);
    let mut spec = job("cpus:1", 2);
    spec.placement.ports = 1;
    cluster.submit(User::root(), spec, None);
    let granted: Vec<_> = launches(cluster.finish_batch()).into_iter().map(|l| l.1.ports).collect();
    assert_eq!(granted, [[2]]);
}
