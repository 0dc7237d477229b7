//! The agent's flags: which GPUs and resources it offers, and when it refuses to start.

use serde_json::json;

use crate::{
    fence::{OPEN_EACH_GPU, access_with},
    support::{ANA, CommandExt, Daemon, GPUS, ROOT, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_GpuFlagsChooseTheManagedGpus,
    ROOT_CGROUPS_InvalidGpuFlagsStopTheAgent,
    ROOT_CGROUPS_AnAgentRunsOnWithoutAWorkingDriver,
    ROOT_CGROUPS_AnAgentWithoutRootOrDeviceControlDoesNotStart,
    ROOT_CGROUPS_ASecondDaemonOnOneStateDirIsRefused,
    ROOT_CGROUPS_ResourcesAreListedByRoleAndReturnToZero,
];

/// The UUIDs of the GPUs that the agent offers.
fn managed_gpus(s: &Sandbox) -> Vec<String> {
    let gpus = s.berth("gpus --json").json();
    let uuids: Vec<String> =
        gpus.as_array().unwrap().iter().map(|gpu| gpu["uuid"].as_str().unwrap().into()).collect();
    assert_eq!(s.berth("agents --json").json()[0]["resources"]["gpus"], uuids.len());
    uuids
}

fn ROOT_CGROUPS_GpuFlagsChooseTheManagedGpus(s: &Sandbox) {
    let [a, b, c, d] = GPUS.map(|gpu| gpu.1);
    let by_uuid = format!("--gpu-devices {c},{}", a.to_uppercase());
    let cases: [(&str, &[&str]); 6] = [
        ("--resources gpus:0", &[]),
        ("", &[a, b, c, d]),
        ("--gpu-devices 0,2", &[a, c]),
        (&by_uuid, &[a, c]),
        ("--resources gpus:1 --gpu-devices 0", &[a]),
        ("--resources gpus:2", &[a, b]),
    ];
    for (flags, expected) in cases {
        let _up = s.up(flags);
        assert_eq!(managed_gpus(s), expected, "{flags}");
        assert_eq!(s.path("driver/was-loaded").exists(), !expected.is_empty(), "{flags}");
        let fence =
            s.job(ROOT, &format!("run --gpus {}", expected.len()), OPEN_EACH_GPU).succeeds();
        assert_eq!(fence, access_with(expected) + "\n", "{flags}");
    }
}

fn ROOT_CGROUPS_InvalidGpuFlagsStopTheAgent(s: &Sandbox) {
    let twice = format!("--gpu-devices 0,{}", GPUS[0].1);
    for (flags, code, complaint) in [
        (
            "--resources gpus:2 --gpu-devices 0",
            1,
            "--resources says gpus:2, but --gpu-devices names 1",
        ),
        ("--gpu-devices 0,0", 1, "names GPU 0 twice"),
        (&twice, 1, "names GPU 0 twice"),
        ("--gpu-devices 7", 1, "--gpu-devices names 7, and this host has no such GPU"),
        ("--resources gpus:8", 1, "--resources says gpus:8, but this host has 4"),
        ("--resources gpus:0.5", 2, "`gpus:0.5`: GPUs are counted whole"),
        ("--gpu-devices 0,x", 2, "`x` is neither an index"),
        ("--simulate-gpus 2 --gpu-devices 2", 1, "no such GPU among its 2"),
        ("--dev-root /dev --nvml-lib /no/such.so", 1, "cannot load NVML: /no/such.so"),
        ("--registry-certs no-such-folder", 2, "there is no such folder"),
        ("--cgroup-parent no-such-cgroup", 1, "no-such-cgroup does not exist"),
    ] {
        s.agent_command(flags).fails(code, complaint);
    }
}

fn ROOT_CGROUPS_AnAgentRunsOnWithoutAWorkingDriver(s: &Sandbox) {
    s.write("driver/gpus", &format!("2 {}\n0 lost\n3 {}\n", GPUS[0].1, GPUS[2].1));
    let up = s.up("");
    assert!(up.log.contains("leaving out GPU 1"), "{}", up.log);
    assert_eq!(managed_gpus(s), [GPUS[0].1, GPUS[2].1]);
    drop(up);

    s.write("driver/init-error", "18");
    let up = s.up("");
    assert!(
        up.log.contains("running with no GPUs") && up.log.contains("version mismatch"),
        "{}",
        up.log
    );
    s.berth("run -- true").succeeds();
    drop(up);

    // An empty library, found first by the loader, hides any real driver that this host has.
    s.shell(ROOT, "mkdir none && touch none/libnvidia-ml.so.1").succeeds();
    let _master = s.master("");
    let mut agent =
        Daemon::spawn(s.agent_command("--dev-root none").env("LD_LIBRARY_PATH", "none"));
    agent.until("no NVIDIA driver is installed");
    agent.until("registered with the master");
    assert!(managed_gpus(s).is_empty());
}

fn ROOT_CGROUPS_AnAgentWithoutRootOrDeviceControlDoesNotStart(s: &Sandbox) {
    s.berth_as(ANA, "agent --state-dir anas").fails(1, "the agent needs root");
    s.berth_as(ANA, "up --state-dir anas --socket anas.sock").fails(1, "the agent needs root");
    s.berth_as(ANA, "run --local -- true").fails(125, "the agent needs root");
    let agent_after = |change: &str, flags: &str| {
        let mut command = s.command(ROOT, "unshare");
        command.args([
            "-m",
            "sh",
            "-c",
            &format!("{change} && berth agent --state-dir state --resources gpus:0 {flags}"),
        ]);
        command
    };
    let hide_cgroups = "mount -t tmpfs none /sys/fs/cgroup";
    agent_after(hide_cgroups, "").fails(1, "this host has no devices cgroup controller");
    agent_after(hide_cgroups, "--device-control v1")
        .fails(1, "--device-control v1 needs the v1 devices controller");
    agent_after(hide_cgroups, "--device-control ebpf")
        .fails(1, "--device-control ebpf needs cgroup v2");
    let make_read_only =
        "for m in $(findmnt -rno TARGET -t cgroup,cgroup2); do mount -o remount,bind,ro $m; done";
    agent_after(make_read_only, "").fails(1, "the cgroup tree is read-only");
}

fn ROOT_CGROUPS_ASecondDaemonOnOneStateDirIsRefused(s: &Sandbox) {
    let _up = s.up("");
    s.agent_command("").fails(1, "another agent is running on");
    s.master_command("").fails(1, "another master is running on");
    s.berth("master --state-dir other --socket master.sock")
        .fails(1, "another master is listening there");
    Daemon::spawn(&mut s.agent_command("--state-dir other")).until("another agent is named node1");
    s.berth("run --gpus 4 -- true").succeeds();
}

fn ROOT_CGROUPS_ResourcesAreListedByRoleAndReturnToZero(s: &Sandbox) {
    let _up = s.up("--resources cpus:7;cpus(system):1;mem:31155;disk:111570;ports:[80-32000]");
    s.berth("run --tasks 20 --resources cpus:0.9;mem:878;disk:0.1 -- true").succeeds();
    let agent = &s.berth("agents --json").json()[0];
    let total = json!({"cpus": 8, "mem": 31155, "disk": 111570, "gpus": 4, "ports": "[80-32000]"});
    assert_eq!(agent["resources"], total);
    assert_eq!(agent["used"], json!({"cpus": 0, "mem": 0, "disk": 0, "gpus": 0}));
    assert_eq!(agent["reserved"], json!({"root.system": {"cpus": 1}}));
    assert_eq!(agent["unreserved"]["cpus"], 7);
    s.berth("submit --cpus 8 -- true").fails(0, "it needs 8 cpus, and the most on offer is 7");
}
