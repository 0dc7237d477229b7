//! What tasks leave on a host is bounded, and is removed in the end.

use std::fs;

use crate::support::{ANA, CommandExt, Layer, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_OutputThatCannotBeRemovedStopsNoOtherExpiry,
    ROOT_CGROUPS_OldTemporaryFoldersAreRemovedUnlessTheirTaskRuns,
    ROOT_CGROUPS_IMAGES_AnImagesWritableLayerHasALimit,
];

fn ROOT_CGROUPS_OutputThatCannotBeRemovedStopsNoOtherExpiry(s: &Sandbox) {
    let _master = s.master("");
    let agent = s.agent("");
    s.berth("run -- true").succeeds();
    drop(agent);
    let oldest = "state/agent/ended/00000000-0000-4000-8000-000000000000";
    s.mount_tmpfs(&format!("{oldest}/mounted"), "mode=755");
    s.shell(ROOT, &format!("touch -d '1 minute ago' {oldest}")).succeeds();
    let mut agent = s.agent("--keep-output 1s");
    agent.until("removed the output of 1 attempt");
    assert!(agent.log.contains("cannot remove"), "{}", agent.log);
    s.shell(ROOT, &format!("umount {oldest}/mounted")).succeeds();
}

fn ROOT_CGROUPS_OldTemporaryFoldersAreRemovedUnlessTheirTaskRuns(s: &Sandbox) {
    let _master = s.master("");
    let agent = s.agent("");
    let script = "touch $TMPDIR/file; echo $TMPDIR";
    let [old, recent] = [(); 2].map(|()| s.job(ANA, "run", script).succeeds());
    assert!(s.executors().iter().all(|executor| executor.exits()));
    let mut running = s.job(ANA, "run", &format!("{script}; cat")).start();
    let in_use = running.line();
    drop(agent);
    fs::create_dir("/var/tmp/not-ours").unwrap();
    let others = "/var/tmp/berth-task-00000000";
    s.shell(ROOT, &format!("mkdir -p {others}/d; touch {others}/d/f; chown {ANA} {others}"))
        .succeeds();
    let age = format!("touch -d '11 days ago' /var/tmp/not-ours {others} {in_use} {old}");
    s.shell(ROOT, &format!("{age} touch -d '2 hours ago' {recent}")).succeeds();

    let _agent = s.agent("").ready("removed 1 temporary folder");
    let exist =
        [&*old, &recent, &in_use, "/var/tmp/not-ours"].map(|dir| s.path(dir.trim()).exists());
    assert_eq!(exist, [false, true, true, true]);
    assert!(s.path(others).join("d/f").exists());
    running.finish().exits(0, "");
}

fn ROOT_CGROUPS_IMAGES_AnImagesWritableLayerHasALimit(s: &Sandbox) {
    s.make_image("a", "", [Layer::base()]);
    let _up = s.up("--max-writable 8M");
    let write = |mib: u32| format!("head -c {} /dev/zero >/tmp/file; exec sleep 600", mib << 20);
    let within = s.job(ANA, "submit --image oci:images:a", &write(4)).succeeds();
    s.wait(&format!("{within} --state RUNNING"));
    let over = s.job(ANA, "run --image oci:images:a", &write(16)).run();
    assert!(over.code != 0 && over.stderr.contains("(DISK_LIMIT)"), "{}", over.stderr);
    assert_eq!(s.show(1)["state"], "RUNNING");
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
}
