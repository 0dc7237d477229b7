//! Berth on NVIDIA's real NVML and `nvidia-smi`, with the faults that a real driver can have.

use std::fs;

use serde_json::{Value, json};

use crate::{
    doctor::expect_failure,
    gpu_health::{FAST_SAMPLING, gpu_states, run_with_gpus, until_gpu_states, uuids},
    support::{ANA, CommandExt, GPUS, Layer, ROOT, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_GpusThatAreSlowToOpenAreAllOffered nvml535,
    ROOT_CGROUPS_IMAGES_NvidiaSmiListsExactlyTheGrantedGpus both nvml,
    ROOT_CGROUPS_MemoryUtilizationAndProcessesComeFromNvml nvml,
    ROOT_CGROUPS_DesktopProgramsAndNamedOnesLeaveAGpuFree nvml,
    ROOT_CGROUPS_AnUpgradeWithNoRebootWithholdsTheGpus nvml535,
    ROOT_CGROUPS_NoTaskStartsOnADriverThatWasJustUpgraded nvml535,
    ROOT_CGROUPS_AGpuThatHangsWhenOpenedLeavesTheOthersServing nvml,
    ROOT_CGROUPS_AGpuThatFailsToOpenKeepsItsIndex nvml,
    ROOT_CGROUPS_AGpuThatLeavesTheDriversListChangesNoOthersIndex nvml535,
    ROOT_CGROUPS_NoProcessHasAQuarantinedOrUnmanagedGpuOpen nvml,
    ROOT_CGROUPS_AGpuThatFallsOffTheBusIsQuarantined nvml,
    ROOT_CGROUPS_GpusThatCudaCouldNotUseAreWithheldWithTheRemedy nvml,
    ROOT_CGROUPS_MigModeWithNoInstancesIsReported nvml,
    ROOT_CGROUPS_GpuMemMatchesTheNominalSize nvml535,
];

/// What the driver's procfs shows for a GPU that has not been opened since the boot.
const UNKNOWN_UUID: &str = "GPU-????????-????-????-????-????????????";

fn doctor(s: &Sandbox) -> std::process::Command {
    s.berth(&format!("doctor --json {}", s.host_flags("")))
}

/// The status, the detail and the remedy of doctor's check of the driver, on one line.
fn driver_check(s: &Sandbox) -> String {
    let report: Value = doctor(s).run().stdout().parse().unwrap();
    let checks = report["checks"].as_array().unwrap();
    let check = checks.iter().find(|check| check["check"] == "driver").unwrap();
    ["status", "detail", "remedy"].map(|key| check[key].as_str().unwrap_or_default()).join(": ")
}

fn current_gpu_states(s: &Sandbox) -> String {
    gpu_states(&s.berth("gpus --json").json())
}

/// The pids of the processes that have the GPU with that index open.
fn pids_with_gpu_open(s: &Sandbox, index: usize) -> Vec<i32> {
    let held = s.path(&format!("driver/{}.held", GPUS[index].0));
    let has_it_open = |pid: &i32| {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors.filter_map(|fd| fd.path().read_link().ok()).any(|file| file == held)
    };
    s.cgroups.processes().iter().map(|process| process.pid).filter(has_it_open).collect()
}

/// Waits until no process has the GPU with that index open.
fn until_closed(s: &Sandbox, index: usize) {
    s.shell(ROOT, &format!("flock driver/{}.held true", GPUS[index].0)).succeeds();
}

fn ROOT_CGROUPS_IMAGES_NvidiaSmiListsExactlyTheGrantedGpus(s: &Sandbox) {
    let glibc = ["libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"];
    let glibc = glibc.into_iter().fold(Layer::new(), |layer, name| {
        let path = format!("usr/lib/x86_64-linux-gnu/{name}");
        layer.file(&path, 0o755, fs::read(format!("/{path}")).unwrap())
    });
    s.make_image("cuda", "--config.env NVIDIA_VISIBLE_DEVICES=all", [Layer::base(), glibc]);
    let _up = s.up("");
    let mut first = s.job(ROOT, "run --gpus 1", "echo; read stop").start();
    first.line();
    let listed = |indexes: &[usize]| -> String {
        let line = |(place, &index): (usize, &usize)| {
            format!("GPU {place}: NVIDIA H100 80GB HBM3 (UUID: {})\n", GPUS[index].1)
        };
        indexes.iter().enumerate().map(line).collect()
    };
    let image = "--image oci:images:cuda -v driver:/driver --env LD_PRELOAD=/driver/kernel.so";
    for (files, smi) in [("", "driver/usr/bin/nvidia-smi"), (image, "nvidia-smi")] {
        let list = |user, gpus| s.berth_as(user, &format!("run {files} --gpus {gpus} -- {smi} -L"));
        assert_eq!(list(ANA, 1).succeeds(), listed(&[1]));
        assert_eq!(list(ROOT, 2).succeeds(), listed(&[1, 2]));
    }

    // A task with no GPU gets no driver in its image, and gains nothing by bringing the host's.
    s.berth(&format!("run {image} -- nvidia-smi -L")).fails(127, "command not found");
    let brought = format!("{image} --env LD_LIBRARY_PATH=/driver/usr/lib/x86_64-linux-gnu");
    for files in ["", &brought] {
        let ran = s.berth(&format!("run {files} -- driver/usr/bin/nvidia-smi -L")).fails(255, "");
        assert!(ran.stdout().starts_with("Failed to initialize NVML"), "{ran:?}");
    }
    first.finish();
}

fn ROOT_CGROUPS_MemoryUtilizationAndProcessesComeFromNvml(s: &Sandbox) {
    // Doctor's trial task claims GPU 0. An agent that saw the claim would give the share another.
    assert!(driver_check(s).starts_with("ok: 4 x NVIDIA H100 80GB HBM3; driver 5"));
    s.tell_driver(0, "use", "42 1000");
    let _up = s.up(FAST_SAMPLING);
    let gpus = s.until("gpus", |gpus| gpus[0]["utilization"] == 42);
    for (index, (minor, uuid)) in GPUS.into_iter().enumerate() {
        let facts = ["index", "minor", "uuid", "model", "memory_mib"].map(|key| &gpus[index][key]);
        assert_eq!(json!(facts), json!([index, minor, uuid, "NVIDIA H100 80GB HBM3", 81559]));
    }
    assert_eq!(json!([gpus[0]["memory_used_mib"], gpus[1]["utilization"]]), json!([1000, 0]));

    let mut share = s.job(ANA, "run --gpu-share 0.5", "echo; read stop").start();
    share.line();
    let outsider = s.command(ANA, "cat").start();
    s.tell_driver(0, "pids", &format!("{} 700", s.processes("sh -c echo; read stop")[0].pid));
    s.tell_driver(2, "pids", &format!("{} 900", outsider.process.pid));
    s.until("show 1", |job| job["tasks"][0]["usage"]["gpu_memory_mib"] == 700);
    let message = &until_gpu_states(s, "GRANTED FREE BUSY FREE")[2]["message"];
    assert_eq!(*message, format!("used by pid {} of {ANA}, outside Berth", outsider.process.pid));
    outsider.finish();
    share.finish();
}

fn ROOT_CGROUPS_DesktopProgramsAndNamedOnesLeaveAGpuFree(s: &Sandbox) {
    let programs = [
        ("browser", 400, true),
        ("simulator", 30_000, true),
        ("a-long-named-exporter", 900, false),
    ];
    let mut running = Vec::new();
    for (index, (name, mib, draws)) in programs.into_iter().enumerate() {
        s.shell(ROOT, &format!("cp /bin/cat {name}")).succeeds();
        running.push(s.command(ANA, s.path(name)).start());
        let entry = format!("{} {mib}", running[index].process.pid);
        s.tell_driver(index, "pids", &entry);
        s.tell_driver(index, "graphics", if draws { &entry } else { "" });
    }
    let up = s.up(FAST_SAMPLING);
    assert_eq!(run_with_gpus(s, 1), uuids(&[0]));
    until_gpu_states(s, "FREE BUSY BUSY FREE");
    drop(up);
    let _up = s.up("--ignore-gpu-process a-long-named-exporter --ignore-gpu-process sim");
    assert_eq!(run_with_gpus(s, 3), uuids(&[0, 2, 3]));
    for program in running {
        program.finish();
    }
}

fn ROOT_CGROUPS_AnUpgradeWithNoRebootWithholdsTheGpus(s: &Sandbox) {
    let _up = s.up(FAST_SAMPLING);
    s.make_gate("gate");
    s.submit("--gpus 1", "read x <gate");
    s.wait("1 --state RUNNING");
    let new_version = s.install_nvidia_packages("550");
    let gpus = until_gpu_states(s, "GRANTED BUSY BUSY BUSY");
    assert!(gpus[1]["message"].to_string().contains("version mismatch"), "{gpus}");
    s.berth("gpus").fails(0, "after a driver upgrade, reboot");
    let waiting = s.submit("--gpus 1", "driver/usr/bin/nvidia-smi -L");
    s.berth("run -- true").succeeds();
    assert_eq!(s.show(waiting)["state"], "ACCEPTED");

    // The running task goes on, and its usage is still sampled.
    s.tell_driver(0, "use", "77 5");
    s.until("show 1", |job| job["tasks"][0]["usage"]["gpu_utilization"] == 77);
    s.open_gate("gate");
    s.wait("1");
    s.berth("agents drain --wait node1").succeeds();
    for index in 0..4 {
        until_closed(s, index);
    }
    s.write("driver/version", &new_version);
    s.berth("agents resume node1").succeeds();
    s.wait("2");
}

fn ROOT_CGROUPS_NoTaskStartsOnADriverThatWasJustUpgraded(s: &Sandbox) {
    let _up = s.up("--sample-interval 1h");
    s.install_nvidia_packages("550");
    s.submit("--gpus 1 --tasks 20", "driver/usr/bin/nvidia-smi -L");
    let job = s.until("show 1", |job| {
        job["state"] == "FAILED" || job["message"].to_string().contains("version mismatch")
    });
    assert!(!job.to_string().contains("TASK_STARTING"), "{job:#}");
}

fn ROOT_CGROUPS_AGpuThatHangsWhenOpenedLeavesTheOthersServing(s: &Sandbox) {
    for step in ["open", "allocate"] {
        s.tell_driver(1, step, "hang");
        let _up = s.up("--nvml-timeout 5s");
        let gpus = s.until("gpus", |gpus| gpus[1]["message"] == "NVML hangs on it");
        assert_eq!(gpus[1]["uuid"], GPUS[1].1);
        assert_eq!(run_with_gpus(s, 3), uuids(&[0, 2, 3]));
        s.berth("gpus").fails(0, "leaving out GPU 1: NVML hangs on it");
        let doctor = &mut s.berth(&format!("doctor --json {}", s.host_flags("--nvml-timeout 5s")));
        if step == "open" {
            expect_failure(doctor, "driver", "leaving out GPU 1: NVML hangs on it", "dmesg");
        }
        s.tell_driver(1, step, "");
        run_with_gpus(s, 4);
    }
}

fn ROOT_CGROUPS_AGpuThatFailsToOpenKeepsItsIndex(s: &Sandbox) {
    s.tell_driver(1, "open", "fail");
    // As after a boot: the driver has yet to learn the UUIDs, and nobody has made the nodes.
    for index in 0..4 {
        s.describe_in_procfs(index, UNKNOWN_UUID);
    }
    s.shell(ROOT, "rm /dev/nvidia[0-3]").succeeds();
    let up = s.up("--gpu-devices 2");
    assert_eq!(run_with_gpus(s, 1), uuids(&[2]));
    drop(up);

    let _up = s.up("");
    let gpus = until_gpu_states(s, "FREE BUSY FREE FREE");
    let why = "cannot open /dev/nvidia0: Input/output error (os error 5)";
    assert_eq!(json!([gpus[1]["index"], gpus[1]["message"]]), json!([1, why]));
    assert_eq!(json!([gpus[2]["index"], gpus[2]["uuid"]]), json!([2, GPUS[2].1]));
    assert_eq!(pids_with_gpu_open(s, 2).len(), 1);
    expect_failure(&mut doctor(s), "driver", why, "dmesg");
    s.tell_driver(1, "open", "");
    assert_eq!(run_with_gpus(s, 4), uuids(&[0, 1, 2, 3]));
}

fn ROOT_CGROUPS_AGpuThatLeavesTheDriversListChangesNoOthersIndex(s: &Sandbox) {
    let entry = "driver/proc/driver/nvidia/gpus/0000:02:00.0";
    let relist_gpus = |change: &str| {
        s.berth("agents drain --wait node1").succeeds();
        for index in 0..4 {
            until_closed(s, index);
        }
        s.shell(ROOT, change).succeeds();
        s.berth("agents resume node1").succeeds();
    };
    let up = s.up("--gpu-devices 2");
    for change in [format!(": >{entry}/information"), format!("rm -r {entry}")] {
        relist_gpus(&change);
        assert_eq!(run_with_gpus(s, 1), uuids(&[2]));
    }
    drop(up);

    s.shell(ROOT, &format!("mkdir {entry} && : >{entry}/information")).succeeds();
    let _up = s.up("--gpu-devices 2");
    assert_eq!(run_with_gpus(s, 1), uuids(&[2]));
}

fn ROOT_CGROUPS_GpusThatAreSlowToOpenAreAllOffered(s: &Sandbox) {
    for index in 0..4 {
        s.tell_driver(index, "open", "slow");
    }
    let mut up = s.up("");
    assert_eq!(run_with_gpus(s, 4), uuids(&[0, 1, 2, 3]));
    let check = driver_check(s);
    assert!(check.starts_with("warning: 4 x") && check.contains("persistence mode"), "{check}");
    up.process.signal(rustix::process::Signal::TERM);
    assert!(up.wait().success());
    // Opening all four takes longer than --nvml-timeout, but opening any one does not.
    assert!(!up.log.contains("hangs"), "{}", up.log);
}

fn ROOT_CGROUPS_NoProcessHasAQuarantinedOrUnmanagedGpuOpen(s: &Sandbox) {
    let up = s.up("--gpu-devices 0,1,2");
    let healthy = pids_with_gpu_open(s, 1);
    assert_eq!([0, 1, 2, 3].map(|index| pids_with_gpu_open(s, index).len()), [1, 1, 1, 0]);
    s.submit("--gpus 1 --no-requeue", "exec sleep 600");
    s.wait("1 --state RUNNING");
    fs::write(s.path(&format!("driver/{}.xids", GPUS[0].0)), [79]).unwrap();
    s.wait("1 --state FAILED");
    assert_eq!(s.show(1)["tasks"][0]["reason"], "GPU_FAULT");
    until_closed(s, 0);
    assert_eq!(run_with_gpus(s, 2), uuids(&[1, 2]));
    // The others are watched with no break, so none of their XIDs is missed.
    assert_eq!((pids_with_gpu_open(s, 0), pids_with_gpu_open(s, 1)), (vec![], healthy));
    drop(up);

    // As after a boot, the driver does not know the UUID. If the agent opened the GPU, it would hang.
    s.describe_in_procfs(0, UNKNOWN_UUID);
    s.tell_driver(0, "open", "hang");
    let mut up = s.up("");
    assert!(!up.log.contains("GPU 0"), "{}", up.log);
    let gpus = until_gpu_states(s, "QUARANTINED FREE FREE FREE");
    assert_eq!(gpus[0]["memory_mib"], 81559);
    s.berth("gpus").fails(0, &format!("run `berth gpus resume {}`", GPUS[0].1));
    s.tell_driver(0, "open", "");
    s.berth(&format!("gpus resume {}", GPUS[0].1)).succeeds();
    up.until("lifting the quarantine");
    run_with_gpus(s, 4);
}

fn ROOT_CGROUPS_AGpuThatFallsOffTheBusIsQuarantined(s: &Sandbox) {
    let _up = s.up(FAST_SAMPLING);
    s.tell_driver(2, "lost", "yes");
    let gpus = until_gpu_states(s, "FREE FREE QUARANTINED FREE");
    assert!(gpus[2]["message"].to_string().contains("fell off the bus"), "{gpus}");
    assert!(doctor(s).run().stdout().contains("agent node1 has a quarantined GPU"));
    until_closed(s, 2);
    assert_eq!(run_with_gpus(s, 3), uuids(&[0, 1, 3]));
}

fn ROOT_CGROUPS_GpusThatCudaCouldNotUseAreWithheldWithTheRemedy(s: &Sandbox) {
    let in_progress = "2 0";
    let registered = "3 0";
    let refused = "3 101";
    s.tell_driver(0, "fabric", in_progress);
    s.tell_driver(1, "fabric", refused);
    s.tell_driver(2, "fabric", registered);
    s.tell_driver(3, "remap", "failed");
    let _up = s.up(FAST_SAMPLING);
    assert_eq!(current_gpu_states(s), "BUSY BUSY FREE BUSY");
    let shown = s.berth("gpus").fails(0, "systemctl start nvidia-fabricmanager");
    assert!(shown.stderr.contains("have the GPU replaced"), "{shown:?}");
    assert!(shown.stdout().contains("a row remapping has failed"), "{shown:?}");
    assert!(shown.stderr.contains("on node1, GPU 3: a row remapping"), "{shown:?}");
    expect_failure(&mut doctor(s), "driver", "has not registered it", "nvidia-fabricmanager");
    s.tell_driver(0, "fabric", registered);
    s.tell_driver(1, "fabric", registered);
    assert_eq!(run_with_gpus(s, 3), uuids(&[0, 1, 2]));

    // NVML itself makes the node if it can, so the module is unloaded too.
    let drivers = s.read("driver/proc/devices");
    s.write("driver/proc/devices", &drivers.replace("122 nvidia-uvm\n", ""));
    until_gpu_states(s, "BUSY BUSY BUSY BUSY");
    s.berth("gpus").fails(0, "nvidia-uvm leads to no driver");
    s.shell(ROOT, "rm /dev/nvidia-uvm").succeeds();
    s.until("gpus", |gpus| gpus[0]["message"].to_string().contains("is not a device node"));
    s.berth("gpus").fails(0, "nvidia-modprobe -u -c 0");
    s.write("driver/proc/devices", &drivers);
    s.shell(ROOT, "mknod /dev/nvidia-uvm c 122 0 || test -c /dev/nvidia-uvm").succeeds();
    run_with_gpus(s, 3);
}

fn ROOT_CGROUPS_MigModeWithNoInstancesIsReported(s: &Sandbox) {
    s.tell_driver(1, "mig", "on");
    let _up = s.up(FAST_SAMPLING);
    assert_eq!(current_gpu_states(s), "FREE FREE FREE");
    s.tell_driver(3, "mig", "on");
    until_gpu_states(s, "FREE FREE");
    for index in [1, 3] {
        s.berth("gpus")
            .fails(0, &format!("on node1, GPU {index} is in MIG mode and has no instances"));
    }
    let check = driver_check(s);
    assert!(
        check.starts_with("warning: GPU 1 is in MIG mode") && check.contains("mig -cgi"),
        "{check}"
    );
    assert_eq!(run_with_gpus(s, 2), uuids(&[0, 2]));
}

fn ROOT_CGROUPS_GpuMemMatchesTheNominalSize(s: &Sandbox) {
    let _up = s.up("");
    let submitted = s.berth("submit --gpus 1 --gpu-mem 80G -- true").fails(0, "");
    assert_eq!(submitted.stderr, "");
    s.wait("1");
    s.berth("submit --gpus 1 --gpu-mem 81G -- true").fails(0, "no agent can fit it");
}
