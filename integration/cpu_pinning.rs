//! `--pin-cpus`: a task gets CPUs that no other task runs on.

use std::{collections::BTreeSet, fs};

use nix::mount::{MsFlags, mount};

use crate::support::{ANA, Background, CommandExt, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_SMP_PYTHON_OtherTasksLeaveAPinnedTasksCpusUntilItEnds,
    ROOT_CGROUPS_SMP_PYTHON_APinnedTaskRunsNearItsGpu nvml535,
    ROOT_CGROUPS_AQueueCanPinAndNoCpuIsPinnedTwice,
];

/// Tries to get every CPU, and prints those that it has got.
const PRINT_CPUS: &str = "python3 -c 'import os
os.sched_setaffinity(0, range(1024)); print(*os.sched_getaffinity(0))'";

fn parse(line: &str) -> BTreeSet<u32> {
    line.split_whitespace().map(|cpu| cpu.parse().unwrap()).collect()
}

fn cpus_of(task: &mut Background) -> BTreeSet<u32> {
    task.send("print");
    parse(&task.line())
}

fn ROOT_CGROUPS_SMP_PYTHON_OtherTasksLeaveAPinnedTasksCpusUntilItEnds(s: &Sandbox) {
    let _master = s.master("");
    let agent = s.agent("");
    let script = format!("while read order; do {PRINT_CPUS}; done");
    let mut earlier = s.job(ANA, "run", &script).start();
    let all = cpus_of(&mut earlier);
    let mut pinned = s.job(ANA, "run --pin-cpus", &script).start();
    let own = cpus_of(&mut pinned);
    assert_eq!(own.len(), 1);
    assert_eq!(s.berth("exec 2.0 -- nproc").succeeds(), "1\n");
    assert_eq!(cpus_of(&mut earlier), &all - &own);

    agent.crash();
    let _agent = s.agent("");
    let mut later = s.job(ANA, "run", &script).start();
    assert_eq!(cpus_of(&mut later), &all - &own);
    let second = parse(&s.job(ANA, "run --pin-cpus", PRINT_CPUS).succeeds());
    assert!(second.len() == 1 && second != own, "{second:?}");
    assert_eq!(cpus_of(&mut later), &all - &own);

    pinned.finish().exits(0, "");
    for mut task in [earlier, later] {
        assert_eq!(cpus_of(&mut task), all);
        task.finish();
    }
}

fn ROOT_CGROUPS_SMP_PYTHON_APinnedTaskRunsNearItsGpu(s: &Sandbox) {
    let all = parse(&s.shell(ROOT, PRINT_CPUS).succeeds());
    let last = all.last().unwrap().to_string();
    let none = None::<&str>;
    mount(Some("tmpfs"), "/sys/bus", Some("tmpfs"), MsFlags::empty(), none).unwrap();
    for bus in 1..=4 {
        let dir = format!("/sys/bus/pci/devices/0000:{bus:02x}:00.0");
        fs::create_dir_all(&dir).unwrap();
        fs::write(format!("{dir}/local_cpulist"), &last).unwrap();
    }
    let _up = s.up("");
    assert_eq!(s.job(ANA, "run --pin-cpus --gpus 1", PRINT_CPUS).succeeds().trim(), last);
    assert_ne!(s.job(ANA, "run --pin-cpus", PRINT_CPUS).succeeds().trim(), last);
}

fn ROOT_CGROUPS_AQueueCanPinAndNoCpuIsPinnedTwice(s: &Sandbox) {
    s.write("queues.yaml", "pin_cpus: Yes");
    let _up = s.up("--queues queues.yaml --resources cpus:5000");
    assert_eq!(s.job(ANA, "run --cpus 0.5", "nproc; echo $BERTH_CPUS").succeeds(), "1\n1\n");
    s.job(ANA, "run --cpus 4999", "true").fails(125, "cannot pin 4999 CPUs");
}
