//! Kills the daemons with SIGKILL, at each crash point and at random. No job may be lost or run
//! twice.

use std::{collections::BTreeSet, os::unix::process::ExitStatusExt, thread};

use crate::{
    recovery::STATES_UP_TO_RUNNING,
    support::{ANA, CommandExt, Daemon, ROOT, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_DEBUG_TheAgentIsKilledAtEachStepOfALaunchAndATeardown both,
    ROOT_CGROUPS_DEBUG_TheMasterIsKilledOnBothSidesOfEachCommit,
    ROOT_CGROUPS_Soak,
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

/// Runs many tasks while it kills a random daemon once for every ten. `BERTH_SOAK` sets the number
/// of tasks.
fn ROOT_CGROUPS_Soak(s: &Sandbox) {
    const TASKS_IN_JOB: u64 = 10;
    let tasks: u64 = std::env::var("BERTH_SOAK").map_or(200, |tasks| tasks.parse().unwrap());
    let spawn =
        |which: usize| Daemon::spawn(&mut [s.master_command(""), s.agent_command("")][which]);
    let mut daemons = [s.master(""), s.agent("")];
    s.make_gate("starts");
    // Each task writes a line to the FIFO when it starts. A child reads it for the test, because
    // the harness can kill a child if the test hangs.
    let mut starts = s.shell(ROOT, "exec cat <>starts").start();
    // A task exits with 99 if another task has its GPU.
    let script = r#"exec 9>>$BERTH_GPUS; flock -n 9 || exit 99
        echo $BERTH_TASK >>ran; echo >starts; echo $BERTH_TASK; exit $(((BERTH_JOB + BERTH_TASK_INDEX) % 5))"#;

    thread::scope(|scope| {
        scope.spawn(|| {
            for job in 1..=tasks / TASKS_IN_JOB {
                let submit =
                    || s.job(ANA, &format!("submit --gpus 1 --tasks {TASKS_IN_JOB}"), script).run();
                let mut tries = std::iter::repeat_with(submit);
                let answered = tries.find(|ran| !ran.stderr.contains("no master answers")).unwrap();
                assert_eq!(answered.exits(0, "").stdout(), format!("{job}\n"));
            }
        });
        let mut random = fastrand::Rng::with_seed(1);
        let mut kill_points: Vec<u64> = (0..tasks / 10).map(|_| random.u64(..tasks)).collect();
        kill_points.sort();
        for count in 0..tasks {
            starts.line();
            for _ in kill_points.iter().filter(|moment| **moment == count) {
                let which = random.usize(..2);
                assert!(daemons[which].process.is_alive(), "a daemon died by itself");
                daemons[which].kill();
                daemons[which] = spawn(which);
            }
        }
        starts.process.kill();
        for daemon in &mut daemons {
            daemon.kill();
        }
        daemons = [s.master(""), s.agent("")];
    });

    for job in 1..=tasks / TASKS_IN_JOB {
        s.wait(&format!("{job} --state FAILED"));
        let mut output = String::new();
        for (index, task) in (0..).zip(s.show(job)["tasks"].as_array().unwrap()) {
            let code = (job + index) % 5;
            let end = if code == 0 { "TASK_FINISHED" } else { "TASK_FAILED" };
            assert_eq!(
                (states(task), &task["exit_code"]),
                (format!("{STATES_UP_TO_RUNNING} {end}"), &code.into()),
                "{task}"
            );
            output += &format!("{job}.{index}\n");
        }
        assert_eq!(s.berth_as(ROOT, &format!("logs {job}")).succeeds(), output);
    }
    let ran = s.read("ran");
    assert_eq!(
        [ran.lines().count(), ran.lines().collect::<BTreeSet<_>>().len()],
        [tasks as usize; 2]
    );
}
