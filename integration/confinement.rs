//! A task cannot get out of its container: not through cgroups, namespaces, privileges or system
//! calls.

use std::os::unix::net::UnixListener;

use crate::{
    fence::{OPEN_EACH_GPU, access_with},
    support::{ANA, CommandExt, GPUS, ROOT, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_ATaskCanNeitherLeaveItsCgroupNorChangeItsRules both,
    ROOT_CGROUPS_USERNS_AUserNamespaceGivesATaskNoMoreAccess both,
    ROOT_CGROUPS_PrivilegesAreDropped,
    ROOT_CGROUPS_PYTHON_STRACE_SeccompRefusesWhatNoTaskNeedsAndSparesDebuggers,
    ROOT_CGROUPS_TheDaemonsStateAndTheHostsServicesAreOutOfReach,
    ROOT_CGROUPS_TasksShareNeitherProcessesNorSharedMemory,
];

fn ROOT_CGROUPS_ATaskCanNeitherLeaveItsCgroupNorChangeItsRules(s: &Sandbox) {
    let _up = s.up("");
    // Each line prints something only if it works.
    let attempts = r#"
        files=$(find /sys/fs/cgroup -maxdepth 2 -name cgroup.procs)
        [ -n "$files" ] || echo no cgroup files to try
        for file in $files; do
            dir=${file%/*}
            (: >>$file) 2>/dev/null && echo can write $file
            for rule in devices.allow pids.max; do
                [ -e $dir/$rule ] && (: >>$dir/$rule) 2>/dev/null && echo can write $dir/$rule
            done
            mount -o remount,bind,rw $dir 2>/dev/null && echo can remount $dir
            umount $dir 2>/dev/null && echo can unmount $dir
        done
        (: >>/proc/sys/kernel/core_pattern) 2>/dev/null && echo can write /proc/sys
        mount -t cgroup2 none mnt 2>/dev/null && echo can mount
        grep -v ':/$' /proc/self/cgroup"#;
    std::fs::create_dir(s.path("mnt")).unwrap();
    for user in [ANA, ROOT] {
        let printed =
            s.job(user, "run --gpus 1", &format!("{attempts}\n{OPEN_EACH_GPU}")).succeeds();
        assert_eq!(printed, access_with(&[GPUS[0].1]) + "\n");
    }
}

/// In a new user namespace a task has every capability, so it might try to mount cgroups again.
fn ROOT_CGROUPS_USERNS_AUserNamespaceGivesATaskNoMoreAccess(s: &Sandbox) {
    let _up = s.up("");
    let attempts = r#"
        echo inside
        mount -t tmpfs none mnt && echo can mount
        mknod node c 121 0 && echo can make nodes"#;
    s.write("inside.sh", &format!("{attempts}\n{OPEN_EACH_GPU}"));
    std::fs::create_dir(s.path("mnt")).unwrap();
    s.shell(ANA, "unshare -Urm mount -t tmpfs none mnt").succeeds();
    let printed = s
        .berth_as(ANA, "run --gpus 1 -- unshare -UrmC --propagation unchanged sh inside.sh")
        .succeeds();
    assert_eq!(printed, format!("inside\n{}\n", access_with(&[GPUS[0].1])));
}

fn ROOT_CGROUPS_PrivilegesAreDropped(s: &Sandbox) {
    let _up = s.up("");
    let field = |user: u32, pid: &str, name: &str| {
        let line = s.job(user, "run", &format!("grep ^{name}: /proc/{pid}/status")).succeeds();
        line.split_whitespace().skip(1).collect::<Vec<_>>().join(" ")
    };
    for pid in ["self", "1"] {
        assert_eq!(field(ANA, pid, "Uid"), "61000 61000 61000 61000");
        assert_eq!(field(ANA, pid, "Gid"), "61000 61000 61000 61000");
        assert_eq!(field(ANA, pid, "Groups"), "61001");
        assert_eq!(field(ANA, pid, "NoNewPrivs"), "1");
        for set in ["CapPrm", "CapBnd"] {
            assert_eq!(field(ANA, pid, set), "0000000000000000");
            let of_root = u64::from_str_radix(&field(ROOT, pid, set), 16).unwrap();
            let chown = 1;
            let ptrace = 1 << 19;
            let admin = 1 << 21;
            let mknod = 1 << 27;
            assert_eq!(of_root & (chown | ptrace | admin | mknod), chown);
        }
    }
    s.shell(ROOT, "cp /usr/bin/id setuid-id && chmod 4755 setuid-id").succeeds();
    assert_eq!(s.shell(ANA, "./setuid-id -u").succeeds(), "0\n");
    assert_eq!(s.berth_as(ANA, "run -- ./setuid-id -u").succeeds(), "61000\n");
    for user in [ANA, ROOT] {
        s.berth_as(user, "run -- cat /proc/1/mem").fails(1, "Permission denied");
    }
}

fn ROOT_CGROUPS_TheDaemonsStateAndTheHostsServicesAreOutOfReach(s: &Sandbox) {
    // This hides the host's /run, in this test's mount namespace only.
    s.mount_tmpfs("/run", "mode=755");
    s.shell(ROOT, "mkdir -p /run/user/0 /run/dbus /run/other && touch /run/user/0/bus /run/dbus/bus /run/other/file").succeeds();
    let _docker = UnixListener::bind("/run/docker.sock").unwrap();
    let _up = s.up("");
    let look = "find state/agent state/master /run/user /run/dbus /run/other -mindepth 1; find /run -type s";
    assert!(s.shell(ROOT, look).succeeds().contains("identity.json"));
    assert_eq!(
        s.job(ROOT, "run", &format!("{look} -exec test -S {{}} ';' -print")).succeeds(),
        "/run/other/file\n"
    );
    s.shell(ANA, "ls state/master").fails(2, "Permission denied");
    s.shell(ANA, "ls state/agent").fails(2, "Permission denied");
}

fn ROOT_CGROUPS_TasksShareNeitherProcessesNorSharedMemory(s: &Sandbox) {
    let _up = s.up("");
    let mut first = s.job(ANA, "run", "touch /dev/shm/mine && ipcmk -M 4096 && read stop").start();
    first.line();
    let seen = s
        .job(ANA, "run", "ls /dev/shm; tail -n +2 /proc/sysvipc/shm; echo $$ /proc/[0-9]*")
        .succeeds();
    let shell = seen.split(' ').next().unwrap();
    assert_eq!(seen, format!("{shell} /proc/1 /proc/{shell}\n"));
    first.finish();
}

fn ROOT_CGROUPS_PYTHON_STRACE_SeccompRefusesWhatNoTaskNeedsAndSparesDebuggers(s: &Sandbox) {
    let _up = s.up("");
    const X32: libc::c_long = 0x4000_0000;
    // Returns the errno of each call, outside a task and inside one. The arguments are invalid, so
    // no call has an effect, and root gets EPERM (1) only from the seccomp filter.
    let errors = |calls: &[libc::c_long]| {
        let program = format!(
            "import ctypes\nc = ctypes.CDLL(None, use_errno=True)\n\
             for n in {calls:?}: c.syscall(n, *[ctypes.c_long(-1)] * 5); print(ctypes.get_errno())"
        );
        let in_task = s.berth("run -- /usr/bin/python3 -c").arg(&program).succeeds();
        (s.command(ROOT, "/usr/bin/python3").args(["-c", &program]).succeeds(), in_task)
    };
    let refused = [
        libc::SYS_bpf,
        libc::SYS_mount,
        libc::SYS_umount2,
        libc::SYS_finit_module,
        libc::SYS_kexec_load,
        libc::SYS_init_module,
        libc::SYS_acct,
        libc::SYS_mount | X32,
    ];
    let (in_shell, in_task) = errors(&refused);
    assert_eq!(in_task, "1\n".repeat(refused.len()));
    assert!(in_shell.lines().take(3).all(|errno| errno != "1"), "{in_shell}");
    let (in_shell, in_task) =
        errors(&[libc::SYS_perf_event_open, libc::SYS_process_vm_readv, libc::SYS_mbind]);
    assert_eq!(in_task, in_shell);
    s.berth_as(ANA, "run -- strace -e trace=exit_group true").fails(0, "exit_group(0)");
}
