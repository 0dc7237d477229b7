//! A current agent adopts the executors that a released agent has started.

use serde_json::json;

use super::{
    binary::{
        Binary, Version,
        Version::{Current, Released},
    },
    json,
};
use crate::support::{ANA, CommandExt, GPUS, Network, Sandbox, Terminal, states};

crate::tests![
    ROOT_CGROUPS_NETNS_RELEASE_ReleasedExecutorsAreAdoptedUnderACurrentMaster,
    ROOT_CGROUPS_NETNS_RELEASE_ReleasedExecutorsAreAdoptedUnderAReleasedMaster,
];

fn ROOT_CGROUPS_NETNS_RELEASE_ReleasedExecutorsAreAdoptedUnderACurrentMaster(s: &Sandbox) {
    check_adoption(s, Current);
}

fn ROOT_CGROUPS_NETNS_RELEASE_ReleasedExecutorsAreAdoptedUnderAReleasedMaster(s: &Sandbox) {
    check_adoption(s, Released);
}

fn check_adoption(s: &Sandbox, master: Version) {
    let _network = Network::new(s, 1);
    let _master = Binary::new(s, master).master();
    let released_agent = Binary::new(s, Released).local_agent("");

    // Job 1 ends while no agent runs, job 2 ends afterwards, and job 3 is killed.
    s.make_gate("gate");
    s.submit("--gpus 1", "echo before; read x <gate; echo unattended; exit 42");
    s.wait("1 --state RUNNING");
    let first_executor = s.executors().pop().unwrap();
    let echo_input = "echo ready; while read line; do echo $line; done; exit 43";
    let mut attached = s.job(ANA, "run --gpus 1", echo_input).start();
    assert_eq!(attached.line(), "ready");
    attached.send("to the released agent");
    assert_eq!(attached.line(), "to the released agent");
    let until_killed = "trap 'echo terminated; exit 44' TERM; echo started; sleep 600 & wait";
    s.job(ANA, "submit --gpus 1 --env OWN=task", until_killed).succeeds();
    s.berth("logs -f 3").start().until_line("started");
    s.wait("3 --state RUNNING");

    drop(released_agent);
    s.open_gate("gate");
    assert!(first_executor.exits());
    attached.send("to no agent");
    let _agent = s.agent("");

    s.wait("1 --state FAILED");
    assert_ended(s, 1, "TASK_FAILED", 42);
    assert_eq!(s.berth("logs 1").succeeds(), "before\nunattended\n");

    // The adopted tasks run on in the release's executors, and keep their GPUs.
    let programs: Vec<_> = s
        .executors()
        .iter()
        .map(|executor| std::fs::read_link(format!("/proc/{}/exe", executor.pid)).unwrap())
        .collect();
    assert_eq!(programs, [s.path("released/berth"), s.path("released/berth")]);
    let free = s.job(ANA, "run --gpus 2", "echo $BERTH_GPUS").succeeds();
    assert_eq!(free, format!("{},{}\n", GPUS[0].1, GPUS[3].1));

    assert_eq!(attached.line(), "to no agent");
    attached.send("to the current agent");
    assert_eq!(attached.finish().exits(43, "").stdout(), "to the current agent\n");
    assert_ended(s, 2, "TASK_FAILED", 43);

    let mut logs = s.berth("logs -f 3").start();
    assert_eq!(logs.line(), "started");
    let exec = s.job(ANA, "exec 3", "echo $OWN $(cat); exit 9").given(b"input".into());
    assert_eq!(exec.exits(9, "").stdout(), "task input\n");
    let mut terminal = Terminal::run(s.job(ANA, "exec -it 3", "stty size; exit 5"));
    terminal.sees("30 100\r\n");
    assert_eq!(terminal.ends_restored(), Some(5));
    s.berth("kill 3").succeeds();
    assert_eq!(logs.finish().exits(0, "").stdout(), "terminated\n");
    s.wait("3 --state KILLED");
    assert_ended(s, 3, "TASK_KILLING TASK_KILLED", 44);
}

/// The job's task ran once, then went through `last_states`, and has that exit code.
#[track_caller]
fn assert_ended(s: &Sandbox, job: u64, last_states: &str, exit_code: i32) {
    let task = &s.show(job)["tasks"][0];
    let until_running = "TASK_PENDING TASK_STAGING TASK_STARTING TASK_RUNNING";
    assert_eq!(states(task), format!("{until_running} {last_states}"));
    json::assert_compatible("the task", task, &json!({"attempt": 1, "exit_code": exit_code}));
}
