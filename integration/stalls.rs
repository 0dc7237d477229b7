//! A file operation or a user lookup that hangs stops neither heartbeats nor kills, and nothing waits
//! for ever or in silence.

use std::{
    fs::{self, File},
    path::Path,
};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::process::Signal;

use crate::{
    recovery::STATES_UP_TO_RUNNING,
    support::{ANA, CommandExt, Daemon, Network, ROOT, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_StuckLaunchesStopNoHeartbeatAndOneThatIsKilledNeverRuns,
    ROOT_CGROUPS_AStuckReadOfAJournalStopsNoHeartbeatOrKill,
    ROOT_CGROUPS_AStuckUserLookupTimesOutAndStopsNoHeartbeatOrKill,
    ROOT_CGROUPS_FUSE_ALaunchOnADeadMountSaysSoAndHasADeadline,
    ROOT_CGROUPS_FUSE_AnExecOnADeadMountLeavesItsTaskAlone,
    ROOT_CGROUPS_ATaskThatItsReaderHoldsBackSaysSo,
    ROOT_CGROUPS_NETNS_ALaunchWhoseUserLookupHangsCanBeKilled,
    ROOT_CGROUPS_LogsWaitsOnlyOnceForAnAbsentAgent,
];

/// The grace period of the bystander is longer, so an agent that stalled would become unreachable.
const AGENT_TIMEOUT: &str = "--agent-timeout 3s";

/// Starts job 1, which has nothing to do with the stall. It ignores SIGTERM, so a kill takes its
/// whole grace period.
fn start_bystander(s: &Sandbox) {
    s.make_gate("trapped");
    s.submit("--grace 4s", "trap '' TERM; echo >trapped; exec sleep 600");
    s.shell(ROOT, "cat trapped").succeeds();
    s.wait("1 --state RUNNING");
}

/// Shows that a kill and a teardown work, and that heartbeats go on meanwhile: without them the
/// history would have TASK_UNREACHABLE.
fn kill_bystander(s: &Sandbox) {
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
    assert_eq!(
        states(&s.show(1)["tasks"][0]),
        format!("{STATES_UP_TO_RUNNING} TASK_KILLING TASK_KILLED")
    );
}

fn ROOT_CGROUPS_StuckLaunchesStopNoHeartbeatAndOneThatIsKilledNeverRuns(s: &Sandbox) {
    let _master = s.master(AGENT_TIMEOUT);
    let _agent = s.agent("--simulate-gpus 8");
    start_bystander(s);
    // A launch takes this lock to claim its GPUs. Another process holds it, since a descriptor of
    // ours would be shared with each child that any test is starting.
    let hold_lock = "mkdir state/agent/claims && flock state/agent/claims sh -c 'echo held; cat'";
    let mut lock = s.shell(ROOT, hold_lock).start();
    assert_eq!(lock.line(), "held");
    let killed = s.submit("--gpus 1", "touch ran");
    // More than the agent has threads for launches.
    let delayed = s.submit("--gpus 1 --tasks 7", "true");
    s.berth(&format!("kill {killed}")).succeeds();

    // Orders arrive in sequence, so once this has worked, the agent has had those above too.
    kill_bystander(s);
    assert_eq!(s.show(delayed)["tasks"][0]["state"], "TASK_STAGING");

    lock.finish().exits(0, "");
    s.wait(&delayed.to_string());
    s.wait(&format!("{killed} --state KILLED"));
    assert_eq!(states(&s.show(killed)["tasks"][0]), "TASK_PENDING TASK_STAGING TASK_KILLED");
    assert!(!s.path("ran").exists());
    s.berth("run --gpus 8 -- true").succeeds();
}

fn ROOT_CGROUPS_AStuckReadOfAJournalStopsNoHeartbeatOrKill(s: &Sandbox) {
    let _master = s.master(AGENT_TIMEOUT);
    let _agent = s.agent("");
    start_bystander(s);
    let bystanders_dir = s.live_attempt();
    let bystanders_executor = s.executors().remove(0);
    let stuck = s.submit("--gpus 1", "exec sleep 600");
    s.wait(&format!("{stuck} --state RUNNING"));
    let mut dirs = fs::read_dir(s.path("state/agent/live")).unwrap().map(|dir| dir.unwrap().path());
    let journal = dirs.find(|dir| *dir != bystanders_dir).unwrap().join("updates.jsonl");
    let executor = s.executors().into_iter().find(|other| other.pid != bystanders_executor.pid);

    // The agent reads the journal when the executor dies. Opening a FIFO waits for its other end,
    // so the agent is in that read once the writer has said "open".
    fs::rename(&journal, s.path("journal")).unwrap();
    s.make_gate(journal.to_str().unwrap());
    let write_slowly = format!("exec 3>{}; echo open; cat >&3", journal.display());
    let mut writer = s.shell(ROOT, &write_slowly).start();
    executor.unwrap().kill();
    assert_eq!(writer.line(), "open");

    kill_bystander(s);
    s.berth("run --gpus 1 -- true").succeeds();
    assert_eq!(s.show(stuck)["state"], "RUNNING");

    fs::rename(s.path("journal"), &journal).unwrap();
    writer.finish().exits(0, "");
    s.wait(&format!("{stuck} --state FAILED"));
    assert_eq!(s.show(stuck)["reason"], "EXECUTOR_LOST");
}

/// While this lives, `/etc/passwd` is a FIFO in the test's mount namespace, so every lookup of a
/// user waits in `open`.
struct StuckPasswd<'a>(&'a Sandbox);

const PASSWD: &str = "/etc/passwd";

impl<'a> StuckPasswd<'a> {
    fn new(s: &'a Sandbox) -> Self {
        s.make_gate("stuck");
        let fifo = s.path("stuck");
        mount(Some(&fifo), PASSWD, None::<&Path>, MsFlags::MS_BIND, None::<&Path>).unwrap();
        Self(s)
    }
}

impl Drop for StuckPasswd<'_> {
    fn drop(&mut self) {
        umount2(PASSWD, MntFlags::MNT_DETACH).unwrap();
        // This lets the readers go on. Opened for reading too, a FIFO does not wait for one.
        File::options().read(true).write(true).open(self.0.path("stuck")).unwrap();
    }
}

fn ROOT_CGROUPS_AStuckUserLookupTimesOutAndStopsNoHeartbeatOrKill(s: &Sandbox) {
    let _master = s.master(AGENT_TIMEOUT);
    let _agent = s.agent("--sample-interval 100ms");
    start_bystander(s);
    let outsider = s.command(ANA, "cat").start();
    let stuck = StuckPasswd::new(s);

    // The agent looks up the owner of a process on a GPU, and gives the uid until it has the name.
    let pid = outsider.process.pid;
    s.tell_driver(0, "pids", &format!("{pid} 900"));
    let expected = format!("used by pid {pid} of {ANA}, outside Berth");
    s.until("gpus", |gpus| gpus[0]["message"] == expected);
    // The master looks up whoever submits a job.
    let submit = s.job(ANA, "submit", "true").start();
    kill_bystander(s);
    submit.finish().exits(1, &format!("could not look up user {ANA} within 5s"));

    drop(stuck);
    s.job(ANA, "run", "true").succeeds();
    outsider.finish();
}

fn ROOT_CGROUPS_FUSE_ALaunchOnADeadMountSaysSoAndHasADeadline(s: &Sandbox) {
    let server = s.dead_mount();
    let _master = s.master("");
    let agent = s.agent("");
    let job = s.submit("--gpus 4 --workdir dead/work", "true");
    s.until("ps", |jobs| jobs[0]["message"] == "task 1.0: waiting for its working directory");
    s.berth(&format!("kill {job}")).succeeds();
    s.wait(&format!("{job} --state KILLED"));

    drop(agent);
    let _agent = s.agent("--launch-timeout 3s");
    s.berth("run --gpus 4 -- dead/program").fails(125, "has waited 3s for its program");
    s.berth("run --gpus 4 -- true").succeeds();
    // The client searches its own PATH for the program, and must not hang there.
    s.berth("run --env PATH=/usr/bin -- true").env("PATH", s.path("dead/bin")).succeeds();
    server.finish();
}

fn ROOT_CGROUPS_FUSE_AnExecOnADeadMountLeavesItsTaskAlone(s: &Sandbox) {
    let server = s.dead_mount();
    let _up = s.up("");
    let mut task =
        s.job(ANA, "run --grace 10m", "trap 'exit 7' TERM; echo up; sleep 600 & wait").start();
    assert_eq!(task.line(), "up");
    let stuck = s.berth_as(ANA, "exec 1 -- dead/program").start();
    let is_in_fuse = |pid: i32| {
        fs::read_to_string(format!("/proc/{pid}/wchan")).is_ok_and(|place| place.contains("fuse"))
    };
    s.until("ps", |_| s.cgroups.processes().iter().any(|process| is_in_fuse(process.pid)));

    assert_eq!(s.berth_as(ANA, "exec 1 -- echo other").succeeds(), "other\n");
    s.berth("kill 1").succeeds();
    task.finish().exits(7, "");
    stuck.finish();
    server.finish();
}

fn ROOT_CGROUPS_ATaskThatItsReaderHoldsBackSaysSo(s: &Sandbox) {
    let _up = s.up("--max-output 1M --sample-interval 100ms");
    let mut run =
        s.job(ANA, "run", "echo up; read go; head -c 100M /dev/zero; exec sleep 600").start();
    assert_eq!(run.line(), "up");
    run.send("go");
    let is_blocked = |job: &serde_json::Value| {
        job["tasks"][0]["message"].as_str().is_some_and(|text| text.contains("output is blocked"))
    };
    s.until("show 1", is_blocked);
    run.process.signal(Signal::TERM);
    run.finish();
}

fn ROOT_CGROUPS_NETNS_ALaunchWhoseUserLookupHangsCanBeKilled(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _master = s.master("--listen 10.0.0.1:7070");
    let mut join = s.remote_agent("far", "10.0.0.1:7070", &format!("--join {}", s.token("")));
    let _agent = Daemon::spawn(&mut join).ready("registered with the master");
    s.berth("agents drain far").succeeds();
    let [killed, kept] = [(); 2].map(|()| s.submit("", "true"));

    let stuck = StuckPasswd::new(s);
    s.berth("agents resume far").succeeds();
    s.berth(&format!("kill {killed}")).succeeds();
    s.wait(&format!("{killed} --state KILLED"));
    s.until("agents", |agents| agents[0]["host_fault"] == true);
    drop(stuck);
    s.wait(&kept.to_string());
}

fn ROOT_CGROUPS_LogsWaitsOnlyOnceForAnAbsentAgent(s: &Sandbox) {
    let _master = s.master("");
    let agent = s.agent("");
    s.berth("run --tasks 60 -- true").succeeds();
    drop(agent);
    // A wait for each task would outlast the test.
    let missing = s.berth("logs 1").fails(1, "is not connected").stderr;
    assert_eq!(missing.matches("is missing").count(), 60);
}
