//! Queues, preemption and dependencies between jobs, with real daemons.

use rustix::process::Signal;
use serde_json::json;

use crate::support::{ANA, BEN, CommandExt, ROOT, Sandbox, states};

crate::tests![
    ROOT_CGROUPS_TheVictimIsTheSameWhicheverAgentCameFirst,
    ROOT_CGROUPS_AVictimGetsItsGraceAndRunsAgainThroughAMasterRestart,
    ROOT_CGROUPS_TheExampleFilesWork,
    ROOT_CGROUPS_ABadReloadChangesNothingAndARemovedQueueFinishes,
    ROOT_CGROUPS_OneUsersJobsDoNotLockOutAnothers,
    ROOT_CGROUPS_AJobWaitsForItsDependenciesAndFailsWithThem,
    ROOT_CGROUPS_EachWaitingJobHasItsReason,
];

/// In YuniKorn the choice of victim followed a map's iteration order (YUNIKORN-1790).
fn ROOT_CGROUPS_TheVictimIsTheSameWhicheverAgentCameFirst(s: &Sandbox) {
    let write_queues = |delay: &str| {
        let children =
            "[{name: child1, guaranteed: {first: 5}}, {name: child2, guaranteed: {first: 5}}]";
        let parent = format!(
            "{{name: parent, max: {{first: 20}}, guaranteed: {{first: 10}}, queues: {children}}}"
        );
        let root = format!(
            "max: {{first: 40}}\npreemption_delay: {delay}\nqueues: [{{name: unlimited}}, {parent}]"
        );
        s.write("queues.yaml", &root);
    };
    for (order, names) in [["node1", "node2"], ["node2", "node1"]].into_iter().enumerate() {
        write_queues("1h");
        let master =
            format!("master --state-dir master{order} --socket master.sock --queues queues.yaml");
        let master = crate::support::Daemon::spawn(&mut s.berth(&master)).ready("listening");
        let flags =
            |name| format!("--name {name} --state-dir {name} --resources cpus:8;gpus:0;first:20");
        let _agents = names.map(|name| s.agent(&flags(name)));
        for name in names {
            for (queue, amount) in [("unlimited", 11), ("parent.child1", 5)] {
                let job = s.submit(
                    &format!("--queue {queue} --on {name} --resources first:{amount}"),
                    "exec sleep 600",
                );
                s.wait(&format!("{job} --state RUNNING"));
            }
        }
        s.submit("--queue parent.child2 --resources first:5", "exec sleep 600");
        assert!(
            s.show(5)["message"].as_str().unwrap().contains("has 4 of 20 free; it may preempt in")
        );
        let attempts =
            || (1..=4).map(|job| s.show(job)["tasks"][0]["attempt"].clone()).collect::<Vec<_>>();
        assert_eq!(attempts(), [1, 1, 1, 1]);

        write_queues("300ms");
        master.process.signal(Signal::HUP);
        s.wait("5 --state RUNNING");
        assert_eq!(attempts(), [[1, 2, 1, 1], [1, 1, 1, 2]][order]);
        assert_eq!(s.show(5)["tasks"][0]["agent"], "node1");
        assert_eq!(s.berth("events").succeeds().matches("TASK_KILLING").count(), 1);
        s.berth("kill 2 4 1 3 5").succeeds();
        for job in 1..=5 {
            s.wait(&format!("{job} --state KILLED"));
        }
    }
}

fn ROOT_CGROUPS_AVictimGetsItsGraceAndRunsAgainThroughAMasterRestart(s: &Sandbox) {
    s.write(
        "queues.yaml",
        "preemption_delay: 0\nqueues: [{name: default}, {name: own, guaranteed: {gpus: 4}}]",
    );
    let master = s.master("--queues queues.yaml");
    let _agent = s.agent("");
    s.make_gate("gate");
    let script = "[ $BERTH_ATTEMPT = 2 ] && exec echo resumed >>order
        trap 'read x <gate; echo saved >>order; exit 0' TERM; echo ready; sleep 600 & wait";
    let mut victim = s.job(ROOT, "run --gpus 4 --grace 5m --priority 9", script).start();
    assert_eq!(victim.line(), "ready");
    s.submit("--gpus 1", "echo later >>order");
    s.submit("--gpus 4 --queue own", "echo asker >>order");
    s.wait("1.0 --state TASK_KILLING");
    master.crash();
    let _master = s.master("--queues queues.yaml");
    s.open_gate("gate");
    victim.finish().exits(0, "TASK_KILLED (PREEMPTED): preempted for job 3");
    s.wait("2");
    assert_eq!(s.read("order"), "saved\nasker\nresumed\nlater\n");
    assert_eq!(states(&s.show(1)), "ACCEPTED RUNNING ACCEPTED RUNNING COMPLETED");
}

fn ROOT_CGROUPS_TheExampleFilesWork(s: &Sandbox) {
    s.write("queues.yaml", include_str!("../examples/queues.yaml"));
    s.write("job.yaml", include_str!("../examples/job.yaml"));
    let _up = s.up("--queues queues.yaml --resources cpus:64;mem:1000000");
    let output = s.berth_as(ANA, "run -f job.yaml").succeeds();
    assert!(
        output.lines().count() == 3 && output.contains("task 0 tries a rate of 0.10\n"),
        "{output}"
    );

    s.submit("--queue research.vision --gpus 2 --tasks 3", "exec sleep 600");
    let job = s.show(2);
    assert_eq!(job["resources"], json!({"cpus": 8, "gpus": 2, "mem": 131072}));
    assert_eq!(
        job["message"],
        "1 of 3 tasks wait: queue root.research.vision is at its max of 4 gpus"
    );
    let vision = &s.berth("queues --json").json()[2];
    assert_eq!(
        json!([
            vision["name"],
            vision["guaranteed"],
            vision["max"],
            vision["used"]["gpus"],
            vision["pending"]["gpus"]
        ]),
        json!(["root.research.vision", {"gpus": 4}, {"gpus": 4}, 4, 2])
    );
    s.berth("run --queue research.vision --gpus 5 -- true").fails(125, "has a max of 4 gpus");
    s.berth_as(ANA, "submit --priority 1 -- true").fails(1, "allows a priority of 0 at most");
    s.berth("run --grace 1h -- true").fails(0, "allows a grace period of 5m at most");
    s.berth("kill 2").succeeds();
    s.wait("2 --state KILLED");
}

fn ROOT_CGROUPS_ABadReloadChangesNothingAndARemovedQueueFinishes(s: &Sandbox) {
    s.write("queues.yaml", &format!("queues: [{{name: old, groups: [{}]}}]", ANA + 1));
    let mut up = s.up("--queues queues.yaml");
    s.make_gate("gate");
    s.berth_as(BEN, "submit --queue old -- true")
        .fails(1, "62000 may not submit to queue root.old");
    s.job(ANA, "submit --queue old --gpus 4 --tasks 2", "[ $BERTH_TASK = 1.1 ] || read x <gate")
        .succeeds();
    let before = s.berth("queues").succeeds();
    s.write("queues.yaml", "queues:\n  - nmae: new");
    up.process.signal(Signal::HUP);
    up.until("keeping the queues as they were: queues.yaml:2: unknown key `nmae`");
    assert_eq!(s.berth("queues").succeeds(), before);

    s.write("queues.yaml", "queues:\n  - name: new");
    up.process.signal(Signal::HUP);
    up.until("reloaded the queues");
    assert!(s.berth("queues").succeeds().contains("root.old (removed)"));
    s.berth("submit --queue old -- true").fails(1, "there is no queue root.old");
    s.open_gate("gate");
    s.wait("1");
    assert!(!s.berth("queues").succeeds().contains("old"));
}

fn ROOT_CGROUPS_OneUsersJobsDoNotLockOutAnothers(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("gate");
    s.job(ANA, "submit --gpus 4 --tasks 1000", "read x <gate").succeeds();
    s.job(BEN, "submit --gpus 4", "true").succeeds();
    s.open_gate("gate");
    s.wait("2");
    s.berth_as(BEN, "kill 1").fails(1, "only its owner, the admins of root.default and root");
    s.berth_as(ANA, "kill 1").succeeds();
    s.wait("1 --state KILLED");
}

fn ROOT_CGROUPS_AJobWaitsForItsDependenciesAndFailsWithThem(s: &Sandbox) {
    let master = s.master("");
    let _agent = s.agent("");
    s.make_gate("gate");
    s.submit("", "read x <gate; echo first >>order");
    s.berth("run -- true").succeeds();
    s.submit("--after 1,2", "echo second >>order; exit 1");
    s.submit("--after 3 --retries 1", "echo never >>order");
    master.crash();
    let _master = s.master("");
    assert_eq!(s.show(3)["message"], "waiting for job 1 to complete");
    s.open_gate("gate");
    s.wait("4 --state FAILED");
    assert_eq!(
        (&*s.read("order"), &s.show(4)["reason"]),
        ("first\nsecond\n", &json!("DEPENDENCY_FAILED"))
    );
    s.berth("run --after 4 -- true").fails(125, "it comes after job 4, which ended as FAILED");
    s.berth("submit --after 9 -- true").fails(1, "there is no job 9");
}

fn ROOT_CGROUPS_EachWaitingJobHasItsReason(s: &Sandbox) {
    let queues = "queues: [{name: default}, {name: small, max: {cpus: 1}}, \
                  {name: each, max_per_user: {cpus: 1}}]";
    s.write("queues.yaml", queues);
    let _up = s.up("--queues queues.yaml");
    for flags in ["--gpus 2 --time 1h", "--queue small", "--queue each"] {
        let job = s.submit(flags, "exec sleep 600");
        s.wait(&format!("{job} --state RUNNING"));
        assert_eq!(s.show(job)["waiting"], json!(null));
    }
    for (flags, reason) in [
        ("--gpus 4", "RESOURCES"),
        ("--gpus 1", "PRIORITY"),
        ("--queue small", "QUEUE_LIMIT"),
        ("--queue each", "USER_LIMIT"),
        ("--after 1", "DEPENDENCY"),
        ("--gpus 5", "NO_AGENT_FITS"),
    ] {
        let waiting = &s.show(s.submit(flags, "true"))["waiting"];
        assert_eq!(waiting["reason"], reason, "{flags}");
        assert_eq!(waiting["position"].is_null(), reason == "NO_AGENT_FITS", "{flags}");
    }
    let failing = s.submit("--retries 100", "false");
    s.until(&format!("show {failing}"), |job| job["waiting"]["reason"] == "RETRY_PAUSE");
    s.berth("kill 10 9 8 7 6 5 4 3 2 1").succeeds();
    for job in (1..=3).chain([failing]) {
        s.wait(&format!("{job} --state KILLED"));
    }
}
