//! The device fence: a task can open its own GPUs, and the kernel denies it all others.

use serde_json::{Value, json};

use crate::support::{ANA, Background, CommandExt, GPUS, ROOT, Sandbox, has_real_driver, states};

crate::tests![
    ROOT_CGROUPS_NVIDIA_GPU_VerifyDeviceAccess both,
    ROOT_CGROUPS_FourTasksOpenOnlyTheirOwnGpusAndAFifthWaits both,
    ROOT_CGROUPS_OnlyGpuTasksOpenTheControlNodes both,
    ROOT_CGROUPS_BlockDevicesAndUnlistedDevicesAreDenied both,
    ROOT_CGROUPS_AGpuIsGrantedAgainOnlyWhenAllOfATasksProcessesAreGone both,
    ROOT_CGROUPS_AFailedLaunchLeaksNothing both,
];

/// A task with a GPU can run `nvidia-smi`, and one without cannot. Mesos has a test of this name,
/// which broke unnoticed because it needs a real GPU (MESOS-8123). This one runs without.
fn ROOT_CGROUPS_NVIDIA_GPU_VerifyDeviceAccess(s: &Sandbox) {
    let (flags, smi) = match has_real_driver() {
        true => ("--dev-root /dev", "nvidia-smi"),
        false => ("", "driver/nvidia-smi"),
    };
    let _daemons = (s.master(""), s.agent(flags));

    let without = s.berth(&format!("submit --resources cpus:0.1;mem:128 -- {smi}")).succeeds();
    s.berth(&format!("wait {without}")).fails(1, "FAILED");
    let task = &s.show(1)["tasks"][0];
    assert_eq!(states(task), "TASK_PENDING TASK_STAGING TASK_STARTING TASK_RUNNING TASK_FAILED");
    assert_eq!(task["reason"], "EXIT_CODE");

    let script = format!(
        "list=$({smi} --list-gpus) && test $(echo \"$list\" | wc -l) = 1 && echo \"$list\""
    );
    let with = s.submit("--resources cpus:0.1;mem:128;gpus:1", &script);
    s.wait("2");
    let task = &s.show(with)["tasks"][0];
    assert_eq!(states(task), "TASK_PENDING TASK_STAGING TASK_STARTING TASK_RUNNING TASK_FINISHED");
    assert!(s.berth("logs 2").succeeds().contains(task["gpus"][0].as_str().unwrap()));
}

/// A script that tries to open each GPU, in the order of their minors, and prints `open` or
/// `denied` for each. It tries the nodes in /dev, and then those in the sandbox. The nodes have no
/// driver, so ENXIO means that the open was allowed.
pub const OPEN_EACH_GPU: &str = r#"
    for node in /dev/nvidia[0-3] driver/dev/nvidia[0-3]; do
        case $(cat $node 2>&1) in
            *"No such device or address") printf 'open ' ;;
            *"Operation not permitted") printf 'denied ' ;;
            *) printf 'unclear ' ;;
        esac
    done; echo"#;

/// What `OPEN_EACH_GPU` must print in a task that has these GPUs.
pub fn access_with(uuids: &[&str]) -> String {
    let is_held = |minor| GPUS.iter().any(|gpu| gpu.0 == minor && uuids.contains(&gpu.1));
    (0..4)
        .map(|minor| if is_held(minor) { "open " } else { "denied " })
        .collect::<String>()
        .repeat(2)
}

fn ROOT_CGROUPS_FourTasksOpenOnlyTheirOwnGpusAndAFifthWaits(s: &Sandbox) {
    let _up = s.up("");
    let script = format!("echo $BERTH_GPUS; read go; {OPEN_EACH_GPU}; read stop");
    let start = |user| {
        let mut run = s.job(user, "run --gpus 1", &script).start();
        (run.line(), run)
    };
    let mut running: Vec<(String, Background)> = [ANA, ROOT, ANA, ROOT].map(start).into();
    let held: Vec<&str> = running.iter().map(|(uuid, _)| uuid.as_str()).collect();
    assert_eq!(held, GPUS.map(|gpu| gpu.1));
    for (uuid, run) in &mut running {
        run.send("go");
        assert_eq!(run.line(), access_with(&[uuid]));
    }
    let listed = s.berth("gpus --json").json();
    for (index, (minor, uuid)) in GPUS.into_iter().enumerate() {
        let gpu = &listed[index];
        let expected =
            json!([index, minor, uuid, "GRANTED", format!("{}.0", index + 1), 16384, false]);
        let found = ["index", "minor", "uuid", "state", "task", "memory_mib", "simulated"]
            .map(|key| gpu[key].clone());
        assert_eq!(Value::from(found), expected);
    }

    let fifth = s.submit("--gpus 1", OPEN_EACH_GPU);
    let why = "waiting for 1 gpus: node1 has 0 of 4 free";
    assert_eq!(
        (&s.show(fifth)["state"], &s.show(fifth)["message"]),
        (&json!("ACCEPTED"), &json!(why))
    );
    assert!(s.berth("ps").succeeds().contains(why));
    let (freed, mut third) = running.remove(2);
    third.send("stop");
    third.finish().exits(0, "");
    s.wait("5");
    assert_eq!(s.berth("logs 5").succeeds(), access_with(&[&freed]) + "\n");
    for (_, run) in running {
        run.finish();
    }
}

fn ROOT_CGROUPS_OnlyGpuTasksOpenTheControlNodes(s: &Sandbox) {
    let _up = s.up("");
    let probe = |gpus: u32| -> Vec<String> {
        let mut run = s.berth_as(ANA, &format!("run --gpus {gpus} -- berth gpus --probe --json"));
        let nodes =
            run.env("CUDA_VISIBLE_DEVICES", "0,1,2,3").env("NVIDIA_VISIBLE_DEVICES", "all").json();
        assert_eq!(nodes.as_array().unwrap().len(), 6);
        let allowed = nodes.as_array().unwrap().iter().filter(|node| node["access"] == "allowed");
        allowed.map(|node| node["node"].as_str().unwrap().to_owned()).collect()
    };
    assert_eq!(probe(0), [] as [&str; 0]);
    assert_eq!(probe(2), ["/dev/nvidia0", "/dev/nvidia2", "/dev/nvidia-uvm", "/dev/nvidiactl"]);
    s.berth("run --gpus 1 -- cat /dev/infiniband/uverbs0").fails(1, "No such device or address");
    s.berth("run -- cat driver/dev/infiniband/uverbs0").fails(1, "Operation not permitted");
}

fn ROOT_CGROUPS_BlockDevicesAndUnlistedDevicesAreDenied(s: &Sandbox) {
    let _up = s.up("");
    // The block device has the numbers of the GPU that the task holds.
    s.shell(ROOT, "mknod block b 121 2 && mknod other c 124 0").succeeds();
    for node in ["block", "other"] {
        s.shell(ROOT, &format!("cat {node}")).fails(1, "No such device or address");
        s.berth(&format!("run --gpus 1 -- cat {node}")).fails(1, "Operation not permitted");
    }
    s.berth("run --gpus 1 -- mknod made c 121 2").fails(1, "Operation not permitted");
}

fn ROOT_CGROUPS_AGpuIsGrantedAgainOnlyWhenAllOfATasksProcessesAreGone(s: &Sandbox) {
    let _up = s.up("--gpu-devices 0");
    // The child holds a lock, so the next task can tell whether it is still there.
    let stubborn =
        "(setsid flock lock sh -c 'trap \"\" TERM; echo hidden; exec sleep 600' &); sleep 600";
    let mut first =
        s.job(ROOT, "run --gpus 1 --grace 200ms", &format!("trap '' TERM; {stubborn}")).start();
    assert_eq!(first.line(), "hidden");
    s.submit("--gpus 1", "flock -n lock true");
    s.berth("kill 1").succeeds();
    s.wait("2");
    first.finish().exits(137, "KILLED_BY_USER");
}

fn ROOT_CGROUPS_AFailedLaunchLeaksNothing(s: &Sandbox) {
    let extra = s.path("driver/dev/infiniband/uverbs0");
    let _up = s.up(&format!("--allow-device {}", extra.display()));
    let idle = s.cgroups.descendants();
    s.shell(
        ROOT,
        "mkdir -m 700 private; printf '#!/bin/sh\\r\\n' >crlf; chmod +x crlf; touch plain",
    )
    .succeeds();
    let assert_nothing_is_held = || {
        assert_eq!(s.cgroups.descendants(), idle);
        assert!(s.claims().is_empty());
        assert_eq!(
            s.berth("agents --json").json()[0]["used"],
            json!({"cpus": 0, "gpus": 0, "mem": 0})
        );
    };
    let fail = |words: &str, code: i32, complaint: &str| {
        let ran = s.berth_as(ANA, &format!("run -q --gpus 4 {words}")).fails(code, complaint);
        assert!(ran.stderr.contains("LAUNCH_FAILED"), "{ran:?}");
        assert_nothing_is_held();
    };
    fail("-- no-such-program", 127, "cannot run no-such-program: command not found");
    fail("--env PATH=private:/bin -- no-such-program", 127, "command not found");
    fail("-- ./no-such-file", 127, "No such file");
    fail("-- ./plain", 126, "Permission denied");
    fail("-- ./crlf", 126, "its interpreter does not exist");
    fail("--workdir private -- true", 125, "cannot enter the directory");
    fail("--output private/log -- true", 125, "cannot open the output file private/log");
    assert_eq!(
        states(&s.show(1)["tasks"][0]),
        "TASK_PENDING TASK_STAGING TASK_STARTING TASK_FAILED"
    );

    // This one fails in the agent, before there is an executor.
    std::fs::rename(&extra, s.path("extra")).unwrap();
    let waiting = s.berth_as(ANA, "run --gpus 4 -- true").start();
    s.berth("events --follow --json").start().until_line("HOST_FAULT");
    let agents = s.berth("agents --json").json();
    assert!(agents[0]["message"].to_string().contains("there is no character device there"));
    assert_nothing_is_held();
    std::fs::rename(s.path("extra"), &extra).unwrap();
    waiting.finish().exits(0, "HOST_FAULT");
    s.berth("run --gpus 4 -- true").succeeds();
}
