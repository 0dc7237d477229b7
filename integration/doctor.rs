//! `berth doctor`: the tests bring about each failure that it can report.

use std::process::Command;

use serde_json::Value;

use crate::support::{ANA, CommandExt, GPUS, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_DoctorPassesAGoodHostAndProvesTheFence both,
    ROOT_CGROUPS_DoctorNamesWhatTheHostLacks,
    ROOT_CGROUPS_DoctorNamesWhatIsWrongWithTheDriver,
    ROOT_CGROUPS_DoctorAcceptsTheVariablesThatTheAgentReads,
    ROOT_CGROUPS_DoctorNamesSettingsThatSystemdWouldMisread,
    ROOT_CGROUPS_DoctorNamesWhichDaemonIsMissing,
];

fn doctor_words(s: &Sandbox) -> String {
    format!("doctor --json {}", s.host_flags(""))
}

/// Runs `berth doctor --json`, and asserts that `check` has failed with texts that contain `detail`
/// and `remedy`.
#[track_caller]
pub fn expect_failure(doctor: &mut Command, check: &str, detail: &str, remedy: &str) {
    let report: Value = doctor.fails(1, "").stdout().parse().unwrap();
    let found =
        report["checks"].as_array().unwrap().iter().find(|found| found["check"] == check).unwrap();
    let says =
        |field: &str, text: &str| found[field].as_str().is_some_and(|said| said.contains(text));
    assert!(report["ok"] == false && says("status", "failed"), "{report:#}");
    assert!(says("detail", detail) && says("remedy", remedy), "{found:#}");
}

fn ROOT_CGROUPS_DoctorPassesAGoodHostAndProvesTheFence(s: &Sandbox) {
    let _up = s.up("");
    s.mount_tmpfs("/etc/default", "mode=755");
    std::fs::write(
        "/etc/default/berth",
        "\u{feff}# Flags\r\n\r\nBERTH_AGENT_FLAGS=\"--name a \\\r\n  --gpu-devices 0\"\r\n",
    )
    .unwrap();
    let printed = s.berth(&format!("doctor {}", s.host_flags(""))).succeeds();
    assert!(
        printed.lines().count() == 10 && printed.lines().all(|line| line.starts_with("ok ")),
        "{printed}"
    );
    assert!(printed.contains("4 x Stand-in GPU"), "{printed}");
    assert!(
        printed.contains("a task with no GPU is denied all 4; a task with one opens just that"),
        "{printed}"
    );

    let mut run = s.job(ANA, "run --gpus 4", "echo ready; read stop").start();
    run.line();
    assert!(s.berth(&doctor_words(s)).succeeds().contains("all are in use, so none was granted"));
    run.finish();
}

fn ROOT_CGROUPS_DoctorNamesWhatTheHostLacks(s: &Sandbox) {
    let doctor_after = |change: &str| {
        let mut command = s.command(ROOT, "unshare");
        command.args(["-m", "sh", "-c", &format!("{change} berth {}", doctor_words(s))]);
        command
    };
    expect_failure(&mut s.berth_as(ANA, &doctor_words(s)), "root", "needs root", "run it as root");
    expect_failure(
        &mut doctor_after("setarch --uname-2.6"),
        "kernel",
        "too old: Berth needs 5.14",
        "upgrade",
    );
    let hide_cgroups = "mount -t tmpfs none /sys/fs/cgroup &&";
    expect_failure(
        &mut doctor_after(hide_cgroups),
        "cgroups",
        "no devices cgroup controller",
        "mount /sys/fs/cgroup",
    );
    let make_read_only = "for m in $(findmnt -rno TARGET -t cgroup,cgroup2); do mount -o remount,bind,ro $m; done &&";
    expect_failure(
        &mut doctor_after(make_read_only),
        "cgroups",
        "read-only",
        "privileged container",
    );
    // It looks like a host with systemd, and systemd does not answer.
    let fake_systemd = "mount -t tmpfs none /run && mkdir -p /run/systemd/system &&";
    expect_failure(
        &mut doctor_after(fake_systemd),
        "cgroups",
        "cannot have systemd start",
        "systemd-run",
    );
    // Tasks do not see this folder, so the trial cannot start its program.
    let hidden = "mount -t tmpfs none /run && install -D $(which berth) /run/user/berth && PATH=/run/user:$PATH";
    expect_failure(&mut doctor_after(hidden), "fence", "a trial task failed", "");
    let mut misplaced = s.berth("doctor --json --cgroup-parent no-such-cgroup");
    expect_failure(&mut misplaced, "cgroups", "does not exist", "make it first");
    s.command(ROOT, "setarch")
        .args(["--uname-2.6", "berth"])
        .args(s.agent_command("").get_args())
        .fails(1, "too old");
}

fn ROOT_CGROUPS_DoctorNamesWhatIsWrongWithTheDriver(s: &Sandbox) {
    let doctor = || s.berth(&doctor_words(s));
    expect_failure(
        &mut s.berth("doctor --json --nvml-lib /no/such.so"),
        "driver",
        "cannot load NVML",
        "install",
    );
    expect_failure(doctor().args(["--gpu-devices", "9"]), "driver", "no such GPU", "nvidia-smi -L");

    // Two nodes get the same device number, so a task that is granted one can open both.
    s.shell(ROOT, "cd driver/dev && mv nvidia1 ../kept && mknod -m 666 nvidia1 c 121 2").succeeds();
    expect_failure(
        &mut doctor(),
        "fence",
        "could open [/dev/nvidia1, /dev/nvidia2]",
        "do not share this host",
    );
    s.shell(ROOT, "cd driver/dev && mv ../kept nvidia1 && rm nvidia-uvm").succeeds();
    expect_failure(&mut doctor(), "nodes", "nvidia-uvm is not a device node", "nvidia-modprobe");
    expect_failure(&mut doctor(), "driver", "GPU 0 is withheld", "nvidia-modprobe");

    s.write("driver/gpus", &format!("2 {}\n0 lost\n", GPUS[0].1));
    expect_failure(&mut doctor(), "driver", "leaving out GPU 1", "dmesg");
    s.write("driver/init-error", "18");
    expect_failure(&mut doctor(), "driver", "version mismatch", "reboot");
    // Without a driver, doctor still tests the fence, on simulated GPUs.
    assert!(doctor().run().stdout().contains("a task with no simulated GPU is denied all 2"));
}

fn ROOT_CGROUPS_DoctorNamesWhichDaemonIsMissing(s: &Sandbox) {
    let doctor = || s.berth(&doctor_words(s));
    expect_failure(&mut doctor(), "master", "no master answers", "start");
    let mut master = s.master("");
    expect_failure(&mut doctor(), "agents", "no agent is registered", "start");
    drop(s.agent(""));
    master.until("agent node1 disconnected");
    expect_failure(
        &mut doctor(),
        "agents",
        "agent node1 is not connected",
        "berth agents remove node1",
    );
}

fn ROOT_CGROUPS_DoctorAcceptsTheVariablesThatTheAgentReads(s: &Sandbox) {
    let _up = s.up("");
    s.mount_tmpfs("/etc/default", "mode=755");
    let names = [
        "HTTPS_PROXY",
        "https_proxy",
        "HTTP_PROXY",
        "ALL_PROXY",
        "no_proxy",
        "SSL_CERT_FILE",
        "SSL_CERT_DIR",
        "BERTH_JOIN",
    ];
    std::fs::write("/etc/default/berth", names.map(|name| format!("{name}=value\n")).concat())
        .unwrap();
    let printed = s.berth(&format!("doctor {}", s.host_flags(""))).succeeds();
    assert!(printed.contains("/etc/default/berth"), "{printed}");
}

fn ROOT_CGROUPS_DoctorNamesSettingsThatSystemdWouldMisread(s: &Sandbox) {
    s.mount_tmpfs("/etc/default", "mode=755");
    for (text, detail, remedy) in [
        (&b"\xef\xbb\xbfBERTH_AGENT_FLAGS=--name a"[..], "byte order mark", "without one"),
        (
            b"\nBERTH_AGENT_FLAG=--name a",
            "line 2 of /etc/default/berth sets nothing",
            "BERTH_AGENT_FLAGS",
        ),
        (b"BERTH_AGENT_FLAGS=\"--name a\" # note", "ends in a comment", "a line of its own"),
        (b"\xff\xfeB\0", "/etc/default/berth", "UTF-8"),
    ] {
        std::fs::write("/etc/default/berth", text).unwrap();
        expect_failure(&mut s.berth(&doctor_words(s)), "settings", detail, remedy);
    }
}
