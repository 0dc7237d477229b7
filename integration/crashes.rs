//! Kills the daemons with SIGKILL, at each crash point. No job may be lost or run twice.

use std::os::unix::process::ExitStatusExt;

use crate::{
    recovery::STATES_UP_TO_RUNNING,
    support::{ANA, CommandExt, Daemon, ROOT, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_DEBUG_TheAgentIsKilledAtEachStepOfALaunchAndATeardown both,
    ROOT_CGROUPS_DEBUG_TheMasterIsKilledOnBothSidesOfEachCommit,
    ROOT_CGROUPS_DEBUG_AnExecutorThatFoundTheDiskFullWhileTheAgentWasDownLosesNoJob,
];

/// Runs one job, during which `crashing` kills itself at the crash point `step` and `restart`
/// replaces it. The job must run exactly once. This uses the job ids `job` and `job + 1`.
fn assert_job_survives(
    s: &Sandbox,
    job: u64,
    step: &str,
    mut crashing: Daemon,
    restart: impl Fn() -> Daemon,
) {
    let run = s.job(ANA, "run --gpus 4", "echo ran >>$BERTH_JOB; echo output; exit 7").start();
    assert_eq!(crashing.wait().signal(), Some(9), "{step}");
    let _restarted = restart();
    assert_eq!(run.finish().exits(7, &format!("berth: job {job}")).stdout(), "output\n", "{step}");
    assert_eq!(
        states(&s.show(job)["tasks"][0]),
        format!("{STATES_UP_TO_RUNNING} TASK_FAILED"),
        "{step}"
    );
    s.berth("run --gpus 4 -- true").succeeds();
    // The agent gets this request after the last acknowledgement, so once it is answered, nothing
    // is in flight that could reach the next round's crash point.
    s.berth(&format!("logs {}", job + 1)).succeeds();
    assert_eq!(s.read(&job.to_string()), "ran\n", "{step}");
    assert!(s.claims().is_empty(), "{step}");
}

fn ROOT_CGROUPS_DEBUG_TheAgentIsKilledAtEachStepOfALaunchAndATeardown(s: &Sandbox) {
    let _master = s.master("");
    let steps = [
        "launch:directory-made",
        "launch:record-written",
        "launch:gpus-claimed",
        "launch:config-written",
        "launch:executor-started",
        "heard:TASK_STARTING",
        "heard:TASK_RUNNING",
        "teardown:end-heard",
        "teardown:cgroups-removed",
        "teardown:claims-dropped",
        "teardown:acknowledged",
        "teardown:archived",
    ];
    for (job, step) in (1..).step_by(2).zip(steps) {
        let crashing = Daemon::spawn(s.agent_command("").env("BERTH_CRASH_AT", step));
        assert_job_survives(s, job, step, crashing.ready("registered with the master"), || {
            s.agent("")
        });
    }
}

fn ROOT_CGROUPS_DEBUG_TheMasterIsKilledOnBothSidesOfEachCommit(s: &Sandbox) {
    let _agent = Daemon::spawn(&mut s.agent_command(""));
    let states = ["TASK_PENDING", "TASK_STARTING", "TASK_RUNNING", "TASK_FAILED"];
    let steps = states
        .into_iter()
        .flat_map(|state| ["before", "after"].map(|side| format!("{side}-commit:{state}")));
    for (job, step) in (1..).step_by(2).zip(steps) {
        let crashing = Daemon::spawn(s.master_command("").env("BERTH_CRASH_AT", &step));
        assert_job_survives(s, job, &step, crashing.ready("agent node1 registered"), || {
            s.master("")
        });
    }
}

fn ROOT_CGROUPS_DEBUG_AnExecutorThatFoundTheDiskFullWhileTheAgentWasDownLosesNoJob(s: &Sandbox) {
    let _master = s.master("");
    let mut crashing = s.agent_command("");
    let mut crashing = Daemon::spawn(crashing.env("BERTH_CRASH_AT", "launch:config-written"));
    let run = s.job(ANA, "run --no-requeue", "echo ran").start();
    crashing.wait();
    // This is what an executor leaves that could not write its first update.
    let leave = "cd state/agent/live/* && rm brief.json && touch executor.log updates.jsonl";
    s.shell(ROOT, leave).succeeds();
    let _agent = s.agent("");
    assert_eq!(run.finish().exits(0, "HOST_FAULT").stdout(), "ran\n");
}
