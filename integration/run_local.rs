//! `berth run --local`, which runs a job with no daemon.

use rustix::process::Signal;

use crate::support::{CommandExt, GPUS, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_LocalShowsTheFenceOnSimulatedGpusAndLeavesNothing both,
    ROOT_CGROUPS_LocalEndsItsJobOnAnySignal,
    ROOT_CGROUPS_LocalAndADaemonNeverGrantTheSameGpu,
];

fn assert_tmp_is_empty(s: &Sandbox) {
    assert_eq!(s.shell(ROOT, "ls -A tmp").succeeds(), "");
}

fn ROOT_CGROUPS_LocalShowsTheFenceOnSimulatedGpusAndLeavesNothing(s: &Sandbox) {
    s.mount_tmpfs("tmp", "");
    s.shell(ROOT, "mount -o remount,bind,nodev tmp").succeeds();
    let local = |words: &str| {
        let mut command =
            s.berth(&format!("run --local {} {words}", s.host_flags("--simulate-gpus 2")));
        command.env("TMPDIR", s.path("tmp"));
        command
    };
    let printed = local("--gpus 1 -- berth gpus --probe").succeeds();
    assert_eq!(printed, "/dev/nvidia0  allowed  (simulated)\n/dev/nvidia1  denied   (simulated)\n");
    local("--gpus 3 -- true").fails(125, "it needs 3 gpus, and the most on offer is 2");
    local("-- no-such-program").fails(127, "command not found");
    assert_eq!(local("-- cat").given(b"typed".into()).stdout(), "typed");
    // All must be gone by the time the command exits, and not only a little later.
    assert!(s.cgroups.processes().is_empty() && s.cgroups.descendants().is_empty());
    assert_tmp_is_empty(s);
}

fn ROOT_CGROUPS_LocalEndsItsJobOnAnySignal(s: &Sandbox) {
    s.mount_tmpfs("tmp", "");
    for (signal, code) in [(Signal::INT, 143), (Signal::HUP, 143), (Signal::KILL, -9)] {
        let flags = format!("run --local --gpus 1 {}", s.host_flags(""));
        let mut run =
            s.job(ROOT, &flags, "echo ready; exec sleep 600").env("TMPDIR", s.path("tmp")).start();
        run.line();
        run.process.signal(signal);
        run.finish().exits(code, "");
        s.assert_nothing_is_left();
        assert_tmp_is_empty(s);
    }
}

fn ROOT_CGROUPS_LocalAndADaemonNeverGrantTheSameGpu(s: &Sandbox) {
    let _up = s.up("");
    let start_holder = |words: &str| {
        let mut run = s.job(ROOT, words, "echo $BERTH_GPUS; read stop").start();
        (run.line(), run)
    };
    let (of_daemon, first) = start_holder("run --gpus 1");
    let (of_local, local) = start_holder(&format!("run --local --gpus 2 {}", s.host_flags("")));
    let (of_daemon_later, second) = start_holder("run --gpus 1");
    let [a, b, c, d] = GPUS.map(|gpu| gpu.1);
    assert_eq!([of_daemon, of_local, of_daemon_later], [a, &format!("{b},{c}"), d]);
    assert_eq!(s.berth("gpus --json").json()[1]["state"], "BUSY");

    let waiting = s.submit("--gpus 1", "echo $BERTH_GPUS");
    assert_eq!(s.show(waiting)["message"], "waiting for 1 gpus: node1 has 0 of 4 free");
    local.finish();
    s.wait("3");
    assert_eq!(s.berth("logs 3").succeeds(), format!("{b}\n"));
    first.finish();
    second.finish();
}
