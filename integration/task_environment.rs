//! Ordinary programs behave in a task as they do in a shell, for root and for another user.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use crate::support::{ANA, CommandExt, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_ScriptsBehaveAsInAShell,
    ROOT_CGROUPS_InputAndOutputPassByteForByte,
    ROOT_CGROUPS_PYTHON_MultiprocessingAndTerminalsWork,
    ROOT_CGROUPS_ChildrenLeftBehindEndWithTheTask,
    ROOT_CGROUPS_ATaskStartsWithTheCallersSettingsAndNothingElse,
    ROOT_CGROUPS_MountsThatTheHostMakesLaterReachATask,
    ROOT_CGROUPS_TheOutputFileIsOpenedAsTheUser,
];

fn ROOT_CGROUPS_ScriptsBehaveAsInAShell(s: &Sandbox) {
    let _up = s.up("");
    s.shell(ROOT, "echo 'echo no interpreter line' >script && chmod 755 script").succeeds();
    let scripts = [
        "yes | head -n 2",
        "seq 1000 | sort -rn | head -n 1 | tr 0 o",
        "echo out; echo err >&2; exit 7",
        "head -c 3 /dev/zero | od -c; head -c 5 /dev/urandom | wc -c; echo x >/dev/full",
        "id -u; id -G; pwd; umask; hostname",
        "sleep 600 & kill $!; wait $! 2>/dev/null; echo $?",
        "bash -c 'cat <(echo substituted)'",
        "cat; ./script",
    ];
    for user in [ROOT, ANA] {
        for script in scripts {
            let shell = s.shell(user, script).run();
            let task = s.job(user, "run -q", script).run();
            assert_eq!(
                (task.code, task.stdout(), task.stderr),
                (shell.code, shell.stdout(), shell.stderr),
                "{script}"
            );
        }
        let reopened = s
            .job(user, "run -q", "cat /dev/stdin >/dev/stdout; echo err >/dev/stderr")
            .given(b"in".into());
        assert_eq!((reopened.stdout().as_str(), reopened.stderr.as_str()), ("in", "err\n"));
        assert_eq!(s.berth_as(user, "run -- ./script").succeeds(), "no interpreter line\n");
        s.job(user, "run", "kill -SEGV $$").fails(139, "(SIGNAL): killed by SIGSEGV");
        s.job(user, "run", "kill -40 $$").fails(168, "killed by signal 40");
        // Init passes a signal on to the command.
        s.job(user, "run", "trap 'exit 9' USR1; kill -USR1 1; sleep 600 & wait").fails(9, "");
    }
}

fn ROOT_CGROUPS_InputAndOutputPassByteForByte(s: &Sandbox) {
    let _up = s.up("");
    let mut random = fastrand::Rng::with_seed(1);
    let bytes: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(5 << 20).collect();
    for (job, user) in [(1, ROOT), (2, ANA)] {
        assert!(s.berth_as(user, "run -- cat").given(bytes.clone()).exits(0, "").bytes == bytes);
        assert!(s.berth_as(user, &format!("logs {job}")).run().bytes == bytes);
    }
    assert_eq!(s.berth("run -- head -c 3").given(bytes.clone()).exits(0, "").bytes, bytes[..3]);

    let mut dialogue = s.job(ANA, "run", "while read line; do echo got $line; done").start();
    for word in ["one", "two"] {
        dialogue.send(word);
        assert_eq!(dialogue.line(), format!("got {word}"));
    }
    dialogue.finish().exits(0, "");

    let odd = OsStr::from_bytes(b"\xff $HOME *\n");
    let mut run = s.job(ANA, "run", "printf %s \"$0$ODD\"");
    assert_eq!(run.arg(odd).env("ODD", odd).run().bytes, odd.as_bytes().repeat(2));
}

fn ROOT_CGROUPS_PYTHON_MultiprocessingAndTerminalsWork(s: &Sandbox) {
    let _up = s.up("");
    let program = "
import multiprocessing, os
from multiprocessing import shared_memory
if __name__ == '__main__':
    for method in ('fork', 'spawn'):
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(sum(pool.map(abs, range(-100, 0))))
    block = shared_memory.SharedMemory(create=True, size=100 << 20)
    block.buf[::4096] = bytes([1]) * (25 << 10)
    block.close()
    block.unlink()
    leader, follower = os.openpty()
    os.write(leader, b'typed\\n')
    print(os.read(os.open(os.ttyname(follower), os.O_RDONLY | os.O_NOCTTY), 5).decode())
";
    s.write("program.py", program);
    for user in [ROOT, ANA] {
        let ran = s.berth_as(user, "run -q -- /usr/bin/python3 program.py").run();
        assert_eq!(
            (ran.code, ran.stdout().as_str(), ran.stderr.as_str()),
            (0, "5050\n5050\ntyped\n", "")
        );
    }
}

fn ROOT_CGROUPS_ChildrenLeftBehindEndWithTheTask(s: &Sandbox) {
    let _up = s.up("");
    for user in [ROOT, ANA] {
        let script = "sleep 601 & trap '' TERM; (setsid sleep 601 &); echo done";
        assert_eq!(s.job(user, "run --grace 100ms", script).succeeds(), "done\n");
        assert!(s.processes("sleep 601").is_empty());
    }
    // A child that is only writing the last of the output gets to finish.
    let mut run = s
        .job(ANA, "run", "exec bash -c 'exec > >(exec cat); echo first; read go; echo last words'")
        .start();
    assert_eq!(run.line(), "first");
    assert_eq!(run.finish().exits(0, "").stdout(), "last words\n");
}

fn ROOT_CGROUPS_ATaskStartsWithTheCallersSettingsAndNothingElse(s: &Sandbox) {
    let flags = s.host_flags("--name node1 --state-dir state --socket master.sock");
    let untidy_start = format!(
        "trap '' HUP USR2; exec 7</etc/passwd; umask 077; OF_AGENT=1 exec berth up {flags}"
    );
    let _up = crate::support::Daemon::spawn(&mut s.shell(ROOT, &untidy_start))
        .ready("registered with the master");

    let signals = s.berth_as(ANA, "run -- grep -E ^Sig(Blk|Ign) /proc/self/status").succeeds();
    assert_eq!(signals, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
    // Descriptor 3 is the directory that `ls` is reading.
    assert_eq!(s.berth_as(ANA, "run -- ls /proc/self/fd").succeeds(), "0\n1\n2\n3\n");
    let limits = "umask 027; ulimit -n 700; ulimit -Sn 300; berth run -- sh -c 'umask; ulimit -Sn; ulimit -Hn'";
    assert_eq!(s.shell(ANA, limits).succeeds(), "0027\n300\n700\n");

    let mut run = s.berth_as(ANA, "run --gpus 2 --env SET=a=b --env OLD=new -- env");
    let printed = run
        .env("OLD", "old")
        .env("SSH_AUTH_SOCK", "/gone")
        .env("CUDA_VISIBLE_DEVICES", "3")
        .succeeds();
    let variables: Vec<&str> = printed
        .lines()
        .filter(|v| !v.starts_with("PATH=") && !v.starts_with("BERTH_MASTER="))
        .collect();
    let gpus = format!("BERTH_GPUS={},{}", crate::support::GPUS[0].1, crate::support::GPUS[1].1);
    let value = |prefix: &str| variables.iter().find_map(|v| v.strip_prefix(prefix)).unwrap();
    let port = value("MASTER_PORT=");
    let folder = value("TMPDIR=");
    let defaults = format!(
        "BERTH_DEFAULTS=OMPI_MCA_hwloc_base_binding_policy=none;\
         PRTE_MCA_hwloc_default_binding_policy=none;MASTER_PORT={port};PET_MASTER_PORT={port};\
         TMPDIR={folder};"
    );
    let expected = [
        "BERTH_AGENT=node1",
        "BERTH_ATTEMPT=1",
        "BERTH_CPUS=1",
        &defaults,
        &gpus,
        "BERTH_JOB=4",
        "BERTH_PORTS=",
        "BERTH_TASK=4.0",
        "BERTH_TASK_COUNT=1",
        "BERTH_TASK_INDEX=0",
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
        "CUDA_MPS_LOG_DIRECTORY=/dev/shm/nvidia-mps-log",
        "CUDA_MPS_PIPE_DIRECTORY=/dev/shm/nvidia-mps",
        "CUDA_VISIBLE_DEVICES=0,1",
        &format!("MASTER_PORT={port}"),
        "OLD=new",
        "OMPI_MCA_hwloc_base_binding_policy=none",
        &format!("PET_MASTER_PORT={port}"),
        "PRTE_MCA_hwloc_default_binding_policy=none",
        "PYTHONUNBUFFERED=1",
        "SET=a=b",
        &format!("TMPDIR={folder}"),
    ];
    assert_eq!(variables, expected);
    assert_eq!(s.berth_as(ANA, "run --workdir driver -- ls gpus").succeeds(), "gpus\n");
}

fn ROOT_CGROUPS_MountsThatTheHostMakesLaterReachATask(s: &Sandbox) {
    let _up = s.up("");
    let mut run = s.job(ANA, "run", "echo started; read go; cat home/file").start();
    run.line();
    s.mount_tmpfs("home", "mode=755");
    s.write("home/file", "automounted");
    assert_eq!(run.finish().exits(0, "").stdout(), "automounted");
}

fn ROOT_CGROUPS_TheOutputFileIsOpenedAsTheUser(s: &Sandbox) {
    let _up = s.up("");
    s.shell(ANA, "echo before >1-0.log").succeeds();
    let ran = s
        .job(
            ANA,
            "run --tasks 2 --output %j-%t.log",
            "echo task $BERTH_TASK_INDEX >&$((BERTH_TASK_INDEX + 1))",
        )
        .run();
    assert_eq!(ran.exits(0, "task 1").stdout(), "task 0\n");
    assert_eq!(
        (s.read("1-0.log").as_str(), s.read("1-1.log").as_str()),
        ("before\ntask 0\n", "task 1\n")
    );
    assert_eq!(s.shell(ROOT, "stat -c %u 1-1.log").succeeds(), "61000\n");

    s.shell(ROOT, "echo kept >roots && ln -s roots link").succeeds();
    s.berth_as(ANA, "run --output link -- echo overwritten").fails(125, "Permission denied");
    assert_eq!(s.read("roots"), "kept\n");
    s.berth_as(ANA, "run -q --output /dev/full -- echo lost")
        .fails(0, "some output could not be written");

    // Nobody reads this FIFO, so the launch is stuck until it is killed.
    s.make_gate("stuck");
    let job = s.submit("--output stuck", "true");
    s.wait(&format!("{job}.0 --state TASK_STARTING"));
    s.berth(&format!("kill {job}")).succeeds();
    s.wait(&format!("{job} --state KILLED"));
}
