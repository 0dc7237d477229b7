//! Recovery: restarting a daemon never ends a task, starts it twice, or gives its GPU to another.

use rustix::process::Signal;
use serde_json::json;

use crate::{
    fence::{OPEN_EACH_GPU, access_with},
    support::{ANA, CommandExt, Daemon, GPUS, Process, ROOT, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_ALongTaskKeepsItsPidGpuAndFenceAcrossRestarts both,
    ROOT_CGROUPS_ATaskThatEndsWhileTheDaemonsAreDownReportsItsExitCode,
    ROOT_CGROUPS_LogsAndEventsResumeAfterARestartWithNoGapOrRepeat,
    ROOT_CGROUPS_AContainerDiesWithItsExecutor both,
    ROOT_CGROUPS_ASpawnerThatDiesIsReplacedAndEndsNoTask,
    ROOT_CGROUPS_LaunchesThatDieWithTheirSpawnerRunOnce,
    ROOT_CGROUPS_AfterARebootTasksAreGoneAndRequeued,
    ROOT_CGROUPS_AnOldExecutorServesANewAgentOnceItsBinaryIsDeleted,
    ROOT_CGROUPS_AContainerWithNoRecordIsRemoved,
];

/// The history of a task that has started with no mishap.
pub const STATES_UP_TO_RUNNING: &str = "TASK_PENDING TASK_STAGING TASK_STARTING TASK_RUNNING";

fn ROOT_CGROUPS_ALongTaskKeepsItsPidGpuAndFenceAcrossRestarts(s: &Sandbox) {
    let mut master = s.master("");
    let mut agent = s.agent("");
    s.make_gate("gate");
    s.make_gate("done");
    // In each round it writes while a daemon is away, and reads what was sent meanwhile.
    let round =
        format!("read x <gate; seq 20000; {OPEN_EACH_GPU}; read x <done; read line; echo $line");
    s.write("task.sh", &format!("echo ready; for round in 1 2 3 4; do {round}; done; exit 3"));
    let mut run = s.berth_as(ANA, "run --gpus 1 -- sh task.sh").start();
    assert_eq!(run.line(), "ready");
    let task = s.processes("sh task.sh").pop().unwrap();
    let waiting = s.submit("--gpus 4", "true");

    for round in 0..4 {
        let mut work_unattended = || {
            run.send(&format!("round {round}"));
            s.open_gate("gate");
            s.open_gate("done");
        };
        let daemon = if round % 2 == 0 { &mut agent } else { &mut master };
        let is_crash = round < 2;
        daemon.process.signal(if is_crash { Signal::KILL } else { Signal::TERM });
        assert_eq!(daemon.wait().success(), !is_crash);
        work_unattended();
        *daemon =
            if round % 2 == 0 { s.agent("") } else { s.master("").ready("agent node1 registered") };

        if round < 3 {
            assert!(task.is_alive());
            let gpu = &s.berth("gpus --json").json()[0];
            assert_eq!((&gpu["state"], &gpu["task"]), (&json!("GRANTED"), &json!("1.0")));
            assert_eq!(s.show(waiting)["tasks"][0]["state"], "TASK_PENDING");
        }
        for n in 1..=20000 {
            assert_eq!(run.line(), n.to_string());
        }
        assert_eq!(run.line(), access_with(&[GPUS[0].1]));
        assert_eq!(run.line(), format!("round {round}"));
    }
    assert_eq!(run.finish().exits(3, "").stdout(), "");
    assert_eq!(states(&s.show(1)["tasks"][0]), format!("{STATES_UP_TO_RUNNING} TASK_FAILED"));
    s.wait("2");
}

fn ROOT_CGROUPS_ATaskThatEndsWhileTheDaemonsAreDownReportsItsExitCode(s: &Sandbox) {
    let up = s.up("");
    s.make_gate("gate");
    s.submit("--gpus 4", "read x <gate; echo last words; exit 42");
    s.submit("--gpus 1", "true");
    s.wait("1 --state RUNNING");
    let executor = s.executors().pop().unwrap();
    up.crash();
    s.open_gate("gate");
    assert!(executor.exits());

    let _up = s.up("");
    s.wait("2");
    let task = &s.show(1)["tasks"][0];
    assert_eq!(
        (states(task), &task["exit_code"]),
        (format!("{STATES_UP_TO_RUNNING} TASK_FAILED"), &json!(42))
    );
    assert_eq!(s.berth("logs 1").succeeds(), "last words\n");
}

fn ROOT_CGROUPS_LogsAndEventsResumeAfterARestartWithNoGapOrRepeat(s: &Sandbox) {
    let master = s.master("");
    let _agent = s.agent("");
    s.make_gate("gate");
    s.submit("", "printf 'old\\nolder\\n' >&2; echo before; read x <gate; echo after");
    let mut whole = s.berth("logs -f 1").start();
    assert_eq!(whole.line(), "before");
    let mut logs = s.berth("logs -f --tail 1 1").start();
    let mut events = s.berth("events --follow --json").start();
    assert_eq!(logs.line(), "before");
    let mut seen = vec![events.line()];
    let mut wait =
        Daemon::spawn(s.berth("wait 1").env("BERTH_LOG", "debug")).ready("following events");
    master.crash();
    s.open_gate("gate");

    let _master = s.master("");
    assert!(wait.wait().success());
    for (follower, old_lines) in [(whole, 2), (logs, 1)] {
        let ran = follower.finish().exits(0, "");
        assert_eq!(
            (ran.stdout().as_str(), ran.stderr.matches("old").count()),
            ("after\n", old_lines)
        );
    }
    let stored = s.berth("events --json").succeeds();
    while seen.len() < stored.lines().count() {
        seen.push(events.line());
    }
    assert_eq!(seen.join("\n") + "\n", stored);
    events.process.kill();
}

fn ROOT_CGROUPS_AContainerDiesWithItsExecutor(s: &Sandbox) {
    let _master = s.master("");
    let mut agent = s.agent("");
    let script = "echo attempt $BERTH_ATTEMPT; [ $BERTH_ATTEMPT = 3 ] || exec setsid -w sleep 602";
    let mut run =
        s.job(ANA, "run --gpus 4 --retries 2", &format!("trap '' TERM; {script}")).start();
    for (attempt, agent_sees_it) in [(1, true), (2, false)] {
        assert_eq!(run.line(), format!("attempt {attempt}"));
        let init =
            s.cgroups.processes().into_iter().find(|process| process.name() == "init").unwrap();
        if !agent_sees_it {
            agent.kill();
        }
        for executor in s.executors() {
            executor.kill();
        }
        assert!(init.exits());
        if !agent_sees_it {
            assert!(s.processes("sleep 602").is_empty());
            agent = s.agent("");
        }
    }
    assert_eq!(run.finish().exits(0, "(EXECUTOR_LOST)").stdout(), "attempt 3\n");
    assert_eq!(s.berth("logs 1").succeeds(), "attempt 1\nattempt 2\nattempt 3\n");
    assert_eq!(s.berth("logs --attempt 2 1.0").succeeds(), "attempt 2\n");
}

fn ROOT_CGROUPS_ASpawnerThatDiesIsReplacedAndEndsNoTask(s: &Sandbox) {
    let _up = s.up("");
    let mut run = s.job(ANA, "run --gpus 1", "echo ready; read line; echo $line").start();
    assert_eq!(run.line(), "ready");
    for signal in [Signal::TERM, Signal::KILL] {
        let spawner = find_spawner(s);
        spawner.signal(signal);
        assert!(spawner.exits());
        for executor in s.executors() {
            executor.signal(Signal::TERM);
        }
        s.berth("run --gpus 1 -- true").succeeds();
    }
    find_spawner(s).signal(Signal::STOP);
    s.berth("run --gpus 1 -- true").succeeds();
    run.send("still here");
    assert_eq!(run.finish().exits(0, "").stdout(), "still here\n");
    // The agent must still be able to stop.
    find_spawner(s).signal(Signal::STOP);
}

fn ROOT_CGROUPS_LaunchesThatDieWithTheirSpawnerRunOnce(s: &Sandbox) {
    let mut up = s.up("");
    s.berth("run -- true").succeeds();
    // The agent would undo a SIGSTOP with SIGCONT, so the test stops the spawner with ptrace.
    let spawner = find_spawner(s);
    let pid = nix::unistd::Pid::from_raw(spawner.pid);
    nix::sys::ptrace::attach(pid).unwrap();
    nix::sys::wait::waitpid(pid, None).unwrap();
    s.submit("--gpus 2 --tasks 2", "echo $BERTH_TASK >>ran");
    up.until("starting task=2.1");
    spawner.kill();
    nix::sys::wait::waitpid(pid, None).unwrap();

    s.wait("2");
    assert_eq!(s.read("ran").lines().count(), 2);
    assert_eq!(states(&s.show(2)["tasks"][1]), format!("{STATES_UP_TO_RUNNING} TASK_FINISHED"));
}

fn find_spawner(s: &Sandbox) -> Process {
    let mut spawners = s.cgroups.processes();
    spawners.retain(|process| process.name() == "berth-spawner");
    assert_eq!(spawners.len(), 1);
    spawners.remove(0)
}

fn ROOT_CGROUPS_AfterARebootTasksAreGoneAndRequeued(s: &Sandbox) {
    let _master = s.master("");
    let agent = s.agent("");
    let script = "echo attempt $BERTH_ATTEMPT; [ $BERTH_ATTEMPT = 2 ] || sleep 600";
    let mut runs = ["", "--no-requeue"].map(|flag| {
        let mut run = s.job(ANA, &format!("run --gpus 2 {flag}"), script).start();
        run.line();
        run
    });
    agent.crash();
    for executor in s.executors() {
        executor.kill();
    }
    // After a power cut, files that were not synced may hold anything, and /run is empty.
    s.shell(ROOT, "for file in state/agent/live/*/*.json*; do echo garbage >$file; done")
        .succeeds();
    for claim in s.claims() {
        std::fs::remove_file(claim).unwrap();
    }
    s.set_boot_id("after-the-reboot");

    let _agent = s.agent("");
    assert_eq!(runs[0].line(), "attempt 2");
    let [requeued, given_up] = runs;
    requeued.finish().exits(0, "TASK_GONE (AGENT_REBOOTED)");
    given_up.finish().exits(125, "TASK_GONE (AGENT_REBOOTED)");
    assert_eq!(
        states(&s.show(1)["tasks"][0]),
        format!("{STATES_UP_TO_RUNNING} TASK_GONE {STATES_UP_TO_RUNNING} TASK_FINISHED")
    );
    assert_eq!(states(&s.show(2)), "ACCEPTED RUNNING FAILING FAILED");
}

fn ROOT_CGROUPS_AnOldExecutorServesANewAgentOnceItsBinaryIsDeleted(s: &Sandbox) {
    let _master = s.master("");
    // Through `cp`, so that no child of this process can still have the file open for writing.
    s.shell(ROOT, "cp $(command -v berth) old-berth").succeeds();
    let mut old = s.command(ROOT, s.path("old-berth"));
    let old =
        Daemon::spawn(old.args(s.agent_command("").get_args())).ready("registered with the master");
    std::fs::remove_file(s.path("old-berth")).unwrap();
    let mut run = s
        .job(ANA, "run --gpus 1", "echo ready; while read line; do echo $line; done; sleep 600")
        .start();
    assert_eq!(run.line(), "ready");
    drop(old);

    let _new = s.agent("");
    let program = std::fs::read_link(format!("/proc/{}/exe", s.executors()[0].pid)).unwrap();
    assert!(program.ends_with("old-berth (deleted)"), "{program:?}");
    run.send("still here");
    assert_eq!(run.line(), "still here");
    s.berth("kill 1").succeeds();
    run.finish().exits(143, "KILLED_BY_USER");
}

fn ROOT_CGROUPS_AContainerWithNoRecordIsRemoved(s: &Sandbox) {
    let _master = s.master("");
    let agent = s.agent("");
    let mut run = s.job(ROOT, "run --gpus 4", "echo ready; exec sleep 603").start();
    run.line();
    let sleeper = s.processes("sleep 603").pop().unwrap();
    agent.crash();
    std::fs::remove_dir_all(s.live_attempt()).unwrap();

    let _agent = s.agent("");
    assert!(sleeper.exits());
    run.finish().exits(125, "(EXECUTOR_LOST)");
    s.berth("run --gpus 4 -- true").succeeds();
}
