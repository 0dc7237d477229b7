//! When a task with idle GPUs is warned, and when it is ended.

use super::*;
use crate::model::{GpuSample, Samples};

/// Job 1 runs on the only GPU. Its queue's limit is an hour.
struct Notebook {
    cluster: Cluster,
    attempt: AttemptId,
    session: SessionId,
    minute: i64,
}

impl Notebook {
    fn new() -> Self {
        let mut cluster = with_queues("{idle_limit: 1h, queues: [{name: default}]}");
        register(&mut cluster, 1, host());
        cluster.submit(numbered_user(1), job("gpus:1", 1), None);
        let attempt = launches(cluster.finish_batch())[0].1.id;
        let gpus = vec!["GPU-a".into()];
        let update = Update {
            uuid: Uuid::nil(),
            attempt,
            state: TaskState::Running,
            time: Time(0),
            outcome: Outcome::default(),
            gpus,
            usage: None,
        };
        cluster.on_agent_message(1, AgentMessage::Update(update));
        cluster.finish_batch();
        Self { cluster, attempt, session: 1, minute: 0 }
    }

    /// Sends a sample each minute, and returns the events with their minutes.
    fn spend(&mut self, minutes: i64, utilization: Option<u32>) -> String {
        let mut happened = Vec::new();
        for _ in 0..minutes {
            self.minute += 1;
            self.cluster.set_time(at(self.minute * 60_000));
            self.cluster.tick(Duration::ZERO);
            let gpus =
                [("GPU-a".to_owned(), GpuSample { utilization, ..Default::default() })].into();
            self.cluster.on_agent_message(
                self.session,
                AgentMessage::Samples(Samples { gpus, ..Default::default() }),
            );
            let effects = self.cluster.finish_batch();
            let kills = effects.messages.iter().filter_map(|(_, message)| match message {
                MasterMessage::Kill(_, kill) => Some(kill.reason.to_string()),
                _ => None,
            });
            let all = kills.chain([states(&effects)]).filter(|what| !what.is_empty());
            happened.extend(all.map(|what| format!("{what}@{}", self.minute)));
        }
        happened.join(" ")
    }

    fn register_again(&mut self) {
        self.session += 1;
        register(&mut self.cluster, self.session, reporting(self.attempt, host()));
    }

    fn submit_rival(&mut self, resources: &str) {
        self.cluster.submit(numbered_user(2), job(resources, 1), None);
        self.cluster.finish_batch();
    }
}

fn host() -> pb::Register {
    let gpus = vec![pb::Gpu { uuid: "GPU-a".into(), ..Default::default() }];
    pb::Register { gpus, ..registration("a", "cpus:1;gpus:1") }
}

#[test]
fn blips_and_restarts_do_not_reset_the_clock() {
    let mut notebook = Notebook::new();
    notebook.submit_rival("gpus:1");
    assert_eq!(notebook.spend(20, Some(0)) + &notebook.spend(11, Some(1)), "");
    notebook.register_again();
    assert_eq!(notebook.spend(11, Some(0)), "");
    notebook.cluster = restarted(&notebook.cluster, at(notebook.minute * 60_000));
    notebook.register_again();
    // The first minute of each of the three sessions is not measured.
    assert_eq!(notebook.spend(40, Some(0)), "IDLE@63 GPU_IDLE@78");
}

#[test]
fn use_resets_the_clock_and_unknown_use_is_never_idle() {
    let mut notebook = Notebook::new();
    notebook.submit_rival("gpus:1");
    assert_eq!(notebook.spend(500, None), "");
    assert_eq!(notebook.spend(70, Some(0)), "IDLE@561");
    assert_eq!(notebook.spend(100, None) + &notebook.spend(1, Some(2)), "");
    assert_eq!(notebook.cluster.warned_idle_time(1), None);
    assert_eq!(notebook.spend(80, Some(0)), "IDLE@731 GPU_IDLE@746");
}

#[test]
fn an_idle_task_stays_until_a_job_can_use_its_gpus() {
    let mut notebook = Notebook::new();
    notebook.submit_rival("gpus:2");
    assert_eq!(notebook.spend(500, Some(0)), "IDLE@61");
    notebook.submit_rival("gpus:1");
    notebook.spend(1, Some(0));
    let kill = notebook.cluster.tasks(1)[0].kill.as_ref().unwrap();
    assert_eq!(kill.reason, Reason::GpuIdle);
}
