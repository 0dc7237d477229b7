//! `berth hold`, `update`, `requeue` and `signal`, and the flags that make a job wait.

use serde_json::json;

use super::{ends, submit, until_printed};
use crate::support::{ANA, BEN, CommandExt, ROOT, Sandbox, states};

crate::tests![
    ROOT_CGROUPS_AHeldJobStartsNoMoreTasksAndReservesNothing,
    ROOT_CGROUPS_AJobBeginsAtItsTime,
    ROOT_CGROUPS_CleanUpRunsOnlyAfterAFailure,
    ROOT_CGROUPS_AThrottleLetsTheNextJobRunWhenAnyEnds,
    ROOT_CGROUPS_AJobMovesOnlyWhileItWaitsAndKeepsItsPastCharges,
    ROOT_CGROUPS_FirstPassesOnlyItsOwnersJobs,
    ROOT_CGROUPS_ASignalReachesTheCommandOrEveryProcess,
];

fn ROOT_CGROUPS_AHeldJobStartsNoMoreTasksAndReservesNothing(s: &Sandbox) {
    let master = s.master("");
    let _agent = s.agent("");
    s.make_gate("gate");
    submit(s, "--tasks 2 --gpus 3", "[ $BERTH_TASK_INDEX = 1 ] || read x <gate");
    submit(s, "--gpus 1 --after-any 1", "true");
    s.wait("1 --state RUNNING");
    s.berth_as(BEN, "hold 1").fails(1, "belongs to");
    s.berth_as(ANA, "hold 1").succeeds();
    s.berth("hold 1").succeeds();
    s.open_gate("gate");
    s.wait("1.0");
    master.crash();
    let _master = s.master("");
    s.job(ANA, "run --gpus 4", "true").succeeds();
    let job = s.show(1);
    assert_eq!((&job["waiting"]["reason"], &job["held"]), (&json!("HELD"), &json!(true)));
    s.berth_as(ANA, "release 1").fails(1, "you cannot lift that hold");
    s.berth("release 1 1").succeeds();
    s.wait("1 2");
    assert_eq!(
        states(&s.show(1)),
        "ACCEPTED RUNNING HELD HELD ACCEPTED RELEASED RUNNING COMPLETED"
    );
    s.berth("hold 1").fails(1, "has ended");
}

fn ROOT_CGROUPS_AJobBeginsAtItsTime(s: &Sandbox) {
    let _up = s.up("");
    submit(s, "--begin +1h", "true");
    let job = s.show(1);
    assert_eq!(job["waiting"]["reason"], "BEGIN_TIME");
    let time =
        |value: &serde_json::Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let error = time(&job["waiting"]["expected_start"]).duration_since(time(&job["begin"]));
    assert!(error.abs().as_millis() < 10, "{job}");
    s.berth_as(ANA, "update 1 --begin +500ms").succeeds();
    s.wait("1");
    let job = s.show(1);
    assert!(time(&job["started"]) >= time(&job["begin"]));
}

fn ROOT_CGROUPS_CleanUpRunsOnlyAfterAFailure(s: &Sandbox) {
    let _up = s.up("");
    submit(s, "--hold", "true");
    submit(s, "--hold", "false");
    for flags in ["--after-failure 1", "--after-failure 1,2", "--after-any 1,2"] {
        submit(s, flags, "true");
    }
    s.berth_as(ANA, "release 1 2").succeeds();
    s.wait("4 5");
    s.berth("wait 3").fails(1, "it was to run after a failure, and there was none");
    s.job(ANA, "run --after-failure 1", "true").fails(125, "DEPENDENCY_FAILED");
    s.job(ANA, "run --dry-run --after 2", "true").fails(125, "it would fail at once");
}

fn ROOT_CGROUPS_AThrottleLetsTheNextJobRunWhenAnyEnds(s: &Sandbox) {
    let _up = s.up("--resources cpus:8");
    for _ in 0..5 {
        submit(s, "--throttle sweep=2", "exec sleep 600");
    }
    s.berth("run --throttle sweep=2 -- true").succeeds();
    s.berth_as(ANA, "kill 3").succeeds();
    assert_eq!(s.show(4)["waiting"]["reason"], "USER_LIMIT");
    s.berth_as(ANA, "kill 2").succeeds();
    s.berth("wait --state RUNNING 1 4").succeeds();
    assert!(s.show(5)["message"].as_str().unwrap().contains("throttle sweep lets only 2"));
    s.berth_as(ANA, "update 5 --throttle 3").succeeds();
    s.berth("wait --state RUNNING 5").succeeds();
    s.berth_as(ANA, "submit --throttle a/b=1 -- true").fails(2, "a throttle is named");
    s.berth_as(ANA, "kill 1 4 5").succeeds();
    s.until("ps", |jobs| jobs[0].is_null());
}

fn ROOT_CGROUPS_AJobMovesOnlyWhileItWaitsAndKeepsItsPastCharges(s: &Sandbox) {
    let queues =
        "queues: [{name: default, default_per_gpu: {mem: 100}}, {name: small, max: {gpus: 1}},
        {name: closed, users: [someone]}]";
    s.write("queues", queues);
    let _up = s.up("--queues queues");
    submit(s, "--gpus 2", "[ $BERTH_ATTEMPT = 1 ] && exec sleep 600; echo $CUDA_VISIBLE_DEVICES");
    s.wait("1 --state RUNNING");
    let update = |flags: &str| s.berth_as(ANA, &format!("update 1 {flags}"));
    update("--gpus 1").fails(1, "only while all of it waits");
    update("--priority 1").fails(1, "allows a priority of 0");
    update("--time +1h").fails(1, "no time limit to add to");
    s.berth_as(BEN, "update 1 --name mine").fails(1, "belongs to");
    s.berth_as(BEN, "requeue 1").fails(1, "belongs to");
    s.berth_as(ANA, "hold 1").succeeds();
    s.berth_as(ANA, "requeue 1").succeeds();
    s.wait("1.0 --state TASK_KILLED");
    s.berth_as(ANA, "requeue 1").fails(1, "job 1 is not running");

    update("--queue closed").fails(1, "may not submit");
    update("--queue small").fails(1, "has a max of 1 gpus");
    update("--gpus 3").fails(0, "cpus:1;gpus:2;mem:200 -> cpus:1;gpus:3;mem:300");
    update("--queue small --gpus 1 --name moved").succeeds();
    let usage = s.berth("usage --since 1h --json").json();
    assert_eq!((usage.as_array().unwrap().len(), &usage[0]["queue"]), (1, &json!("root.default")));
    s.berth_as(ANA, "release 1").succeeds();
    s.wait("1");
    assert_eq!(s.berth("logs 1").succeeds(), "0\n");
    let job = s.show(1);
    assert_eq!(
        (&job["name"], &job["resources"]),
        (&json!("moved"), &json!({"cpus": 1, "gpus": 1}))
    );
    assert_eq!(ends(&job["tasks"][0]), "REQUEUED -");

    submit(s, "--no-requeue --hold", "true");
    s.berth_as(ANA, "requeue 2").fails(1, "--no-requeue");
}

fn ROOT_CGROUPS_FirstPassesOnlyItsOwnersJobs(s: &Sandbox) {
    let _master = s.master("");
    s.shell(ROOT, "install -m 666 /dev/null order").succeeds();
    for user in [BEN, ANA, ANA, ANA] {
        s.job(user, "submit --gpus 4", "echo $BERTH_JOB >>order").succeeds();
    }
    s.berth_as(ANA, "update 4 --first").succeeds();
    let _agent = s.agent("");
    s.wait("1 2 3 4");
    assert_eq!(s.read("order"), "1\n4\n2\n3\n");
}

fn ROOT_CGROUPS_ASignalReachesTheCommandOrEveryProcess(s: &Sandbox) {
    let _up = s.up("");
    let script = "trap 'echo command: USR1' USR1; trap '' USR2
        python3 -c 'if 1:
            import signal as s
            s.signal(s.SIGUSR2, s.SIG_DFL)
            s.pthread_sigmask(s.SIG_BLOCK, [s.SIGUSR1, s.SIGUSR2])
            print(\"ready\")
            print(\"child:\", s.sigwait([s.SIGUSR1, s.SIGUSR2]).name)' &
        until wait; do :; done";
    submit(s, "", script);
    until_printed(s, 1, "ready");
    s.wait("1 --state RUNNING");
    s.berth_as(BEN, "signal USR1 1").fails(1, "only its owner and root");
    s.berth_as(ANA, "signal usr1 1").succeeds();
    until_printed(s, 1, "command: USR1");
    s.berth_as(ANA, "signal --all SIGUSR2 1.0").succeeds();
    s.wait("1");
    assert_eq!(s.berth("logs 1").succeeds(), "ready\ncommand: USR1\nchild: SIGUSR2\n");
    s.berth_as(ANA, "signal USR1 1").fails(1, "job 1 is not running");
    s.berth_as(ANA, "signal USR3 1").fails(2, "expected a signal");
}
