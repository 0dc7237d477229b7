//! A step of the master's wall clock stops no timer, distorts no duration and deletes no history.

use jiff::Timestamp;

use crate::support::{ANA, CommandExt, Daemon, Sandbox};

crate::tests![
    ROOT_CGROUPS_FAKETIME_AfterTheClockGoesBackTimersFireAndJobsTakeTime,
    ROOT_CGROUPS_FAKETIME_AClockThatIsBrieflyAheadDeletesNothing,
];

fn master(s: &Sandbox) -> Daemon {
    Daemon::spawn(&mut s.with_own_clock(s.master_command(""))).ready("master listening")
}

/// The pause before a retry ends at one of the master's ticks, at which it also removes old jobs.
fn run_job_with_retry(s: &Sandbox) {
    s.job(ANA, "run --retries 1", "[ $BERTH_ATTEMPT = 2 ]").succeeds();
}

fn ROOT_CGROUPS_FAKETIME_AfterTheClockGoesBackTimersFireAndJobsTakeTime(s: &Sandbox) {
    let _master = master(s);
    let _agent = s.agent("");
    let mut across = s.job(ANA, "run --gpus 1", "echo up; cat").start();
    assert_eq!(across.line(), "up");
    s.set_clock("-1h");
    run_job_with_retry(s);
    s.berth("run --gang hard --tasks 2 --gpus 2 --gang-timeout 1s -- true")
        .fails(125, "GANG_TIMEOUT");
    across.finish().exits(0, "");

    for id in [1, 2] {
        let job = s.show(id);
        let time = |field: &str| job[field].as_str().unwrap().parse::<Timestamp>().unwrap();
        let seconds = time("ended").duration_since(time("started")).as_secs_f64();
        assert!((0.9..1000.0).contains(&seconds), "{job}");
    }
    let hours = s.berth("usage --json").json()[0]["granted_gpu_hours"].as_f64().unwrap();
    assert!(hours > 0.0 && hours < 0.5, "{hours}");
}

fn ROOT_CGROUPS_FAKETIME_AClockThatIsBrieflyAheadDeletesNothing(s: &Sandbox) {
    let first = master(s);
    let _agent = s.agent("");
    s.berth("run -- true").succeeds();
    s.set_clock("+2y");
    run_job_with_retry(s);
    s.set_clock("+0");
    s.berth("run -- true").succeeds();

    drop(first);
    s.set_clock("+2y");
    let second = master(s);
    run_job_with_retry(s);
    // By now the newest records seem to confirm the wrong time.
    drop(second);
    let _third = master(s);
    run_job_with_retry(s);
    assert_eq!(s.berth("ps --all --json").json().as_array().unwrap().len(), 5);
}
