//! An image comes before its job's GPUs.

use super::*;
use crate::model::{CachedImage, FetchId, FetchState, Image};

const HOST: &str = "cpus:8;gpus:4";
const GUARANTEE: &str = "{queues: [{name: default}, {name: a, guaranteed: {gpus: 4}}]}";
const REFERENCE: &str = "example.com/big:1";

fn cluster(queue_file: &str, agents: usize) -> TestCluster {
    let mut cluster = TestCluster::new(queue_file, &vec![HOST; agents]);
    (1..=agents).for_each(|number| cluster.scheduler.images.add_agent(&format!("node{number}")));
    cluster
}

fn image() -> Image {
    Image {
        source: REFERENCE.to_owned().try_into().unwrap(),
        login: None,
        entrypoint: None,
        pulls_anew: false,
    }
}

impl JobRequest {
    fn in_image(self) -> Self {
        let need = ImageNeed::new(&image(), self.uid);
        self.with_shape(|shape| shape.image = Some(need))
    }
}

impl TestCluster {
    /// The agents that have been told to fetch since the last call, and after a `-` those told to stop.
    fn fetches(&mut self) -> (String, FetchId) {
        let mut last = 0;
        let words = self.scheduler.images.take_orders().into_iter().map(|order| match order {
            FetchOrder::Begin { agent, id, .. } => {
                last = id;
                agent.to_string()
            }
            FetchOrder::Cancel { agent, .. } => format!("-{agent}"),
        });
        (words.collect::<Vec<_>>().join(" "), last)
    }

    fn report(&mut self, agent: &str, id: FetchId, state: FetchState) -> String {
        self.scheduler.on_fetch_report(agent, id, state, self.now);
        self.schedule()
    }

    fn cache(&mut self, agent: &str, uid: u32) {
        self.scheduler.images.set_cached(
            agent,
            &[CachedImage { reference: REFERENCE.into(), uid }],
            self.now,
        );
    }
}

fn pulling(seconds: u64) -> FetchState {
    FetchState::Pulling { progress: "pulling".into(), remaining: Duration::from_secs(seconds) }
}

#[test]
fn during_a_pull_the_gpus_serve_only_jobs_that_end_in_time() {
    let mut cluster = cluster("", 1);
    cluster.submit(gpus(4).in_image());
    cluster.submit(gpus(1));
    cluster.submit(gpus(1).with_time_limit(301));
    cluster.submit(gpus(1).with_time_limit(300));
    assert_eq!(cluster.schedule(), "");
    let (agents, id) = cluster.fetches();
    assert_eq!(agents, "node1");
    assert_eq!(cluster.why(1), "waiting for its image on node1");
    assert_eq!(cluster.report("node1", id, pulling(0)), "");
    assert_eq!(cluster.why(1), "on node1, pulling");
    assert_eq!(cluster.report("node1", id, pulling(300)), "4.0@node1");
    assert_eq!(cluster.report("node1", id, FetchState::Done), "");
    assert_eq!(cluster.fetches().0, "");
    assert_eq!(cluster.end("4"), "1.0@node1");
    assert_eq!(cluster.fetches().0, "-node1");
}

#[test]
fn jobs_that_pull_at_once_hold_different_gpus() {
    let mut cluster = cluster("", 1);
    cluster.submit(gpus(2).in_image());
    cluster.submit(gpus(1).by_user(1).in_image());
    cluster.submit_tasks(gpus(1).by_user(2), 4);
    assert_eq!(cluster.schedule(), "3.0@node1");
    assert_eq!(cluster.fetches().0, "node1 node1");
}

#[test]
fn a_host_with_the_image_comes_first_and_then_one_with_its_layers() {
    let mut cluster = cluster("", 3);
    cluster.cache("node2", 7);
    cluster.cache("node3", 0);
    cluster.submit_tasks(gpus(4).in_image(), 2);
    assert_eq!(cluster.schedule(), "1.0@node3");
    assert_eq!(cluster.fetches().0, "node2");
}

#[test]
fn a_job_with_pull_waits_even_where_its_image_is_cached() {
    let mut cluster = cluster("", 2);
    cluster.cache("node2", 0);
    let need = ImageNeed::new(&Image { pulls_anew: true, ..image() }, 0);
    cluster.submit(gpus(1).with_shape(|shape| shape.image = Some(need)));
    assert_eq!(cluster.schedule(), "");
    assert_eq!(cluster.fetches().0, "node2");
}

#[test]
fn a_sweep_fetches_on_as_many_hosts_as_it_may_fill() {
    for (queue_file, expected) in
        [("", "node1 node2 node3"), ("{max_per_user: {gpus: 6}}", "node1 node2")]
    {
        let mut cluster = cluster(queue_file, 5);
        for _ in 0..9 {
            cluster.submit(gpus(1).in_image());
        }
        cluster.schedule();
        let (agents, id) = cluster.fetches();
        assert_eq!(agents, expected);
        // The first job goes elsewhere, and the pull that it began goes on for the others.
        assert!(cluster.report("node2", id, FetchState::Done).starts_with("1.0@node2"));
        assert_eq!(cluster.fetches().0, "");
    }
}

#[test]
fn a_gang_starts_when_all_its_hosts_have_the_image() {
    let mut cluster = cluster("", 3);
    cluster.submit(gpus(4).gang_of(2).in_image());
    cluster.schedule();
    let (agents, id) = cluster.fetches();
    assert_eq!(agents, "node1 node2");
    assert_eq!(cluster.why(1), "waiting for its image on node1 (and on 1 more)");
    assert_eq!(cluster.report("node2", id, FetchState::Done), "");
    assert_eq!(cluster.fetches().0, "");
    assert_eq!(cluster.report("node1", id, FetchState::Done), "1.0@node1 1.1@node2");
}

#[test]
fn the_next_job_in_line_is_fetched_ahead_once() {
    let mut cluster = cluster("", 2);
    cluster.add_running(gpus(4).with_time_limit(900), &["node1"]);
    cluster.add_running(gpus(4).with_time_limit(600), &["node2"]);
    cluster.submit(gpus(4).in_image());
    cluster.schedule();
    let (agents, id) = cluster.fetches();
    assert_eq!(agents, "node2");
    cluster.report("node2", id, FetchState::Failed("an outage".into()));
    assert!(cluster.why(3).ends_with("free; the pull of its image has failed on node2"));
    cluster.schedule_after_delay();
    assert_eq!(cluster.fetches().0, "");
    // That failure is old by now, and is not held against the job.
    assert_eq!(cluster.end("2"), "");
    assert_eq!(cluster.fetches().0, "node2");
    assert_eq!(
        cluster.report("node2", id, FetchState::Failed("no such image".into())),
        "3.0@node2"
    );
    assert_eq!(cluster.scheduler.fetch_failure(3, "node2"), Some("no such image"));
}

#[test]
fn victims_work_on_until_their_preemptor_has_its_image() {
    let mut cluster = cluster(GUARANTEE, 1);
    cluster.add_running(gpus(4), &["node1"]);
    cluster.submit(request("a", "cpus:1;gpus:4").in_image());
    assert_eq!(cluster.schedule_after_delay(), "");
    let (_, id) = cluster.fetches();
    cluster.advance(1);
    assert_eq!(cluster.report("node1", id, FetchState::Done), "-1.0");
    assert_eq!(cluster.end("1"), "2.0@node1");
}

#[test]
fn an_agent_that_cannot_fetch_gets_the_task_at_once() {
    let mut cluster = TestCluster::new("", &[HOST]);
    cluster.submit(gpus(1).in_image());
    assert_eq!(cluster.schedule(), "1.0@node1");
}

#[test]
fn a_preemptor_starts_where_its_image_is_even_if_it_has_failed_there() {
    let mut cluster = cluster(GUARANTEE, 2);
    cluster.cache("node1", 0);
    cluster.add_running(gpus(4), &["node2"]);
    cluster.add_running(gpus(4), &["node1"]);
    cluster.submit(request("a", "cpus:1;gpus:4").in_image());
    cluster.scheduler.set_failed_on(task("3"), "node1");
    assert_eq!(cluster.schedule_after_delay(), "-2.0");
    cluster.release(task("1"));
    assert!(cluster.end("2").starts_with("3.0@node1"));
}

fn failed() -> FetchState {
    FetchState::Failed("no such image".into())
}

#[test]
fn all_the_room_that_a_sweep_would_fill_is_held() {
    let mut cluster = cluster("", 2);
    cluster.submit_tasks(gpus(1).in_image(), 7);
    cluster.submit_tasks(gpus(1).with_priority(-1), 8);
    assert_eq!(cluster.schedule(), "2.0@node2");
}

#[test]
fn a_pull_holds_room_for_a_quarter_of_an_hour_at_most() {
    let mut cluster = cluster("", 1);
    cluster.submit(gpus(4).in_image());
    cluster.submit(gpus(1));
    cluster.schedule();
    cluster.advance(899);
    assert_eq!(cluster.schedule(), "");
    cluster.advance(1);
    assert_eq!(cluster.schedule(), "2.0@node1");
}

#[test]
fn a_host_that_has_failed_gets_no_task_while_another_pulls_and_then_one_for_each_failure() {
    let mut cluster = cluster("", 2);
    cluster.submit_tasks(gpus(4).in_image(), 3);
    cluster.schedule();
    let (_, id) = cluster.fetches();
    assert_eq!(cluster.report("node1", id, failed()), "");
    cluster.advance(600);
    assert_eq!(cluster.report("node2", id, FetchState::Done), "1.0@node2 1.1@node1");
    assert_eq!(cluster.scheduler.fetch_failure(1, "node1"), Some("no such image"));
    assert_eq!(cluster.fetches().0, "-node1");
    assert_eq!(cluster.end("1.1"), "");
    assert_eq!(cluster.fetches().0, "node1");
}

#[test]
fn a_gang_whose_hosts_fail_minutes_apart_fails_too() {
    let mut cluster = cluster("", 2);
    cluster.submit(gpus(4).gang_of(2).in_image());
    cluster.schedule();
    let (_, id) = cluster.fetches();
    cluster.report("node1", id, failed());
    cluster.advance(300);
    assert_eq!(cluster.schedule(), "");
    assert_eq!(cluster.report("node2", id, failed()), "1.0@node1 1.1@node2");
}

#[test]
fn nothing_is_evicted_for_an_image_that_cannot_be_pulled() {
    let mut cluster = cluster(GUARANTEE, 1);
    cluster.add_running(gpus(4), &["node1"]);
    cluster.submit(request("a", "cpus:1;gpus:4").in_image());
    cluster.schedule_after_delay();
    let (_, id) = cluster.fetches();
    cluster.advance(1);
    assert_eq!(cluster.report("node1", id, failed()), "");
    assert_eq!((cluster.schedule_after_delay(), cluster.fetches().0), Default::default());
    cluster.advance(600);
    assert_eq!((&*cluster.schedule(), &*cluster.fetches().0), ("", "node1"));
}

#[test]
fn a_job_preempts_where_its_image_is_although_other_victims_are_cheaper() {
    let mut cluster = cluster(GUARANTEE, 2);
    cluster.cache("node1", 0);
    cluster.add_running(gpus(4), &["node1"]);
    cluster.add_running(gpus(4), &["node2"]);
    cluster.submit(request("a", "cpus:1;gpus:4").in_image());
    assert_eq!(cluster.schedule_after_delay(), "-1.0");
}

#[test]
fn an_image_that_is_evicted_before_its_job_starts_is_fetched_again() {
    let mut cluster = cluster("", 1);
    cluster.add_running(gpus(4), &["node1"]);
    cluster.submit(gpus(4).in_image());
    cluster.schedule();
    let (_, id) = cluster.fetches();
    cluster.report("node1", id, FetchState::Done);
    cluster.advance(3600);
    cluster.scheduler.images.set_cached("node1", &[], cluster.now);
    assert_eq!((&*cluster.end("1"), &*cluster.fetches().0), ("", "node1"));
}
