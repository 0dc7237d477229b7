//! Runs many tasks while it kills a random daemon once for every ten. No task may be lost or run
//! twice. `BERTH_SOAK` sets the number of tasks.

use std::{collections::BTreeSet, fs, thread};

use serde_json::Value;

use crate::{
    recovery::STATES_UP_TO_RUNNING,
    support::{ANA, CommandExt, Daemon, ROOT, Sandbox, states},
};

crate::tests![ROOT_CGROUPS_Soak, ROOT_CGROUPS_FAKETIME_SoakWithFullDisksAndClockSteps];

const TASKS_IN_JOB: u64 = 10;
const MASTER: usize = 0;
const AGENT: usize = 1;
/// A task exits with 99 if another task has its GPU.
const SCRIPT: &str = r#"exec 9>>$BERTH_GPUS; flock -n 9 || exit 99
    echo $BERTH_TASK >>ran; echo >starts; echo $BERTH_TASK; exit $(((BERTH_JOB + BERTH_TASK_INDEX) % 5))"#;

fn task_count() -> u64 {
    std::env::var("BERTH_SOAK").map_or(200, |tasks| tasks.parse().unwrap())
}

fn ROOT_CGROUPS_Soak(s: &Sandbox) {
    let spawn =
        |which: usize| Daemon::spawn(&mut [s.master_command(""), s.agent_command("")][which]);
    let _daemons = soak(s, spawn, |_, restart| restart());
    assert_each_task_ran_once(s, |earlier_attempts| earlier_attempts.is_empty());
    for job in 1..=task_count() / TASKS_IN_JOB {
        let output: String = (0..TASKS_IN_JOB).map(|index| format!("{job}.{index}\n")).collect();
        assert_eq!(s.berth_as(ROOT, &format!("logs {job}")).succeeds(), output);
    }
}

/// Output is not checked, because a full disk gives that up by design.
fn ROOT_CGROUPS_FAKETIME_SoakWithFullDisksAndClockSteps(s: &Sandbox) {
    let disks = ["state/master", "state/agent"];
    for disk in disks {
        s.mount_tmpfs(disk, &format!("mode=700,size={}k", 64_000 + task_count() * 16));
    }
    let spawn = |which: usize| {
        let command = [s.master_command(""), s.agent_command("")].into_iter().nth(which);
        Daemon::spawn(&mut s.with_own_clock(command.unwrap()))
    };
    let mut random = fastrand::Rng::with_seed(2);
    let mut kills = 0;
    let daemons = soak(s, spawn, |has_more_to_launch, restart| {
        kills += 1;
        s.set_clock(random.choice(["+0", "+0", "-1h", "+1h", "-30d", "+2y"]).unwrap());
        if kills % 5 != 0 || !has_more_to_launch {
            return restart();
        }
        let which = kills / 5 % 2;
        until_both_are_up(s);
        let filler = format!("{}/filler", disks[which]);
        s.shell(ROOT, &format!("cat /dev/zero >{filler}")).fails(1, "No space left");
        if which == MASTER {
            s.berth("submit -- true").fails(1, "is full");
        } else {
            let is_idle = |agent: &Value| agent["live_tasks"] == 0;
            s.until("agents", |agents| agents[0]["host_fault"] == true || is_idle(&agents[0]));
        }
        restart();
        until_both_are_up(s);
        fs::remove_file(s.path(&filler)).unwrap();
    });
    let is_host_fault = |end: &Value| end["reason"] == "HOST_FAULT";
    assert_each_task_ran_once(s, |earlier_attempts| earlier_attempts.iter().all(is_host_fault));
    assert!(fs::read_dir(s.path("state/agent/damaged")).into_iter().flatten().next().is_none());
    drop(daemons);
    s.shell(ROOT, &format!("umount --lazy {}", disks.join(" "))).succeeds();
}

fn until_both_are_up(s: &Sandbox) {
    while !s.berth("agents --json").run().stdout().contains(r#""connected": true"#) {}
}

/// Returns the daemons, once every task has started. At each kill, `disturb` is told whether many
/// tasks have yet to start, and must call the function that kills and restarts a daemon.
fn soak(
    s: &Sandbox,
    spawn: impl Fn(usize) -> Daemon,
    mut disturb: impl FnMut(bool, &mut dyn FnMut()),
) -> [Daemon; 2] {
    let tasks = task_count();
    let mut daemons = [spawn(MASTER).ready("master listening"), spawn(AGENT)];
    daemons[MASTER].until("agent node1 registered");
    s.make_gate("starts");
    // Each task writes a line to the FIFO when it starts. A child reads it for the test, because
    // the harness can kill a child if the test hangs.
    let mut starts = s.shell(ROOT, "exec cat <>starts").start();
    thread::scope(|scope| {
        scope.spawn(|| (1..=tasks / TASKS_IN_JOB).for_each(|job| submit(s, job)));
        let mut random = fastrand::Rng::with_seed(1);
        let mut kill_points: Vec<u64> = (0..tasks / 10).map(|_| random.u64(..tasks)).collect();
        kill_points.sort();
        for count in 0..tasks {
            starts.line();
            for _ in kill_points.iter().filter(|moment| **moment == count) {
                disturb(count + 20 < tasks, &mut || {
                    let which = random.usize(..2);
                    assert!(daemons[which].process.is_alive(), "a daemon died by itself");
                    daemons[which].kill();
                    daemons[which] = spawn(which);
                });
            }
        }
        starts.process.kill();
        for daemon in &mut daemons {
            daemon.kill();
        }
        [s.master(""), s.agent("")]
    })
}

fn submit(s: &Sandbox, job: u64) {
    let submit = || s.job(ANA, &format!("submit --gpus 1 --tasks {TASKS_IN_JOB}"), SCRIPT).run();
    let is_passing = |error: &str| error.contains("no master answers") || error.contains("is full");
    let answered = std::iter::repeat_with(submit).find(|ran| !is_passing(&ran.stderr)).unwrap();
    assert_eq!(answered.exits(0, "").stdout(), format!("{job}\n"));
}

/// `are_acceptable` is given the last event of each of a task's attempts before the one that ran.
fn assert_each_task_ran_once(s: &Sandbox, are_acceptable: impl Fn(&[Value]) -> bool) {
    for job in 1..=task_count() / TASKS_IN_JOB {
        s.wait(&format!("{job} --state FAILED"));
        for (index, task) in (0..).zip(s.show(job)["tasks"].as_array().unwrap()) {
            let code = (job + index) % 5;
            let end = if code == 0 { "TASK_FINISHED" } else { "TASK_FAILED" };
            let history = task["history"].as_array().unwrap();
            let mut attempts: Vec<&[Value]> =
                history.chunk_by(|a, b| a["attempt"] == b["attempt"]).collect();
            let last = serde_json::json!({"history": attempts.pop()});
            assert_eq!(
                (states(&last), &task["exit_code"]),
                (format!("{STATES_UP_TO_RUNNING} {end}"), &code.into()),
                "{task}"
            );
            let ends: Vec<Value> = attempts.iter().map(|a| a.last().unwrap().clone()).collect();
            assert!(are_acceptable(&ends), "{task}");
        }
    }
    let ran = s.read("ran");
    assert_eq!(
        [ran.lines().count(), ran.lines().collect::<BTreeSet<_>>().len()],
        [task_count() as usize; 2]
    );
}
