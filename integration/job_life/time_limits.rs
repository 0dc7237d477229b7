//! `--warn`, `--resume` and `berth update --time`.

use super::{ends, submit, until_printed};
use crate::support::{ANA, CommandExt, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_ATaskIsResumedAtItsLimitAndUsesNoRetry,
    ROOT_CGROUPS_AGangThatGivesUpOnItsWarningIsResumed,
    ROOT_CGROUPS_APreemptionBeginsWithTheWarningForTheCommandAlone,
    ROOT_CGROUPS_ATaskOutlivesItsOldLimit,
    ROOT_CGROUPS_ANewLimitMovesTheWarningThroughRestarts,
    ROOT_CGROUPS_MoreTimeStaysWithinMaxTimeAndDelaysNoJobThatWasPassed,
];

fn ROOT_CGROUPS_ATaskIsResumedAtItsLimitAndUsesNoRetry(s: &Sandbox) {
    let _up = s.up("");
    submit(s, "--time 200ms --resume 2 --retries 5", "exec sleep 600");
    s.berth("wait 1").fails(1, "reached its time limit");
    assert_eq!(ends(&s.show(1)["tasks"][0]), "TIME_LIMIT TIME_LIMIT TIME_LIMIT");
    assert!(s.berth("show 1").succeeds().contains("2 of 2 used"));
}

fn ROOT_CGROUPS_AGangThatGivesUpOnItsWarningIsResumed(s: &Sandbox) {
    let _up = s.up("");
    let script = "[ $BERTH_ATTEMPT = 2 ] || { trap 'exit 3' USR1; echo ready $BERTH_TASK_INDEX; sleep 600 & wait; }";
    submit(s, "--tasks 2 --gang hard --time 2h --warn USR1@1h --resume 1", script);
    until_printed(s, 1, "ready 0");
    until_printed(s, 1, "ready 1");
    // The warning is due at once. The second attempt runs under the limit as it stands by then.
    s.berth_as(ANA, "hold 1").succeeds();
    s.berth_as(ANA, "update 1 --time 1h1ms").succeeds();
    s.until("show 1", |job| job["waiting"]["reason"] == "HELD");
    s.berth_as(ANA, "update 1 --time 2h").succeeds();
    s.berth_as(ANA, "release 1").succeeds();
    s.wait("1");
    let events = s.berth("events").succeeds();
    assert!(events.contains("TIME_LIMIT: exited with code 3 after the warning"), "{events}");
}

fn ROOT_CGROUPS_APreemptionBeginsWithTheWarningForTheCommandAlone(s: &Sandbox) {
    s.write(
        "queues",
        "{preemption_delay: 0, queues: [{name: default}, {name: a, guaranteed: {gpus: 4}}]}",
    );
    let _up = s.up("--queues queues");
    let script = "[ $BERTH_ATTEMPT = 2 ] && exit
        sh -c \"trap 'echo child: USR1' USR1; trap 'echo child: TERM; exit' TERM; echo ready; sleep 600 & wait\" &
        trap 'echo saved; exit' USR1; trap 'echo too early' TERM; : >armed; wait";
    submit(s, "--gpus 4 --warn USR1@5m --grace 5m", script);
    until_printed(s, 1, "ready");
    s.shell(ROOT, "until [ -e armed ]; do :; done").succeeds();
    s.job(ROOT, "run --queue a --gpus 4", "true").succeeds();
    s.wait("1");
    assert_eq!(s.berth("logs 1").succeeds(), "ready\nsaved\nchild: TERM\n");
    assert_eq!(ends(&s.show(1)["tasks"][0]), "PREEMPTED -");
}

fn ROOT_CGROUPS_ATaskOutlivesItsOldLimit(s: &Sandbox) {
    let _up = s.up("");
    let script = "berth update $BERTH_JOB --time +1h && sleep 5";
    s.job(ANA, "run --time 4s", script).fails(0, "job 1: time 4s -> 1h4s");
}

fn ROOT_CGROUPS_ANewLimitMovesTheWarningThroughRestarts(s: &Sandbox) {
    let master = s.master("");
    let agent = s.agent("");
    let script = "trap 'echo warned' USR1; echo ready; while :; do sleep 600 & wait; done";
    submit(s, "--time 2h --warn USR1@1h", script);
    until_printed(s, 1, "ready");
    s.wait("1 --state RUNNING");
    agent.crash();
    s.until("agents", |agents| agents[0]["connected"] == false);
    s.berth_as(ANA, "update 1 --time 1h1ms").fails(0, "agent node1 is away");
    master.crash();
    let _master = s.master("");
    let _agent = s.agent("");
    until_printed(s, 1, "warned");
    s.berth_as(ANA, "update 1 --time 1h").fails(1, "too short for --warn");
    s.berth_as(ANA, "kill 1").succeeds();
    s.wait("1 --state KILLED");
    assert_eq!(s.berth("logs 1").succeeds(), "ready\nwarned\n");

    submit(s, "--time 1h", "exec sleep 600");
    s.wait("2 --state RUNNING");
    s.berth_as(ANA, "update 2 --time 100ms").succeeds();
    s.berth("wait 2").fails(1, "reached its time limit of 100ms");
}

fn ROOT_CGROUPS_MoreTimeStaysWithinMaxTimeAndDelaysNoJobThatWasPassed(s: &Sandbox) {
    s.write("queues", "max_time: 8h");
    let master = s.master("--queues queues");
    let _agent = s.agent("");
    for flags in ["--gpus 2 --time 2h", "--gpus 4", "--gpus 2 --time 1h"] {
        submit(s, flags, "exec sleep 600");
    }
    s.wait("1 3 --state RUNNING");
    master.crash();
    let _master = s.master("--queues queues");
    s.until("agents", |agents| agents[0]["connected"] == true);

    s.berth_as(ANA, "update 3 --time +2h --name new").fails(1, "ahead of job 2");
    assert_eq!(s.show(3)["name"], "sh");
    s.berth_as(ANA, "update 3 --time +30m").succeeds();
    s.berth("update 3 --time 3h").succeeds();
    s.berth_as(ANA, "update 1 --time +7h").fails(1, "allows a time of 8h at most");
    s.berth_as(ANA, "update 1 --time +6h").succeeds();
    s.berth_as(ANA, "kill --me").fails(0, "killed 3 job(s)");
    s.wait("1 2 3 --state KILLED");
    assert!(s.show(2)["tasks"][0]["agent"].is_null());
}
