//! What keeps one user from having it all: idle limits, priorities, and a share of the disk.

use serde_json::json;

use super::{kill, text};
use crate::{
    gpu_health::FAST_SAMPLING,
    support::{ANA, BEN, CommandExt, ROOT, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_AnIdleTaskIsWarnedAndThenEndedForAnotherJob,
    ROOT_CGROUPS_AHigherPriorityPreemptsOnlyWhereTheQueueSaysSo,
    ROOT_CGROUPS_OneUsersOutputLeavesRoomForAnothers,
];

fn ROOT_CGROUPS_AnIdleTaskIsWarnedAndThenEndedForAnotherJob(s: &Sandbox) {
    s.write("queues.yaml", "{idle_limit: 500ms, preemption_delay: 0}");
    s.tell_driver(0, "use", "60 1000");
    s.tell_driver(1, "use", "1 1000");
    let _up = s.up(&format!("{FAST_SAMPLING} --queues queues.yaml"));
    let mut jobs = [(); 4].map(|()| {
        let mut job = s.job(ANA, "run --gpus 1", "echo; exec sleep 600").start();
        job.line();
        Some(job)
    });
    s.until("show 2", |job| job["idle_ms"].is_number());
    assert_eq!(s.berth("ps").succeeds().matches("GPUs idle for").count(), 1);
    s.job(BEN, "run --gpus 1", "true").succeeds();
    let ended = jobs[1].take().unwrap().finish();
    assert!(
        ended.stderr.contains("warning: the GPUs of task 2.0 have been idle"),
        "{}",
        ended.stderr
    );
    let job = s.show(2);
    assert_eq!(job["reason"], "GPU_IDLE");
    assert!(states(&job).starts_with("ACCEPTED RUNNING IDLE"), "{job}");
    assert_eq!(s.berth("ps --json").json().as_array().unwrap().len(), 3);
    let standings = s.berth("queues --users --json").json();
    assert_eq!(
        json!([standings[1]["user"], standings[1]["used"]["gpus"], standings[1]["share"]]),
        json!(["61000", 3, 1.0])
    );
    assert_eq!(
        s.berth("slurm sshare -anP -o User,EffectvUsage,FairShare").succeeds(),
        "61000|1.000000|0.500000\n62000|0.000000|1.000000\n"
    );
    kill(s, "1 3 4");
    jobs.into_iter().flatten().for_each(|job| drop(job.finish()));
}

fn ROOT_CGROUPS_AHigherPriorityPreemptsOnlyWhereTheQueueSaysSo(s: &Sandbox) {
    s.write("queues.yaml", "preemption_delay: 0");
    let _up = s.up("--queues queues.yaml");
    s.job(ANA, "submit --gpus 4 --priority -1", "exec sleep 600").succeeds();
    s.wait("1 --state RUNNING");
    s.job(BEN, "submit --gpus 1", "true").succeeds();
    assert_eq!(s.show(1)["tasks"][0]["state"], "TASK_RUNNING");
    s.write("queues.yaml", "{preemption_delay: 0, preempt_by_priority: true}");
    s.berth("queues reload").succeeds();
    s.wait("2");
    let history = s.show(1)["tasks"][0]["history"].take();
    assert!(
        history
            .as_array()
            .unwrap()
            .iter()
            .any(|event| text(&event["message"]).contains("job 2, which has a higher priority")),
        "{history}"
    );
    kill(s, "1");
}

fn ROOT_CGROUPS_OneUsersOutputLeavesRoomForAnothers(s: &Sandbox) {
    s.mount_tmpfs("state", "size=128m");
    let mut up = s.up("");
    s.job(BEN, "run", "echo oldest").succeeds();
    s.job(ANA, "run", "echo her own").succeeds();
    s.make_gate("gate");
    s.job(
        ANA,
        "submit",
        "head -c 70M /dev/zero; read x <gate; head -c 70M /dev/zero; echo >gate; exec sleep 600",
    )
    .succeeds();
    up.until("removed the output of 1 attempt");
    s.berth("logs 2").fails(1, "it has expired");
    s.open_gate("gate");
    s.shell(ROOT, "cat gate").succeeds();
    assert_eq!(s.job(BEN, "run", "head -c 4M /dev/zero").succeeds().len(), 4 << 20);
    assert_eq!(s.berth("logs 1").succeeds(), "oldest\n");
    kill(s, "3");
}
