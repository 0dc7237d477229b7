//! GPU health: a GPU that another process uses, or that has a fault, is not granted. An XID is the
//! number of an error that NVIDIA's driver reports.

use std::path::PathBuf;

use nix::mount::{MntFlags, umount2};
use serde_json::{Value, json};

use crate::support::{ANA, CommandExt, GPUS, ROOT, Sandbox, states};

crate::tests![
    ROOT_CGROUPS_AGpuIsBusyWhileAProcessOutsideBerthUsesIt,
    ROOT_CGROUPS_ALeftoverProcessIsSeenAtTheLaunchAndADisplayServerIsNot,
    ROOT_CGROUPS_AnApplicationsXidIsNotedOnItsTask,
    ROOT_CGROUPS_AMinorXidIsNotedOnTheGpu,
    ROOT_CGROUPS_AHardwareXidQuarantinesThatGpuAcrossRestarts,
    ROOT_CGROUPS_AnXidIsAttributedToTheGpuThatItNames,
    ROOT_CGROUPS_TheLongProcessEntriesOfEarly535DriversAreRead,
    ROOT_CGROUPS_HOSTPIDS_GpusBehindNvSwitchesWaitForTheFabricManager,
    ROOT_CGROUPS_TheOperatorCanChangeWhatAnXidMeans,
    ROOT_CGROUPS_AGpuThatIsLostWithoutAnXidLeavesTheOthersServing,
    ROOT_CGROUPS_AFaultThatIsReportedLateStillQuarantines,
    ROOT_CGROUPS_AGpuThatFailsAListingIsAskedAgain,
    ROOT_CGROUPS_AQuarantinedGpuMayMoveOrVanish,
    ROOT_CGROUPS_ATasksOwnProcessesDoNotMakeItsGpuBusyAfterwards,
    ROOT_CGROUPS_JobsWaitForADriverThatComesLate,
    ROOT_CGROUPS_AHungCallStallsNothingElse,
    ROOT_CGROUPS_ADrainedAgentClosesTheDriver,
    ROOT_CGROUPS_MissingUvmNodesAreMade,
    ROOT_CGROUPS_ASlowTeardownHoldsOnlyItsOwnGpus,
];

/// The agent notices a change in the driver within a moment.
pub const FAST_SAMPLING: &str = "--sample-interval 100ms";
/// The agent reads its GPUs only for a launch or after an event.
const NO_SAMPLING: &str = "--sample-interval 1h";
const PRINT_GPUS: &str = "echo $BERTH_GPUS";

/// The states in the output of `berth gpus --json`, separated by spaces.
pub fn gpu_states(gpus: &Value) -> String {
    let states = gpus.as_array().unwrap().iter().map(|gpu| gpu["state"].as_str().unwrap());
    states.collect::<Vec<_>>().join(" ")
}

/// Waits until the GPUs have these states, and returns the output of `berth gpus --json`.
pub fn until_gpu_states(s: &Sandbox, expected: &str) -> Value {
    // An agent whose GPUs have changed registers again, and all of them are BUSY for that moment.
    s.until("gpus", |gpus| {
        gpu_states(gpus) == expected && !gpus.to_string().contains("its agent is away")
    })
}

/// Runs a task with that many GPUs, and returns their UUIDs, separated by commas.
pub fn run_with_gpus(s: &Sandbox, count: usize) -> String {
    s.job(ROOT, &format!("run --gpus {count}"), PRINT_GPUS).succeeds().trim().to_owned()
}

/// The UUIDs of the GPUs with these indexes, separated by commas.
pub fn uuids(indexes: &[usize]) -> String {
    indexes.iter().map(|&index| GPUS[index].1).collect::<Vec<_>>().join(",")
}

/// Makes the stand-in support XID events. Call it before the agent starts.
fn enable_xid_events(s: &Sandbox) {
    for (minor, _) in GPUS {
        s.make_gate(&format!("driver/{minor}.xids"));
    }
}

/// Makes the stand-in report an XID on that GPU. It blocks until the agent is listening.
fn raise_xid(s: &Sandbox, index: usize, xid: u32) {
    let whole_gpu = u32::MAX;
    s.shell(ROOT, &format!("echo {xid} {whole_gpu} >driver/{}.xids", GPUS[index].0)).succeeds();
}

fn ROOT_CGROUPS_AGpuIsBusyWhileAProcessOutsideBerthUsesIt(s: &Sandbox) {
    let _up = s.up(FAST_SAMPLING);
    let outsider = s.command(ANA, "cat").start();
    s.tell_driver(0, "pids", &format!("{} 900", outsider.process.pid));
    let message = &until_gpu_states(s, "BUSY FREE FREE FREE")[0]["message"];
    assert_eq!(*message, format!("used by pid {} of {ANA}, outside Berth", outsider.process.pid));
    assert_eq!(run_with_gpus(s, 3), uuids(&[1, 2, 3]));
    let all = s.submit("--gpus 4", "true");
    assert_eq!(s.show(all)["state"], "ACCEPTED");
    s.tell_driver(0, "pids", "");
    outsider.finish();
    s.wait("2");
}

fn ROOT_CGROUPS_ALeftoverProcessIsSeenAtTheLaunchAndADisplayServerIsNot(s: &Sandbox) {
    let _up = s.up(NO_SAMPLING);
    run_with_gpus(s, 1);
    s.shell(ROOT, "cp /bin/cat Xorg").succeeds();
    let display = s.command(ROOT, s.path("Xorg")).start();
    s.tell_driver(1, "pids", &format!("{} 50", display.process.pid));
    let above_every_pid = 1 << 23;
    s.tell_driver(0, "pids", &format!("{above_every_pid} 900"));
    assert_eq!(run_with_gpus(s, 1), uuids(&[1]));
    assert!(
        until_gpu_states(s, "BUSY FREE FREE FREE")[0]["message"].to_string().contains("8388608")
    );

    // The master places this task before the agent sees the process. The agent hands the task
    // back, and that does not count as a failure.
    s.tell_driver(2, "pids", &format!("{above_every_pid} 900"));
    let three = s.submit("--gpus 3 --no-requeue", "true");
    s.berth("events --follow --job 3 --json").start().until_line("GPU_BUSY");
    s.tell_driver(2, "pids", "");
    run_with_gpus(s, 1);
    s.wait("3");
    assert!(!states(&s.show(three)["tasks"][0]).contains("TASK_FAILED"));
    display.finish();
}

fn ROOT_CGROUPS_AnApplicationsXidIsNotedOnItsTask(s: &Sandbox) {
    enable_xid_events(s);
    let mut up = s.up(FAST_SAMPLING);
    s.make_gate("gate");
    s.submit("--gpus 1", "read x <gate; exit 1");
    s.wait("1 --state RUNNING");
    for xid in [8, 11, 13, 25, 31, 32, 43, 45, 68, 69, 94] {
        raise_xid(s, 0, xid);
        up.until(&format!("XID {xid} "));
    }
    let is_noted = |job: &Value| job["tasks"][0]["message"].to_string().contains("XID 94");
    s.until("show 1", is_noted);
    s.open_gate("gate");
    s.wait("1 --state FAILED");
    assert!(is_noted(&s.show(1)) && s.show(1)["tasks"][0]["reason"] == "EXIT_CODE");
    assert_eq!(run_with_gpus(s, 4), uuids(&[0, 1, 2, 3]));
}

fn ROOT_CGROUPS_AMinorXidIsNotedOnTheGpu(s: &Sandbox) {
    enable_xid_events(s);
    let _up = s.up(FAST_SAMPLING);
    for xid in [63, 92] {
        raise_xid(s, 1, xid);
        s.until("gpus", |gpus| gpus[1]["message"] == format!("the driver reported XID {xid}"));
    }
    assert_eq!(run_with_gpus(s, 4), uuids(&[0, 1, 2, 3]));
}

fn ROOT_CGROUPS_AHardwareXidQuarantinesThatGpuAcrossRestarts(s: &Sandbox) {
    enable_xid_events(s);
    let up = s.up(NO_SAMPLING);
    s.submit("--gpus 1", "exec sleep 600");
    for index in [0, 1] {
        let holds = |job: &Value| {
            let task = &job["tasks"][0];
            task["state"] == "TASK_RUNNING" && task["gpus"] == json!([GPUS[index].1])
        };
        s.until("show 1", holds);
        raise_xid(s, index, [79, 48][index]);
    }
    // It is requeued only once.
    s.wait("1 --state FAILED");
    let task = &s.show(1)["tasks"][0];
    assert_eq!((&task["reason"], &task["attempt"]), (&json!("GPU_FAULT"), &json!(2)));
    assert_eq!(task["message"], format!("{} has failed: the driver reported XID 48", GPUS[1].1));
    // Berth has closed both GPUs, so an operator could reset them.
    s.shell(ROOT, "flock driver/2.held flock driver/0.held true").succeeds();

    up.crash();
    let _up = s.up(NO_SAMPLING);
    let gpus = until_gpu_states(s, "QUARANTINED QUARANTINED FREE FREE");
    assert_eq!(gpus[0]["message"], "the driver reported XID 79");
    assert_eq!(run_with_gpus(s, 2), uuids(&[2, 3]));
    s.berth_as(ANA, &format!("gpus resume {}", GPUS[0].1)).fails(1, "only root");
    s.berth("gpus resume GPU-none").fails(1, "there is no GPU GPU-none");
    s.berth(&format!("gpus resume {}", GPUS[2].1)).fails(0, "was not quarantined");
    s.berth(&format!("gpus resume {}", GPUS[0].1.rsplit('-').next().unwrap())).succeeds();
    assert_eq!(run_with_gpus(s, 3), uuids(&[0, 2, 3]));
}

fn ROOT_CGROUPS_AnXidIsAttributedToTheGpuThatItNames(s: &Sandbox) {
    enable_xid_events(s);
    let _up = s.up(FAST_SAMPLING);
    let listener = GPUS[0].0;
    let named = GPUS[2].1;
    s.shell(ROOT, &format!("echo 48 {} {named} >driver/{listener}.xids", u32::MAX)).succeeds();
    let gpus = s.until("gpus", |gpus| {
        gpu_states(gpus).contains("QUARANTINED") && !gpus.to_string().contains("is away")
    });
    assert_eq!(gpu_states(&gpus), "FREE FREE QUARANTINED FREE");
}

fn ROOT_CGROUPS_TheLongProcessEntriesOfEarly535DriversAreRead(s: &Sandbox) {
    s.write("driver/version", "535.54.03");
    s.shell(ROOT, "cp /bin/cat Xorg").succeeds();
    let display = s.command(ROOT, s.path("Xorg")).start();
    let outsider = s.command(ANA, "cat").start();
    // It takes two entries, since the first is read correctly whichever length is assumed.
    let pid = outsider.process.pid;
    s.tell_driver(0, "pids", &format!("{} 50\n{pid} 900", display.process.pid));
    let _up = s.up(FAST_SAMPLING);
    let message = &until_gpu_states(s, "BUSY FREE FREE FREE")[0]["message"];
    assert_eq!(*message, format!("used by pid {pid} of {ANA}, outside Berth"));
    display.finish();
    outsider.finish();
}

/// On A100s, NVML does not report the fabric's state, so the agent looks for the manager's process.
fn ROOT_CGROUPS_HOSTPIDS_GpusBehindNvSwitchesWaitForTheFabricManager(s: &Sandbox) {
    let switch = "driver/proc/driver/nvidia-nvswitch/devices/0000:c1:00.0";
    s.shell(ROOT, &format!("mkdir -p {switch} && cp /bin/cat nv-fabricmanager")).succeeds();
    let _up = s.up(&format!("{FAST_SAMPLING} --driver-root driver"));
    assert_eq!(gpu_states(&s.berth("gpus --json").json()), "BUSY BUSY BUSY BUSY");
    s.berth("gpus").fails(0, "systemctl start nvidia-fabricmanager");
    let manager = s.command(ROOT, s.path("nv-fabricmanager")).start();
    run_with_gpus(s, 4);
    manager.finish();
    until_gpu_states(s, "BUSY BUSY BUSY BUSY");
}

fn ROOT_CGROUPS_TheOperatorCanChangeWhatAnXidMeans(s: &Sandbox) {
    enable_xid_events(s);
    s.agent_command("--xid 63=burn").fails(2, "one of task, gpu, quarantine or ignore");
    let mut up = s.up("--xid 63=quarantine --xid 79=ignore");
    raise_xid(s, 0, 79);
    up.until("XID 79");
    raise_xid(s, 3, 63);
    until_gpu_states(s, "FREE FREE FREE QUARANTINED");
}

fn ROOT_CGROUPS_AGpuThatIsLostWithoutAnXidLeavesTheOthersServing(s: &Sandbox) {
    let _up = s.up(FAST_SAMPLING);
    s.submit("--gpus 1 --no-requeue", "exec sleep 600");
    s.wait("1 --state RUNNING");
    s.tell_driver(0, "error", "15");
    s.wait("1 --state FAILED");
    assert_eq!(s.show(1)["tasks"][0]["reason"], "GPU_FAULT");
    s.tell_driver(3, "recovery", "1");
    let gpus = until_gpu_states(s, "QUARANTINED FREE FREE QUARANTINED");
    assert_eq!(gpus[3]["message"], "the driver says that it needs a reset");
    assert_eq!(run_with_gpus(s, 2), uuids(&[1, 2]));
}

fn ROOT_CGROUPS_AFaultThatIsReportedLateStillQuarantines(s: &Sandbox) {
    let _up = s.up(NO_SAMPLING);
    // The agent's first sample is over once a task has run, and so cannot decide the next launch.
    run_with_gpus(s, 1);
    s.tell_driver(0, "error", "hang");
    assert_eq!(run_with_gpus(s, 1), uuids(&[1]));
    s.tell_driver(0, "error", "15");
    until_gpu_states(s, "QUARANTINED FREE FREE FREE");
}

/// Makes the agent list its GPUs again: drains it, waits until it has closed them all, calls
/// `change`, and resumes it.
fn relist_gpus(s: &Sandbox, change: impl FnOnce()) {
    s.berth("agents drain --wait node1").succeeds();
    s.shell(ROOT, "for n in 0 1 2 3; do flock driver/$n.held true; done").succeeds();
    change();
    s.berth("agents resume node1").succeeds();
}

fn ROOT_CGROUPS_AGpuThatFailsAListingIsAskedAgain(s: &Sandbox) {
    s.tell_driver(0, "error", "999");
    let _up = s.up(FAST_SAMPLING);
    until_gpu_states(s, "FREE FREE FREE");
    s.tell_driver(0, "error", "");
    run_with_gpus(s, 4);

    relist_gpus(s, || {
        s.tell_driver(1, "error", "999");
        s.tell_driver(2, "error", "15");
    });
    until_gpu_states(s, "FREE BUSY QUARANTINED FREE");
    s.tell_driver(1, "error", "");
    assert_eq!(run_with_gpus(s, 3), uuids(&[0, 1, 3]));
}

fn ROOT_CGROUPS_AQuarantinedGpuMayMoveOrVanish(s: &Sandbox) {
    enable_xid_events(s);
    let up = s.up(FAST_SAMPLING);
    raise_xid(s, 0, 79);
    until_gpu_states(s, "QUARANTINED FREE FREE FREE");
    let listing = |indexes: &[usize]| -> String {
        indexes.iter().map(|&n| format!("{} {}\n", GPUS[n].0, GPUS[n].1)).collect()
    };
    relist_gpus(s, || s.write("driver/gpus", &listing(&[1, 2, 3, 0])));
    until_gpu_states(s, "FREE FREE FREE QUARANTINED");
    assert_eq!(run_with_gpus(s, 3), uuids(&[1, 2, 3]));
    drop(up);

    s.shell(ROOT, "rm driver/dev/nvidia2").succeeds();
    let _up = s.up("--allow-device /dev/null");
    until_gpu_states(s, "FREE FREE FREE QUARANTINED");
    assert_eq!(run_with_gpus(s, 3), uuids(&[1, 2, 3]));
}

fn ROOT_CGROUPS_ATasksOwnProcessesDoNotMakeItsGpuBusyAfterwards(s: &Sandbox) {
    let _up = s.up(NO_SAMPLING);
    s.make_gate("gate");
    s.submit("--gpus 1", "read x <gate");
    s.wait("1 --state RUNNING");
    s.tell_driver(0, "pids", &format!("{} 900", s.processes("sh -c read x <gate")[0].pid));
    // Another launch makes the agent read its GPUs.
    run_with_gpus(s, 1);
    s.tell_driver(0, "pids", "");
    s.open_gate("gate");
    s.wait("1");
    // `gpus resume` makes the agent assess its GPUs again, even if none is quarantined.
    s.berth(&format!("gpus resume {}", GPUS[1].1)).succeeds();
    s.berth("run -- true").succeeds();
    assert_eq!(gpu_states(&s.berth("gpus --json").json()), "FREE FREE FREE FREE");
}

fn ROOT_CGROUPS_JobsWaitForADriverThatComesLate(s: &Sandbox) {
    s.write("driver/init-error", "9");
    let _up = s.up(FAST_SAMPLING);
    let early = s.submit("--gpus 4", "true");
    s.berth("run -- true").succeeds();
    assert_eq!(s.show(early)["state"], "ACCEPTED");
    s.berth("gpus").fails(0, "on node1, NVML does not work: NVIDIA driver is not loaded");
    s.shell(ROOT, "rm driver/init-error").succeeds();
    s.wait("1");

    // An upgrade replaces the library under a running agent.
    s.write("driver/init-error", "18");
    s.tell_driver(0, "error", "18");
    let gpus = until_gpu_states(s, "BUSY BUSY BUSY BUSY");
    assert!(gpus[2]["message"].to_string().contains("version mismatch"), "{gpus}");
    s.berth("run -- true").succeeds();
    s.shell(ROOT, "rm driver/2.error driver/init-error").succeeds();
    run_with_gpus(s, 4);
}

fn ROOT_CGROUPS_AHungCallStallsNothingElse(s: &Sandbox) {
    let up = s.up(FAST_SAMPLING);
    s.tell_driver(0, "error", "hang");
    let gpus = until_gpu_states(s, "BUSY FREE FREE FREE");
    assert_eq!(gpus[0]["message"], "NVML does not answer for it");
    assert_eq!(run_with_gpus(s, 3), uuids(&[1, 2, 3]));
    s.tell_driver(0, "error", "");
    run_with_gpus(s, 4);
    drop(up);

    s.tell_driver(1, "error", "hang");
    let up = s.up("--nvml-timeout 3s");
    assert_eq!(run_with_gpus(s, 3), uuids(&[0, 2, 3]));
    s.berth("gpus").fails(0, "leaving out GPU 1: NVML hangs on it");
    drop(up);

    s.write("driver/init-error", "hang");
    let _up = s.up("--nvml-timeout 1s");
    s.berth("run -- true").succeeds();
}

fn ROOT_CGROUPS_ADrainedAgentClosesTheDriver(s: &Sandbox) {
    let _up = s.up("");
    s.shell(ROOT, "flock --nonblock driver/2.held true").fails(1, "");
    s.berth("agents drain node1").succeeds();
    s.shell(ROOT, "for n in 0 1 2 3; do flock driver/$n.held true; done").succeeds();
    assert!(s.cgroups.processes().iter().all(|p| !p.command_line().starts_with("berth nvml")));
    s.write("driver/gpus", &format!("3 {}\n", GPUS[2].1));
    s.berth("agents resume node1").succeeds();
    assert_eq!(run_with_gpus(s, 1), uuids(&[2]));
    until_gpu_states(s, "FREE");
}

fn ROOT_CGROUPS_MissingUvmNodesAreMade(s: &Sandbox) {
    s.shell(ROOT, "rm driver/dev/nvidia-uvm").succeeds();
    let up = s.up("");
    assert_eq!(gpu_states(&s.berth("gpus --json").json()), "BUSY BUSY BUSY BUSY");
    s.berth("gpus").fails(0, "load the driver with `nvidia-modprobe -u -c 0`");
    drop(up);
    s.install_modprobe(r#"[ "$*" = "-u -c 0" ] && mknod -m 666 nvidia-uvm c 122 0"#);
    let _up = s.up("--driver-root driver");
    s.job(ROOT, "run --gpus 1", "test -c /dev/nvidia-uvm").succeeds();
}

/// A mount on a cgroup, which is undone when this is dropped. Until then the cgroup cannot be
/// removed, as if a process were stuck in it.
struct CgroupMount(PathBuf);

impl Drop for CgroupMount {
    fn drop(&mut self) {
        umount2(&self.0, MntFlags::MNT_DETACH).unwrap();
    }
}

fn ROOT_CGROUPS_ASlowTeardownHoldsOnlyItsOwnGpus(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("gate");
    s.submit("--gpus 1", "read x <gate");
    s.wait("1 --state RUNNING");
    let attempt = s.live_attempt();
    let task = s.processes("sh -c read x <gate").remove(0);
    let is_its_own = |dir: &PathBuf| dir.file_name() == attempt.file_name();
    let cgroup = s.cgroups.descendants().into_iter().find(is_its_own).unwrap();
    s.command(ROOT, "mount").arg("--bind").args([&cgroup, &cgroup]).succeeds();
    let mount = CgroupMount(cgroup);
    s.open_gate("gate");
    assert!(task.exits());
    assert_eq!(run_with_gpus(s, 3), uuids(&[1, 2, 3]));
    let all = s.submit("--gpus 4", "true");
    assert_eq!(s.show(all)["state"], "ACCEPTED");
    drop(mount);
    s.wait("3");
}
