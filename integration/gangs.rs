//! Gangs, whose tasks start together and stop together, with real daemons.

use serde_json::json;

use crate::support::{ANA, CommandExt, ROOT, Sandbox, states};

crate::tests![
    ROOT_CGROUPS_AHardGangTimesOutAndItsFailingStateIsRecorded,
    ROOT_CGROUPS_ASoftGangGoesOnTaskByTask,
    ROOT_CGROUPS_AGangsTasksGetTheSameRendezvousAddress,
    ROOT_CGROUPS_OneFailureStopsTheRestAndARetryRestartsAll,
    ROOT_CGROUPS_AGangRestartsWhenAMemberIsUnreachable,
];

/// The job is FAILING only for an instant, and `wait` must still see that state. Compare
/// YUNIKORN-2294.
fn ROOT_CGROUPS_AHardGangTimesOutAndItsFailingStateIsRecorded(s: &Sandbox) {
    let _up = s.up("");
    let why = "could not start together within 200ms: no agents can fit it: it has 3 tasks";
    s.berth("run --gang hard --gang-timeout 200ms --tasks 3 --gpus 2 -- true").fails(125, why);
    let job = s.show(1);
    assert_eq!(
        (&*states(&job), &job["reason"]),
        ("ACCEPTED FAILING FAILED", &json!("GANG_TIMEOUT"))
    );
    assert_eq!(states(&job["tasks"][2]), "TASK_PENDING TASK_FAILED");
    assert!(s.berth("events --job 1").succeeds().contains("FAILING"));
    s.wait("1 --state FAILING");
}

fn ROOT_CGROUPS_ASoftGangGoesOnTaskByTask(s: &Sandbox) {
    let _up = s.up("");
    let run = "run --gang soft --gang-timeout 200ms --tasks 3 --gpus 4";
    assert_eq!(s.job(ROOT, run, "echo $NODE_RANK >>order; [ $NODE_RANK != 1 ]").run().code, 1);
    assert_eq!(s.read("order"), "0\n1\n2\n");
}

fn ROOT_CGROUPS_AGangsTasksGetTheSameRendezvousAddress(s: &Sandbox) {
    let _master = s.master("");
    let _agents = ["a", "b"].map(|name| {
        s.agent(&format!(
            "--name {name} --state-dir {name} --simulate-gpus 4 --advertise {name}.test"
        ))
    });
    let script = "echo $NODE_RANK $MASTER_ADDR:$MASTER_PORT $BERTH_PORTS \
                  $PET_NODE_RANK/$PET_NNODES $PET_MASTER_ADDR:$PET_MASTER_PORT $PET_NPROC_PER_NODE";
    let output = s.job(ANA, "run --nodes 2 --gpus 2 --ports 2", script).succeeds();
    let mut lines: Vec<&str> = output.lines().collect();
    lines.sort();
    let line = |rank| format!("{rank} a.test:31002 31000,31001 {rank}/2 a.test:31002 2");
    assert_eq!(lines, [line(0), line(1)]);
    let task = &s.show(1)["tasks"][1];
    assert_eq!(json!([task["agent"], task["ports"]]), json!(["b", [31000, 31001]]));
    s.wait("1.0");
    s.wait("1.1");
}

fn ROOT_CGROUPS_OneFailureStopsTheRestAndARetryRestartsAll(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("gate");
    let script = "case $BERTH_ATTEMPT.$NODE_RANK in *.0) read x <gate; exit 7;; 1.1) ;; *) exec sleep 600;; esac";
    let run = s.job(ROOT, "run --gang hard --tasks 3 --gpus 1 --retries 1", script).start();
    s.berth("events --follow").start().until_line("TASK_FINISHED");
    s.open_gate("gate");
    s.wait("1.0 --state TASK_FAILED");
    s.open_gate("gate");
    run.finish().exits(7, "TASK_KILLED (GANG_MEMBER_FAILED): task 1.0 has failed");
    let job = s.show(1);
    assert_eq!(job["reason"], "EXIT_CODE");
    assert!(job["tasks"].as_array().unwrap().iter().all(|task| task["attempt"] == 2));
    // Task 1.1 finished in its first attempt, but `wait` goes by the last.
    s.berth("wait 1.1").fails(1, "task 1.1 ended as TASK_KILLED");
}

fn ROOT_CGROUPS_AGangRestartsWhenAMemberIsUnreachable(s: &Sandbox) {
    let _master = s.master("--agent-timeout 3s --gang-patience 100ms");
    let agent = |name| s.agent(&format!("--name {name} --state-dir {name} --simulate-gpus 1"));
    let _a = agent("a");
    let b = agent("b");
    s.submit("--nodes 2", "[ $BERTH_ATTEMPT = 2 ] || exec sleep 600");
    s.wait("1.1 --state TASK_RUNNING");
    b.crash();
    s.wait("1.0 --state TASK_KILLED");
    assert_eq!(s.show(1)["tasks"][0]["reason"], "GANG_MEMBER_FAILED");
    let _b = agent("b");
    s.wait("1");
}
