//! A broken host fails no job that another host could run.

use std::fs;

use serde_json::{Value, json};

use crate::support::{ANA, BEN, CommandExt, Daemon, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_AHostWithAFullDiskFailsNoJobAndReturnsByItself,
    ROOT_CGROUPS_AJobWaitsForItsOnlyHostToBeMendedAndKeepsItsInput,
    ROOT_CGROUPS_AHostWhoseCgroupWasRemovedMendsItself,
    ROOT_CGROUPS_AnAgentThatIsShortOfDescriptorsFailsNoTask,
    ROOT_CGROUPS_TasksAvoidAHostThatLacksTheirDirectory,
    ROOT_CGROUPS_AMistypedCommandFailsAfterThreeHostsAndClosesNone,
    ROOT_CGROUPS_ARetryPrefersAnotherHost,
    ROOT_CGROUPS_ExcludedAgentsAreNotUsed,
];

/// Of two idle agents that are alike, the one whose name sorts first gets a task.
fn agent(s: &Sandbox, name: &str) -> Daemon {
    s.agent(&agent_flags(name))
}

fn agent_flags(name: &str) -> String {
    format!("--name {name} --state-dir {name} --simulate-gpus 0 --resources cpus:4")
}

fn fill(s: &Sandbox, disk: &str) {
    s.shell(ROOT, &format!("cat /dev/zero >{disk}/filler")).fails(1, "No space left");
}

/// The reason of each event of the job's tasks that has one.
fn reasons(job: &Value) -> Vec<&str> {
    let tasks = job["tasks"].as_array().unwrap().iter();
    let events = tasks.flat_map(|task| task["history"].as_array().unwrap());
    events.filter_map(|event| event["reason"].as_str()).collect()
}

fn ROOT_CGROUPS_AHostWithAFullDiskFailsNoJobAndReturnsByItself(s: &Sandbox) {
    let _master = s.master("");
    s.mount_tmpfs("bad", "size=8m,mode=755");
    let _agents = [agent(s, "bad"), agent(s, "good")];
    fill(s, "bad");
    let jobs: Vec<u64> = (0..40).map(|_| s.submit("--no-requeue", "true")).collect();
    for job in jobs {
        s.wait(&job.to_string());
        assert_eq!(s.show(job)["tasks"][0]["agent"], "good");
    }
    assert_eq!(reasons(&s.show(1)), ["HOST_FAULT"]);
    let is_full = |agents: &Value| agents[0]["message"].as_str().unwrap().contains("is full");
    assert_eq!(s.until("agents", is_full)[0]["host_fault"], true);
    assert!(s.berth("agents").succeeds().contains("ACTIVE (host fault)"));

    fs::remove_file(s.path("bad/filler")).unwrap();
    s.berth("run --on bad -- true").succeeds();
    let mended = &s.berth("agents --json").json()[0];
    assert_eq!((&mended["host_fault"], &mended["message"]), (&json!(false), &json!(null)));
}

fn ROOT_CGROUPS_AJobWaitsForItsOnlyHostToBeMendedAndKeepsItsInput(s: &Sandbox) {
    fs::create_dir(s.path("scratch")).unwrap();
    let _up = s.up("--scratch-dir scratch");
    fs::remove_dir(s.path("scratch")).unwrap();
    // `run --local` has nobody to wait for.
    let local = s.host_flags("--simulate-gpus 0 --scratch-dir /proc");
    s.berth(&format!("run --local {local} -- true")).fails(125, "cannot make /proc/berth-task-");

    let mut run = s.berth_as(ANA, "run -- cat").start();
    run.send("kept");
    let says_why = |jobs: &Value| {
        let message = jobs[0]["message"].as_str().unwrap_or_default();
        message.contains("on node1, cannot make a temporary folder")
    };
    s.until("ps", says_why);
    fs::create_dir(s.path("scratch")).unwrap();
    assert_eq!(run.finish().exits(0, "HOST_FAULT").stdout(), "kept\n");
}

fn ROOT_CGROUPS_AHostWhoseCgroupWasRemovedMendsItself(s: &Sandbox) {
    let _up = s.up("");
    for cgroup in s.cgroups.descendants() {
        if cgroup.file_name().unwrap().to_str().unwrap().starts_with("berth-") {
            fs::remove_dir(cgroup).unwrap();
        }
    }
    s.berth("run --gpus 1 --mem 64M -- true").fails(0, "HOST_FAULT");
}

fn ROOT_CGROUPS_AnAgentThatIsShortOfDescriptorsFailsNoTask(s: &Sandbox) {
    let _master = s.master("");
    let flags = s.host_flags("--state-dir state --simulate-gpus 0 --resources cpus:64");
    let start = format!("ulimit -n 128; exec berth agent --master master.sock {flags}");
    let _agent = Daemon::spawn(&mut s.shell(ROOT, &start)).ready("registered with the master");
    let mut lock = s.shell(ROOT, "flock lock sh -c 'echo held; cat'").start();
    assert_eq!(lock.line(), "held");
    let job = s.submit("--tasks 60", "flock -s lock true");
    let says_why = |agents: &Value| {
        agents[0]["message"].as_str().is_some_and(|text| text.contains("limit of 128 open files"))
    };
    s.until("agents", says_why);
    lock.finish();
    s.wait(&job.to_string());
}

fn ROOT_CGROUPS_TasksAvoidAHostThatLacksTheirDirectory(s: &Sandbox) {
    let _master = s.master("");
    fs::create_dir_all(s.path("nfs/work")).unwrap();
    let flags = s.host_flags(&agent_flags("bad"));
    let start = format!("mount -t tmpfs empty nfs; exec berth agent --master master.sock {flags}");
    let mut unshare = s.command(ROOT, "unshare");
    unshare.args(["-m", "sh", "-c", &start]);
    let _agents = [Daemon::spawn(&mut unshare).ready("registered with the"), agent(s, "good")];

    let job = s.submit("--tasks 40 --workdir nfs/work", "true");
    s.wait(&job.to_string());
    // Only the tasks that were placed there before the first had failed.
    assert_eq!(reasons(&s.show(job)), ["LAUNCH_FAILED"; 4]);
    let with_input = s.berth("run --workdir nfs/work -- cat").given(b"kept".into());
    assert_eq!(with_input.exits(0, "to be tried on another host").stdout(), "kept");
    s.berth("run --on bad --workdir nfs/work -- true").fails(125, "on bad, cannot enter the");
    assert_eq!(s.job(ROOT, "run", "echo $BERTH_AGENT").succeeds(), "bad\n");
}

fn ROOT_CGROUPS_AMistypedCommandFailsAfterThreeHostsAndClosesNone(s: &Sandbox) {
    let _master = s.master("");
    let _agents = ["a", "b", "c", "d"].map(|name| agent(s, name));
    s.berth_as(ANA, "run -- pyton").fails(127, "command not found");
    assert_eq!(reasons(&s.show(1)), ["LAUNCH_FAILED"; 3]);
    assert_eq!(s.job(BEN, "run", "echo $BERTH_AGENT").succeeds(), "a\n");
    s.berth("run --on a --output ~/typo.out -- pyton").env("HOME", s.path("home")).fails(127, "");
    assert!(s.read("home/typo.out").starts_with("berth: TASK_FAILED (LAUNCH_FAILED): cannot run"));
}

fn ROOT_CGROUPS_ARetryPrefersAnotherHost(s: &Sandbox) {
    let _master = s.master("");
    let _agents = ["a", "b"].map(|name| agent(s, name));
    let script = "echo $BERTH_AGENT; [ $BERTH_ATTEMPT = 2 ]";
    assert_eq!(s.job(ANA, "run --retries 1", script).succeeds(), "a\nb\n");
    // It does not wait for a host that is full.
    s.submit("--on b --cpus 4", "exec sleep 600");
    assert_eq!(s.job(ANA, "run --retries 1", script).succeeds(), "a\na\n");
    s.berth("kill 2").succeeds();
    s.wait("2 --state KILLED");
}

fn ROOT_CGROUPS_ExcludedAgentsAreNotUsed(s: &Sandbox) {
    let _master = s.master("");
    let _agents = ["a", "b", "c"].map(|name| agent(s, name));
    assert_eq!(s.job(ANA, "run --exclude a,b", "echo $BERTH_AGENT").succeeds(), "c\n");
    s.berth("submit --exclude a,b --nodes 2 -- true").fails(0, "they could hold 1");
    s.berth("submit --exclude a,b,c -- true")
        .fails(0, "leaves out the agents that --exclude names");
    assert_eq!(s.show(3)["exclude"], json!(["a", "b", "c"]));
    s.berth("submit --exclude a --on a -- true").fails(2, "--exclude rules out");
}
