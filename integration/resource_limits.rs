//! A task's limits on memory, CPU, processes and time.

use serde_json::json;

use crate::support::{ANA, CommandExt, ROOT, Sandbox, states};

crate::tests![
    ROOT_CGROUPS_RunningOutOfMemoryEndsTheWholeTaskAndSaysSo both,
    ROOT_CGROUPS_ATaskSeesItsOwnLimits,
    ROOT_CGROUPS_TheCpuCapThrottles,
    ROOT_CGROUPS_TheProcessLimitStopsAForkBomb,
    ROOT_CGROUPS_TheTimeLimitEndsATask,
    ROOT_CGROUPS_EveryProcessGetsSigtermAndTheGracePeriod,
];

/// Prints a file of the task's own cgroup, by its v1 or its v2 name.
fn cgroup_file(v1: &str, v2: &str) -> String {
    format!("cat /sys/fs/cgroup/{v1} 2>/dev/null || cat /sys/fs/cgroup/{v2}")
}

fn ROOT_CGROUPS_RunningOutOfMemoryEndsTheWholeTaskAndSaysSo(s: &Sandbox) {
    let _up = s.up("");
    // If only the process that uses the memory were killed, the shell would go on and succeed.
    let cases = [
        (ROOT, "tail /dev/zero; sleep 600"),
        (ANA, "tail /dev/zero; true"),
        (ANA, "cat /dev/zero >/dev/shm/big"),
    ];
    for (job, (user, script)) in (1..).zip(cases) {
        s.job(user, "run -q --mem 32M", script)
            .fails(137, "(MEMORY_LIMIT): ran out of memory: its limit is 32 MiB");
        let shown = s.show(job);
        assert_eq!(
            (&shown["reason"], &shown["tasks"][0]["reason"]),
            (&json!("MEMORY_LIMIT"), &json!("MEMORY_LIMIT"))
        );
    }
    s.job(ANA, "run --mem 32M", "head -c 8M /dev/zero | tail >/dev/null").succeeds();
    s.job(ANA, "run --mem 32M", "kill -KILL $$").fails(137, "(SIGNAL)");
}

fn ROOT_CGROUPS_ATaskSeesItsOwnLimits(s: &Sandbox) {
    let _up = s.up("");
    let memory = cgroup_file("memory/memory.limit_in_bytes", "memory.max");
    let script = format!(
        "{memory}; df -k --output=size /dev/shm | tail -n 1 | tr -d ' '; cat /proc/self/oom_score_adj"
    );
    assert_eq!(s.job(ANA, "run --mem 0.5g", &script).succeeds(), "536870912\n524288\n100\n");
    assert_eq!(s.job(ANA, "run", "cat /proc/self/oom_score_adj").succeeds(), "1000\n");
    let locked = s.job(ANA, "run", "ulimit -Sl").succeeds();
    assert!(locked == "unlimited\n" || locked == s.shell(ROOT, "ulimit -Hl").succeeds());
    let weight = |cpus: &str| -> u32 {
        let script = cgroup_file("cpu/cpu.shares", "cpu.weight");
        s.job(ANA, &format!("run --cpus {cpus}"), &script).succeeds().trim().parse().unwrap()
    };
    assert_eq!(weight("4"), weight("0.5") * 8);
}

fn ROOT_CGROUPS_TheCpuCapThrottles(s: &Sandbox) {
    let _up = s.up("");
    let stat = cgroup_file("cpu/cpu.stat", "cpu.stat");
    s.job(
        ANA,
        "run --cpu-limit 0.1",
        &format!("until ({stat}) | grep -q '^nr_throttled [1-9]'; do :; done"),
    )
    .succeeds();
}

fn ROOT_CGROUPS_TheProcessLimitStopsAForkBomb(s: &Sandbox) {
    let _up = s.up("--max-processes 10");
    let ran = s
        .job(ANA, "run --grace 0", "for n in $(seq 20); do sleep 600 & echo $n; done")
        .fails(2, "fork");
    // Init and the shell are the other two.
    assert_eq!(ran.stdout().lines().last(), Some("8"));
}

fn ROOT_CGROUPS_TheTimeLimitEndsATask(s: &Sandbox) {
    let _up = s.up("");
    s.berth("run --time 100ms --retries 3 -- sleep 600")
        .fails(143, "(TIME_LIMIT): reached its time limit of 100ms");
    let expected = "TASK_PENDING TASK_STAGING TASK_STARTING TASK_RUNNING TASK_KILLING TASK_FAILED";
    assert_eq!(states(&s.show(1)["tasks"][0]), expected);
    assert_eq!(states(&s.show(1)), "ACCEPTED RUNNING FAILING FAILED");
}

fn ROOT_CGROUPS_EveryProcessGetsSigtermAndTheGracePeriod(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("saved");
    // The command dies at once. Its child, in a session of its own, takes its time.
    let child =
        "trap 'echo saving; read x <saved; echo saved; exit' TERM; sleep 600 & echo ready; wait";
    s.write("child.sh", child);
    let mut run = s.job(ANA, "run --grace 1h", "setsid sh child.sh & wait").start();
    assert_eq!(run.line(), "ready");
    s.berth("kill 1").succeeds();
    assert_eq!(run.line(), "saving");
    s.wait("1.0 --state TASK_KILLING");
    assert_eq!(s.show(1)["state"], "KILLING");
    s.open_gate("saved");
    assert_eq!(run.finish().exits(143, "KILLED_BY_USER").stdout(), "saved\n");

    let mut ignoring = s.job(ANA, "run --grace 1h", "trap '' TERM; echo ready; sleep 600").start();
    ignoring.line();
    s.berth("kill 2").succeeds();
    s.berth("kill --grace 0 2").succeeds();
    ignoring.finish().exits(137, "KILLED_BY_USER");
    assert_eq!(states(&s.show(2)), "ACCEPTED RUNNING KILLING KILLED");
}
