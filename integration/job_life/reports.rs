//! What `show` and `logs` say of failures, and `--error`.

use super::submit;
use crate::support::{ANA, BEN, CommandExt, Sandbox};

crate::tests![
    ROOT_CGROUPS_ALargeJobIsSummedUpWithItsFailuresFirst,
    ROOT_CGROUPS_AFailedGangPointsAtItsCause,
    ROOT_CGROUPS_TheLastLinesOfAFailureOutliveItsHost,
    ROOT_CGROUPS_StandardErrorGoesToAFileOfItsOwn,
];

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

fn ROOT_CGROUPS_ALargeJobIsSummedUpWithItsFailuresFirst(s: &Sandbox) {
    let _up = s.up("");
    submit(s, "--tasks 40 --mem 64M --time 1h", "seq 30; [ $BERTH_TASK_INDEX != 33 ]");
    s.berth("wait 1").fails(1, "");
    let shown = s.berth_as(ANA, "show 1").succeeds();
    assert!(shown.lines().count() <= 50, "{shown}");
    assert_has(
        &shown,
        &[
            "39 done, 1 failed",
            "MESSAGE\n1.33 ",
            "M of 64M",
            " of 1h",
            "40 attempts",
            "28 more tasks",
        ],
    );
    assert!(s.berth("show --all 1").succeeds().lines().count() > 240);
    assert_eq!(s.berth("show --failed --json 1").json()["tasks"].as_array().unwrap().len(), 1);
    let ran = s
        .berth_as(ANA, "logs --failed --tail 2 1")
        .fails(0, "==> task 1.33: exited with code 1 <==");
    assert_eq!(ran.stdout(), "29\n30\n");
}

fn ROOT_CGROUPS_AFailedGangPointsAtItsCause(s: &Sandbox) {
    let _up = s.up("--advertise gpu1.test");
    s.make_gate("gate");
    let script =
        "[ $BERTH_TASK_INDEX = 1 ] || exec sleep 600; read x <gate; echo out of ideas >&2; exit 3";
    submit(s, "--tasks 2 --gang hard --ports 1", script);
    s.wait("1.0 1.1 --state RUNNING");
    let port = s.show(1)["tasks"][0]["ports"][0].to_string();
    assert_has(&s.berth("show 1").succeeds(), &["gpu1.test", &port]);
    s.open_gate("gate");
    s.berth("wait 1").fails(1, "");
    let shown = s.berth_as(ANA, "show 1").succeeds();
    assert_has(
        &shown,
        &["task 1.1 on node1 failed first: exited with code 3", "of task 1.1:\n  out of ideas"],
    );
}

fn ROOT_CGROUPS_TheLastLinesOfAFailureOutliveItsHost(s: &Sandbox) {
    let master = s.master("");
    let mut agent = s.agent("");
    s.job(ANA, "run", "seq 100; echo the\\ cause >&2; false").fails(1, "");
    s.berth("agents remove node1").succeeds();
    agent.wait();
    master.crash();
    let _master = s.master("");

    let ran = s.berth_as(ANA, "logs 1").fails(1, "has been removed");
    assert_eq!(ran.stdout(), (81..=100).map(|n| format!("{n}\n")).collect::<String>());
    assert!(ran.stderr.ends_with("the cause\n"));
    // Another host now has the name.
    let _agent = s.agent("--state-dir another");
    let ran = s.berth_as(ANA, "logs --tail 1 --label 1").fails(1, "has been removed");
    assert!(ran.stdout() == "1.0: 100\n" && !ran.stderr.contains("expired"), "{ran:?}");
    for words in ["show 1", "show --json 1", "events --json"] {
        assert!(s.berth_as(ANA, words).succeeds().contains("the cause"));
        assert!(!s.berth_as(BEN, words).succeeds().contains("the cause"));
    }
}

fn ROOT_CGROUPS_StandardErrorGoesToAFileOfItsOwn(s: &Sandbox) {
    let _up = s.up("");
    let script = "echo out; echo err >&2; exec sleep 600";
    submit(s, "--output %j.out --error logs/%j-%t.err", script);
    s.shell(ANA, "until [ -s 1.out ] && [ -s logs/1-0.err ]; do :; done").succeeds();
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
    assert_eq!(s.read("1.out"), "out\n");
    assert_eq!(
        s.read("logs/1-0.err"),
        "err\nberth: TASK_KILLED (KILLED_BY_USER): killed on request\n"
    );
}
