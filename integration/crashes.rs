//! SIGKILL at each named step, and at random.

use std::{collections::BTreeSet, os::unix::process::ExitStatusExt, thread};

use crate::{
    recovery::CLEAN_RUN,
    support::{ANA, CommandExt, Daemon, ROOT, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_DEBUG_TheAgentIsKilledAtEachStepOfALaunchAndATeardown both,
    ROOT_CGROUPS_DEBUG_TheMasterIsKilledOnBothSidesOfEachCommit,
    ROOT_CGROUPS_Soak,
];

/// Runs one job, while `doomed` dies and `restart` replaces it.
fn survive(s: &Sandbox, job: u64, step: &str, mut doomed: Daemon, restart: impl Fn() -> Daemon) {
    let run = s.job(ANA, "run --gpus 4", "echo ran >>$BERTH_JOB; echo output; exit 7").start();
    assert_eq!(doomed.wait().signal(), Some(9), "{step}");
    let _restarted = restart();
    assert_eq!(run.finish().exits(7, &format!("berth: job {job}")).stdout(), "output\n", "{step}");
    assert_eq!(states(&s.show(job)["tasks"][0]), format!("{CLEAN_RUN} TASK_FAILED"), "{step}");
    s.berth("run --gpus 4 -- true").succeeds();
    // The request for output follows the last acknowledgement, so the next round starts clean.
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
        "launch:brief-written",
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
        let doomed = Daemon::spawn(s.agent_command("").env("BERTH_CRASH_AT", step));
        survive(s, job, step, doomed.ready("registered with the master"), || s.agent(""));
    }
}

fn ROOT_CGROUPS_DEBUG_TheMasterIsKilledOnBothSidesOfEachCommit(s: &Sandbox) {
    let _agent = Daemon::spawn(&mut s.agent_command(""));
    let states = ["TASK_PENDING", "TASK_STARTING", "TASK_RUNNING", "TASK_FAILED"];
    let steps = states
        .into_iter()
        .flat_map(|state| ["before", "after"].map(|side| format!("{side}-commit:{state}")));
    for (job, step) in (1..).step_by(2).zip(steps) {
        let doomed = Daemon::spawn(s.master_command("").env("BERTH_CRASH_AT", &step));
        survive(s, job, &step, doomed.ready("agent node1 registered"), || s.master(""));
    }
}

/// `BERTH_SOAK=TASKS` sets its length. There is one kill for every ten tasks.
fn ROOT_CGROUPS_Soak(s: &Sandbox) {
    const TASKS_IN_JOB: u64 = 10;
    let tasks: u64 = std::env::var("BERTH_SOAK").map_or(200, |tasks| tasks.parse().unwrap());
    let spawn =
        |which: usize| Daemon::spawn(&mut [s.master_command(""), s.agent_command("")][which]);
    let mut daemons = [s.master(""), s.agent("")];
    s.make_gate("starts");
    // Holds the FIFO open for the tasks, and is killed with all else if the test hangs.
    let mut starts = s.shell(ROOT, "exec cat <>starts").start();
    // It fails with 99 if another task has its GPU.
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
        let mut moments: Vec<u64> = (0..tasks / 10).map(|_| random.u64(..tasks)).collect();
        moments.sort();
        for count in 0..tasks {
            starts.line();
            for _ in moments.iter().filter(|moment| **moment == count) {
                let which = random.usize(..2);
                assert!(daemons[which].process.is_alive(), "a daemon died by itself");
                daemons[which].kill();
                daemons[which] = spawn(which);
            }
        }
        starts.process.kill();
        daemons.iter_mut().for_each(Daemon::kill);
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
                (format!("{CLEAN_RUN} {end}"), &code.into()),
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
