//! Which GPU a task gets: by links, by kind, as a MIG instance, or as a share.

use std::collections::BTreeSet;

use serde_json::json;

use crate::{
    fence::{OPEN_EACH_GPU, access_with},
    support::{ANA, BEN, Background, CommandExt, GPUS, ROOT, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_TasksStayInsideAnNvLinkGroup,
    ROOT_CGROUPS_WithoutNvLinkASwitchComesBeforeANumaNode,
    ROOT_CGROUPS_ModelAndMemoryChooseAmongMixedGpus,
    ROOT_CGROUPS_AMigInstanceIsDeniedItsSiblingsCapNodes both,
    ROOT_CGROUPS_OnlyOneUsersTasksShareAGpu,
    ROOT_CGROUPS_NoShareJoinsABusyGpu,
    ROOT_CGROUPS_AJobWaitsAgainIfItsGpusVanishAfterPlacement,
];

/// Starts a task that keeps its GPUs until its input is closed. Returns its `BERTH_GPUS` too.
fn start_holder(s: &Sandbox, user: u32, flags: &str) -> (String, Background) {
    let mut run = s.job(user, &format!("run {flags}"), "echo $BERTH_GPUS; exec cat").start();
    (run.line(), run)
}

fn end_holders(held: impl IntoIterator<Item = (String, Background)>) {
    for (_, run) in held {
        run.finish().exits(0, "");
    }
}

fn ROOT_CGROUPS_TasksStayInsideAnNvLinkGroup(s: &Sandbox) {
    // The two NVLink groups alternate, so that choosing by index would mix them.
    let group = |minor: u32| 1 + minor % 2;
    s.write(
        "driver/gpus",
        &(0..8).map(|n| format!("{n} GPU-{}-{n}\n", group(n))).collect::<String>(),
    );
    for n in 0..8 {
        s.write(&format!("driver/{n}.place"), &format!("{} {} {}", group(n), n / 2, n / 4));
    }
    s.shell(ROOT, "for n in 4 5 6 7; do mknod -m 666 driver/dev/nvidia$n c 121 $n; done")
        .succeeds();
    let _up = s.up("");
    let held = [1, 1, 2, 4].map(|count| start_holder(s, ROOT, &format!("--gpus {count}")));
    for (gpus, _) in &held {
        assert_eq!(
            gpus.split(',').map(|uuid| &uuid[..5]).collect::<BTreeSet<_>>().len(),
            1,
            "{gpus}"
        );
    }
    end_holders(held);
}

fn ROOT_CGROUPS_WithoutNvLinkASwitchComesBeforeANumaNode(s: &Sandbox) {
    for (index, place) in ["0 1 0", "0 2 1", "0 3 0", "0 2 1"].into_iter().enumerate() {
        s.tell_driver(index, "place", place);
    }
    let _up = s.up("");
    let held = [2, 2].map(|count| start_holder(s, ROOT, &format!("--gpus {count}")));
    let pair = |a: usize, b: usize| format!("{},{}", GPUS[a].1, GPUS[b].1);
    assert_eq!([&held[0].0, &held[1].0], [&pair(1, 3), &pair(0, 2)]);
    end_holders(held);
}

fn ROOT_CGROUPS_ModelAndMemoryChooseAmongMixedGpus(s: &Sandbox) {
    for (index, model, mib) in [(0, "NVIDIA H100", "81559"), (2, "NVIDIA L40S", "46068")] {
        s.tell_driver(index, "model", model);
        s.tell_driver(index, "mib", mib);
    }
    let _up = s.up("");
    let held = ["", "--gpu-mem 40G", "--gpu-model h100"]
        .map(|flags| start_holder(s, ROOT, &format!("--gpus 1 {flags}")));
    assert_eq!(held.each_ref().map(|(gpu, _)| gpu.as_str()), [1, 2, 0].map(|index| GPUS[index].1));
    let waiting = s.submit("--gpus 1 --gpu-model L40", "true");
    assert_eq!(
        s.show(waiting)["message"],
        "waiting for 1 gpus of model `L40`: node1 has 0 of 1 free"
    );
    s.berth("run --gpus 1 -- true").succeeds();
    s.berth("submit --gpus 1 --gpu-mem 100G -- true").fails(0, "no agent can fit it");
    end_holders(held);
    s.wait("4");
}

fn ROOT_CGROUPS_AMigInstanceIsDeniedItsSiblingsCapNodes(s: &Sandbox) {
    // The table is keyed by minor, and GPU 0 has minor 2. Code that used the index instead would
    // wrongly pick the nodes 30 and 31.
    s.tell_driver(0, "mig", "1 0 1g.10gb MIG-small\n2 0 3g.40gb MIG-large\n");
    let table = "config 1\nmonitor 2\ngpu0/gi1/access 30\ngpu0/gi1/ci0/access 31\n\
                 gpu2/gi1/access 10\ngpu2/gi1/ci0/access 11\ngpu2/gi2/access 20\ngpu2/gi2/ci0/access 21\n";
    let nodes = "mkdir -p driver/proc/driver/nvidia-caps; \
                 for n in 1 2 10 20 21 30 31; do mknod -m 444 driver/dev/nvidia-caps/nvidia-cap$n c 124 $n; done";
    s.shell(ROOT, nodes).succeeds();
    s.write("driver/proc/driver/nvidia-caps/mig-minors", table);
    s.install_modprobe(
        r#"[ "$*" = "-f /proc/driver/nvidia/capabilities/gpu2/mig/gi1/ci0/access" ] &&
           mknod -m 444 nvidia-caps/nvidia-cap11 c 124 11"#,
    );
    let _up = s.up("--driver-root driver");
    let offered = &s.berth("agents --json").json()[0]["resources"];
    assert_eq!(offered["gpus"], 3, "{offered}");
    assert_eq!(s.berth("gpus --json").json()[1]["mig_profile"], "3g.40gb");

    let try_caps = r#"for dev in /dev driver/dev; do for n in 1 2 10 11 20 21 30 31; do
            case $(cat $dev/nvidia-caps/nvidia-cap$n 2>&1) in
                *"No such device or address") printf "$n " ;;
                *"Operation not permitted") ;;
                *) printf 'unclear ' ;;
            esac
        done; done; echo $BERTH_GPUS"#;
    let in_task =
        |flags: &str| s.job(ANA, flags, &format!("{try_caps}; {OPEN_EACH_GPU}")).succeeds();
    let of_parent = access_with(&[GPUS[0].1]);
    let sibling = start_holder(s, BEN, "--mig 3g.40gb");
    assert_eq!(in_task("run --mig 1g.10gb"), format!("10 11 10 11 MIG-small\n{of_parent}\n"));
    end_holders([sibling]);
    assert_eq!(in_task("run --mig 3g.40gb"), format!("20 21 20 21 MIG-large\n{of_parent}\n"));
    assert_eq!(in_task("run --gpus 1"), format!("{}\n{}\n", GPUS[1].1, access_with(&[GPUS[1].1])));
    s.berth("submit --mig 7g.80gb -- true").fails(0, "no agent can fit it");
}

fn ROOT_CGROUPS_OnlyOneUsersTasksShareAGpu(s: &Sandbox) {
    let up = s.up("--gpu-devices 0,1");
    let mut held = Vec::from([ANA, BEN, ANA].map(|user| start_holder(s, user, "--gpu-share 0.4")));
    assert_eq!(held.iter().map(|(gpu, _)| gpu).collect::<Vec<_>>(), [0, 1, 0].map(|n| GPUS[n].1));
    up.crash();
    let _up = s.up("--gpu-devices 0,1");
    assert_eq!(s.berth("gpus --json").json()[0]["tasks"], json!(["1.0", "3.0"]));
    let fence = s.job(ANA, "run --gpu-share 0.2", OPEN_EACH_GPU).succeeds();
    assert_eq!(fence, access_with(&[GPUS[0].1]) + "\n");
    let third_user = s.submit("--gpu-share 0.1", "echo $BERTH_GPUS");
    end_holders([held.remove(0)]);
    assert_eq!(s.show(third_user)["state"], "ACCEPTED");
    end_holders([held.remove(1)]);
    assert_eq!(s.berth("logs -f 5").succeeds().trim(), GPUS[0].1);
    end_holders(held);
}

fn ROOT_CGROUPS_NoShareJoinsABusyGpu(s: &Sandbox) {
    let _up = s.up("--sample-interval 1h");
    let first = start_holder(s, ANA, "--gpu-share 0.4");
    let outsider = s.command(BEN, "cat").start();
    s.tell_driver(0, "pids", &format!("{} 900", outsider.process.pid));
    let second = s.job(ANA, "run --gpu-share 0.4", "echo $BERTH_GPUS").succeeds();
    assert_eq!([first.0.as_str(), second.trim()], [GPUS[0].1, GPUS[1].1]);
    outsider.finish();
    end_holders([first]);
}

fn ROOT_CGROUPS_AJobWaitsAgainIfItsGpusVanishAfterPlacement(s: &Sandbox) {
    let _master = s.master("");
    let agent = s.agent("--resources mig-1g.10gb:2");
    let offered = &s.berth("agents --json").json()[0]["resources"];
    assert!(offered["mig-1g.10gb"].as_u64().unwrap_or(0) == 0, "{offered}");
    agent.process.signal(rustix::process::Signal::STOP);
    s.submit("--gpus 1", "true");
    s.wait("1.0 --state TASK_STAGING");
    agent.crash();
    s.write("driver/init-error", "18");
    let _agent = s.agent("");
    s.berth("events --follow --job 1 --json").start().until_line("GPU_BUSY");
    s.shell(ROOT, "rm driver/init-error").succeeds();
    s.wait("1");
}
