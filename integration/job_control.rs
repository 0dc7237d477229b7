//! The commands that follow and control running jobs: `run`, `wait`, `logs` and `kill`, and
//! signals.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{ANA, CommandExt, ROOT, Sandbox, states};

crate::tests![
    ROOT_CGROUPS_TasksFailIndependentlyAndTheJobReportsTheFirstFailure,
    ROOT_CGROUPS_SignalsAndAClosedPipeKillTheJob,
    ROOT_CGROUPS_OnlyCtrlCSkipsTheGracePeriod,
    ROOT_CGROUPS_AHangUpLeavesTheJobRunning,
    ROOT_CGROUPS_CtrlCStopsAShellLoop,
    ROOT_CGROUPS_RetriesAreReportedInOrder,
    ROOT_CGROUPS_LogsKeepTheStreamsApart,
    ROOT_CGROUPS_OneTaskCanBeKilledAlone,
    ROOT_CGROUPS_JobsRunInTheOrderOfSubmission,
];

fn ROOT_CGROUPS_TasksFailIndependentlyAndTheJobReportsTheFirstFailure(s: &Sandbox) {
    let _up = s.up("--gpu-devices 1");
    let script = "echo $BERTH_TASK of $BERTH_TASK_COUNT; exit $((BERTH_TASK_INDEX % 3 * 5))";
    let ran = s
        .job(ANA, "run --gpus 1 --tasks 4 --name sweep", script)
        .fails(5, "berth: job 1: 3 of 4 tasks wait: waiting");
    let mut lines: Vec<String> = ran.stdout().lines().map(Into::into).collect();
    lines.sort();
    assert_eq!(lines, ["1.0 of 4", "1.1 of 4", "1.2 of 4", "1.3 of 4"]);

    let job = s.show(1);
    assert_eq!(states(&job), "ACCEPTED RUNNING FAILING FAILED");
    let summary = ["name", "user", "queue", "reason", "message"].map(|key| job[key].clone());
    assert_eq!(
        Value::from(summary),
        json!(["sweep", "61000", "root.default", "EXIT_CODE", "task 1.1: exited with code 5"])
    );
    let codes: Vec<&Value> =
        job["tasks"].as_array().unwrap().iter().map(|task| &task["exit_code"]).collect();
    assert_eq!(codes, [0, 5, 10, 0]);
    assert_eq!(job["tasks"][3]["resources"], json!({"cpus": 1, "gpus": 1}));
    assert_eq!(job["tasks"][3]["agent"], "node1");

    // `wait` sees a past state, however brief it was and however late it is asked.
    s.wait("1 --state FAILING --timeout 0");
    s.wait("1.3");
    s.wait("1.1 --state task_starting");
    s.berth("wait 1.1").fails(1, "task 1.1 ended as TASK_FAILED: exited with code 5");
    s.berth("wait 1 --state COMPLETED").fails(1, "job 1 ended as FAILED");
}

fn ROOT_CGROUPS_SignalsAndAClosedPipeKillTheJob(s: &Sandbox) {
    let _up = s.up("");
    for (job, signal) in [(1, Signal::INT), (2, Signal::TERM)] {
        let mut run = s.job(ANA, "run --gpus 1", "echo ready; exec sleep 600").start();
        run.line();
        run.process.signal(signal);
        run.finish().exits(143, "KILLED_BY_USER");
        assert_eq!(s.show(job)["state"], "KILLED");
    }
    let mut run = s.berth("run -- yes").start();
    run.line();
    run.stdout = None;
    run.finish().exits(141, "");
    assert_eq!(s.show(3)["state"], "KILLED");

    // A killed task does not count as a success, even if it exits with 0.
    let mut run = s.job(ANA, "run", "trap 'exit 0' TERM; sleep 600 & echo ready; wait").start();
    run.line();
    s.berth("kill 4").succeeds();
    run.finish().exits(143, "KILLED_BY_USER");

    let mut events = s.berth("events --follow --json").start();
    let waiting = s.berth("run --gpus 5 -- true").start();
    while !events.line().contains(r#""job":5"#) {}
    waiting.process.signal(Signal::INT);
    waiting.finish().exits(130, "no agent can fit it");
    assert_eq!(states(&s.show(5)["tasks"][0]), "TASK_PENDING TASK_KILLED");
    events.process.kill();

    s.shell(ROOT, "berth run -- sh -c 'echo hi; sleep 600' >/dev/full")
        .fails(125, "killed job 6, since its output");
}

fn ROOT_CGROUPS_OnlyCtrlCSkipsTheGracePeriod(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("gate");
    let script = "trap 'echo saving; read x <gate; echo saved' TERM; sleep 600 & echo ready; wait";
    for (second_signal, code, rest) in [(Signal::TERM, 143, "saved\n"), (Signal::INT, 137, "")] {
        let mut run = s.job(ANA, "run", script).start();
        assert_eq!(run.line(), "ready");
        run.process.signal(Signal::TERM);
        assert_eq!(run.line(), "saving");
        run.process.signal(second_signal);
        if second_signal == Signal::TERM {
            // Run a whole job, to give a second kill time to take effect if one was sent.
            s.berth("run -- true").succeeds();
            s.open_gate("gate");
        }
        assert_eq!(run.finish().exits(code, "KILLED_BY_USER").stdout(), rest);
    }
}

fn ROOT_CGROUPS_AHangUpLeavesTheJobRunning(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("gate");
    let mut run = s.job(ANA, "run", "echo before; read x <gate; echo after").start();
    run.line();
    run.process.signal(Signal::HUP);
    run.finish().exits(-1, "");
    let mut logs = s.berth_as(ANA, "logs -f 1").start();
    assert_eq!(logs.line(), "before");
    s.berth("wait 1 --timeout 10ms").fails(124, "gave up");
    s.open_gate("gate");
    assert_eq!(logs.finish().exits(0, "").stdout(), "after\n");
    s.wait("1");
}

fn ROOT_CGROUPS_CtrlCStopsAShellLoop(s: &Sandbox) {
    let _up = s.up("");
    s.write("loop.sh", "for n in 1 2; do berth run -q -- sh -c 'echo ready; exec sleep 600'; done");
    let mut terminal =
        s.command(ANA, "script").args(["-qec", "exec bash loop.sh", "/dev/null"]).start();
    assert_eq!(terminal.line(), "ready\r");
    terminal.send("\x03");
    assert!(terminal.process.exits());
    terminal.finish().exits(130, "");
    assert_eq!(s.show(1)["state"], "KILLED");
    s.berth("show 2").fails(1, "there is no job 2");
}

fn ROOT_CGROUPS_RetriesAreReportedInOrder(s: &Sandbox) {
    let _up = s.up("");
    let expected = "berth: job 1
oops
berth: task 1.0 TASK_FAILED (EXIT_CODE): exited with code 1
berth: task 1.0, attempt 2, TASK_PENDING: retry 1 after a pause of 1s
oops
berth: task 1.0, attempt 2, TASK_FAILED (EXIT_CODE): exited with code 2
";
    assert_eq!(
        s.job(ANA, "run --retries 1", "echo oops >&2; exit $BERTH_ATTEMPT").fails(2, "").stderr,
        expected
    );
}

fn ROOT_CGROUPS_LogsKeepTheStreamsApart(s: &Sandbox) {
    let _up = s.up("");
    s.submit(
        "--tasks 2",
        "seq ${BERTH_TASK_INDEX}1 ${BERTH_TASK_INDEX}3; echo err $BERTH_TASK >&2",
    );
    s.wait("1");
    for (words, stdout, stderr) in [
        ("1", "1\n2\n3\n11\n12\n13\n", "err 1.0\nerr 1.1\n"),
        ("1.1", "11\n12\n13\n", "err 1.1\n"),
        ("--tail 2 1.0", "2\n3\n", "err 1.0\n"),
        ("-f --tail 1 1.1", "13\n", "err 1.1\n"),
        ("--tail 0 --attempt 1 1", "", ""),
    ] {
        let ran = s.berth(&format!("logs {words}")).fails(0, "");
        assert_eq!((ran.stdout().as_str(), ran.stderr.as_str()), (stdout, stderr), "{words}");
    }
    s.berth("logs 1.2").fails(1, "there is no task 1.2");
    s.berth("logs --attempt 2 1").fails(1, "job 1 has no attempt 2");
}

fn ROOT_CGROUPS_OneTaskCanBeKilledAlone(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("gate");
    s.submit("--tasks 2", "read x <gate");
    s.wait("1.1 --state RUNNING");
    s.berth("kill 1.1").succeeds();
    s.wait("1.1 --state TASK_KILLED");
    s.open_gate("gate");
    s.wait("1.0");
    s.wait("1 --state KILLED");
    s.berth("kill 1 1.0").succeeds();
    assert_eq!(s.show(1)["tasks"][0]["state"], "TASK_FINISHED");
}

fn ROOT_CGROUPS_JobsRunInTheOrderOfSubmission(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("gate");
    s.submit("--gpus 1", "read x <gate; echo first >>order");
    s.job(ROOT, "submit --gpus 5", "true")
        .fails(0, "warning: job 2 will wait: no agent can fit it");
    s.submit("--gpus 4", "echo large >>order");
    s.submit("--gpus 1", "echo small >>order");
    assert_eq!(s.show(4)["message"], "waiting behind job 3, which has a backfill hold on the room");
    s.job(ROOT, "run", "echo no-gpu >>order").succeeds();
    s.open_gate("gate");
    s.wait("4");
    assert_eq!(s.read("order"), "no-gpu\nfirst\nlarge\nsmall\n");
}
