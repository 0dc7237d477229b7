//! Time limits, requeues and holds, where the order of events matters.

use super::*;
use crate::model::{Gang, Warning};

const LIMIT: Duration = Duration::from_secs(100);

fn timed(task_count: u32) -> JobSpec {
    let mut spec = job("cpus:1", task_count);
    spec.task.time_limit = Some(LIMIT);
    spec
}

fn current_agent(resources: &str) -> Cluster {
    let mut cluster = cluster();
    let protocol_revision = crate::model::PROTOCOL_REVISION;
    let registration = registration("a", &format!("{resources};ports:[7-9]"));
    register(&mut cluster, 1, pb::Register { protocol_revision, ..registration });
    cluster
}

fn send(cluster: &mut Cluster, attempt: AttemptId, state: TaskState, reason: Option<Reason>) {
    let (uuid, time) = (Uuid::nil(), cluster.now().wall);
    let outcome = Outcome { reason, ..Default::default() };
    let update = Update { uuid, attempt, state, time, outcome, gpus: Vec::new(), usage: None };
    cluster.on_agent_message(1, AgentMessage::Update(update));
    cluster.finish_batch();
}

#[test]
fn a_gang_is_resumed_if_a_later_task_fails_once_an_earlier_one_is_warned() {
    for (fails_at, is_resumed) in [(89_999, false), (90_000, true)] {
        let mut cluster = current_agent("cpus:2");
        let mut spec = JobSpec { resumes: 1, ..timed(2) };
        spec.placement.gang = Some(Gang { is_hard: true, timeout: None, one_per_host: false });
        spec.task.warning = Some(Warning { signal: libc::SIGUSR1, before: LIMIT / 10 });
        cluster.submit(User::root(), spec, None);
        let launched = launches(cluster.finish_batch());
        let (early, late) = (launched[0].1.id, launched[1].1.id);
        send(&mut cluster, early, TaskState::Running, None);
        cluster.set_time(at(5000));
        send(&mut cluster, late, TaskState::Running, None);
        cluster.set_time(at(fails_at));
        send(&mut cluster, late, TaskState::Failed, Some(Reason::ExitCode));
        send(&mut cluster, early, TaskState::Killed, Some(Reason::GangMemberFailed));
        let resumes: Vec<u32> = cluster.tasks(1).iter().map(|task| task.resumes_used).collect();
        assert_eq!(resumes == [1, 1], is_resumed);
    }
}

#[test]
fn a_requeue_that_meets_the_time_limit_still_requeues() {
    let (mut cluster, attempt) = running(timed(1));
    send(&mut cluster, attempt, TaskState::Killing, Some(Reason::TimeLimit));
    cluster.requeue(Target { job: 1, index: None }, &User::root()).unwrap();
    send(&mut cluster, attempt, TaskState::Failed, Some(Reason::TimeLimit));
    assert_eq!(cluster.tasks(1)[0].attempt, 2);
}

#[test]
fn a_dependents_estimate_counts_a_requeue_and_ends_at_a_hold() {
    let (mut cluster, attempt) = running(timed(2));
    let mut dependent = timed(1);
    dependent.placement.after = [1].into();
    cluster.submit(User::root(), dependent, None);
    cluster.finish_batch();
    let start = |cluster: &Cluster| {
        cluster.estimator().run(|| true).by_job.get(&2).map(|estimate| estimate.start.unwrap().0)
    };
    assert_eq!(start(&cluster), Some(200_000));
    cluster.set_time(at(50_000));
    cluster.requeue(Target { job: 1, index: None }, &User::root()).unwrap();
    send(&mut cluster, attempt, TaskState::Killing, Some(Reason::Requeued));
    assert_eq!(start(&cluster), Some(250_000));
    cluster.hold(1, &User::root()).unwrap();
    assert_eq!(start(&cluster), None);
}
