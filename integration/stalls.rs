//! A file operation or a user lookup that hangs stops neither heartbeats nor kills.

use std::{
    fs::{self, File},
    path::Path,
};

use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::{
    recovery::STATES_UP_TO_RUNNING,
    support::{ANA, CommandExt, ROOT, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_StuckLaunchesStopNoHeartbeatAndOneThatIsKilledNeverRuns,
    ROOT_CGROUPS_AStuckReadOfAJournalStopsNoHeartbeatOrKill,
    ROOT_CGROUPS_AStuckUserLookupTimesOutAndStopsNoHeartbeatOrKill,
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
        s.make_gate("passwd");
        let fifo = s.path("passwd");
        mount(Some(&fifo), PASSWD, None::<&Path>, MsFlags::MS_BIND, None::<&Path>).unwrap();
        Self(s)
    }
}

impl Drop for StuckPasswd<'_> {
    fn drop(&mut self) {
        umount2(PASSWD, MntFlags::MNT_DETACH).unwrap();
        // This lets the readers go on. Opened for reading too, a FIFO does not wait for one.
        File::options().read(true).write(true).open(self.0.path("passwd")).unwrap();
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
