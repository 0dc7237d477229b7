//! The agent's `--fence`, which denies GPUs to processes outside Berth, and `--allow-device`, which
//! gives tasks more devices.

use std::process::Command;

use crate::{
    fence::access_with,
    support::{ANA, CommandExt, Daemon, GPUS, ROOT, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_UNIFIED_AFenceDeniesTheManagedGpusUntilItIsLifted,
    ROOT_CGROUPS_UNIFIED_AFenceAroundTheAgentIsRefused,
    ROOT_CGROUPS_ExtraDevicesAreAllowedButNeverAGpu both,
];

fn ROOT_CGROUPS_UNIFIED_AFenceDeniesTheManagedGpusUntilItIsLifted(s: &Sandbox) {
    let (directory, path) = s.cgroups.in_v2("logins");
    std::fs::create_dir_all(directory.join("session")).unwrap();
    let in_login = |script: &str| -> Command {
        s.shell(ROOT, &format!("echo 0 >{}/session/cgroup.procs; {script}", directory.display()))
    };
    let outside =
        crate::fence::OPEN_EACH_GPU.replace("/dev/nvidia[0-3] ", "driver/dev/nvidia[0-3] ");
    let assert_login_opens =
        |uuids: &[&str]| assert_eq!(in_login(&outside).succeeds(), access_with(uuids) + "\n");
    let [a, b, c, d] = GPUS.map(|gpu| gpu.1);

    let up = s.up(&format!("--fence {path} --gpu-devices 0,1"));
    assert_login_opens(&[c, d]);
    in_login("cat driver/dev/nvidiactl").fails(1, "No such device or address");
    assert!(
        in_login("berth run --gpus 1 -- berth gpus --probe")
            .succeeds()
            .contains("/dev/nvidia2     allowed")
    );
    up.crash();
    assert_login_opens(&[c, d]);

    // A restart replaces the fence, and does not add to it.
    let mut up = s.up(&format!("--fence {path} --gpu-devices 1,2"));
    assert_login_opens(&[a, d]);
    let told = s.berth(&format!("doctor {}", s.host_flags(""))).run().stdout();
    assert!(
        told.lines().any(|line| line.contains("GPUs are denied under") && line.contains(&path)),
        "{told}"
    );
    s.berth_as(ANA, &format!("unfence {path}")).fails(1, "only root");
    assert!(s.berth(&format!("unfence {path}")).succeeds().starts_with("lifted the fence from"));
    assert_login_opens(&[a, b, c, d]);
    assert_eq!(s.berth(&format!("unfence {path}")).succeeds(), "there was no fence\n");

    // The fenced cgroup is removed and made again, as when a service restarts.
    s.cgroups.remove_tree(&directory);
    std::fs::create_dir_all(directory.join("session")).unwrap();
    up.until("fenced");
    assert_login_opens(&[a, d]);
    drop(up);
    // An agent that cannot tell which GPUs are its own denies them all.
    s.write("driver/init-error", "18");
    drop(s.up(&format!("--fence {path}")));
    assert_login_opens(&[]);
    drop(s.up(""));
    assert_login_opens(&[a, b, c, d]);
    s.cgroups.remove_tree(&directory);
}

fn ROOT_CGROUPS_UNIFIED_AFenceAroundTheAgentIsRefused(s: &Sandbox) {
    let own = s.cgroups.in_v2("").1;
    s.agent_command(&format!("--fence {own}")).fails(1, "it holds this agent");
    s.agent_command(&format!("--fence {own}/absent")).fails(1, "there is no such cgroup");

    let mut agent = Daemon::spawn(&mut s.agent_command("--device-control ebpf")).ready("offers");
    let tasks = s.cgroups.descendants().into_iter().find(|dir| {
        dir.parent() == Some(&s.cgroups.in_v2("").0) && dir.file_name().unwrap().len() == 14
    });
    agent.kill();
    let tasks = s.cgroups.in_v2(tasks.unwrap().file_name().unwrap().to_str().unwrap()).1;
    s.agent_command(&format!("--device-control ebpf --fence {tasks}"))
        .fails(1, "it holds this agent's tasks");
}

fn ROOT_CGROUPS_ExtraDevicesAreAllowedButNeverAGpu(s: &Sandbox) {
    s.shell(ROOT, "cd driver/dev; mkdir -p a/b; mknod gdrdrv c 124 0; mknod a/b/channel0 c 124 1; mknod alias c 121 3; mknod nvidia-caps/nvidia-cap1 c 124 2").succeeds();
    let dev = s.path("driver/dev").display().to_string();
    let up = s.up(&format!(
        "--allow-device {dev}/gdrdrv --allow-device {dev}/a/b --allow-device /dev/null"
    ));
    for node in ["gdrdrv", "a/b/channel0"] {
        s.berth_as(ANA, &format!("run -- cat /dev/{node}")).fails(1, "No such device or address");
    }
    drop(up);
    for (path, complaint) in [
        (format!("{dev}/nvidia0"), "would give every task a GPU"),
        (format!("{dev}/alias --gpu-devices 0"), "would give every task a GPU"),
        (format!("{dev}/nvidia-caps"), "power over all of them"),
        (format!("{dev}/absent"), "no character device there"),
        ("/etc/passwd".into(), "beneath /dev"),
    ] {
        s.agent_command(&format!("--allow-device {path}")).fails(1, complaint);
    }
}
