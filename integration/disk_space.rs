//! Disk space: output is capped, old output and jobs expire, and the daemons survive a full disk.

use serde_json::json;

use crate::support::{ANA, CommandExt, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_UnreadOutputKeepsItsHeadAndTailAndNeverBlocks,
    ROOT_CGROUPS_ASlowReaderBlocksTheTaskAndLosesNoOutput,
    ROOT_CGROUPS_OldOutputAndOldJobsExpire,
    ROOT_CGROUPS_AFullDiskRefusesJobsKeepsTasksAndRecovers,
    ROOT_CGROUPS_EndlessOutputLeavesSpaceForRecordsAndIsRemovedLater,
];

/// What `seq COUNT` prints.
fn numbers(count: u32) -> String {
    (1..=count).map(|n| format!("{n}\n")).collect()
}

fn ROOT_CGROUPS_UnreadOutputKeepsItsHeadAndTailAndNeverBlocks(s: &Sandbox) {
    let _up = s.up("--max-output 64K");
    s.submit("--output whole", "seq 200000");
    s.wait("1");
    let all = numbers(200_000);
    let logs = s.berth("logs 1").fails(0, "were dropped");
    let (head, tail) = logs.bytes.split_at(16 << 10);
    assert!(all.as_bytes().starts_with(head) && all.as_bytes().ends_with(tail));
    assert!((56 << 10..=64 << 10).contains(&logs.bytes.len()));
    let dropped = all.len() - logs.bytes.len();
    assert_eq!(
        logs.stderr,
        format!("berth: {dropped} bytes of task 1.0's stdout were dropped here\n")
    );
    assert!(s.read("whole") == all);
}

fn ROOT_CGROUPS_ASlowReaderBlocksTheTaskAndLosesNoOutput(s: &Sandbox) {
    let mut master = s.master("");
    let mut agent = s.agent("--max-output 1M");
    // This writes far more than the cap and all buffers hold, and the test reads one line for now.
    let flood = "seq 4000000; touch finished-$BERTH_JOB";
    let mut slow = s.job(ANA, "run -q", flood).start();
    slow.line();
    // The same work with no reader finishes, although it starts later.
    s.submit("", flood);
    s.wait("2");
    // Output that is in flight when a daemon dies must not be lost either.
    master.kill();
    let _master = s.master("");
    agent.kill();
    let _agent = s.agent("--max-output 1M");
    s.submit("", flood);
    s.wait("3");
    assert!(!s.path("finished-1").exists());
    let ran = slow.finish().exits(0, "");
    assert!(ran.stderr.is_empty() && ran.stdout() == numbers(4_000_000)[2..]);

    // Once its reader has died, a task is no longer blocked.
    let mut lost = s.job(ANA, "run -q", flood).start();
    lost.line();
    lost.process.kill();
    s.wait("4");
}

fn ROOT_CGROUPS_OldOutputAndOldJobsExpire(s: &Sandbox) {
    let master = s.master("");
    let mut agent = s.agent("--keep-output 1s");
    s.berth("run -- echo old").succeeds();
    agent.until("removed the output of 1 attempt");
    s.berth("logs 1").fails(1, "it has expired");
    s.submit("--gpus 5", "true");

    drop(master);
    let _master = s.master("--keep-jobs 1s").ready("removed 1 ended job");
    s.berth("show 1").fails(1, "there is no job 1");
    s.berth("events --after 7").fails(1, "some events after 7 have expired");
    let kept = s.berth("events --json").succeeds();
    assert_eq!(kept, s.berth("events --json --after 8").succeeds());
    assert_eq!(kept.lines().count(), 2);
    assert_eq!(s.submit("--gpus 5", "true"), 3);
}

fn ROOT_CGROUPS_AFullDiskRefusesJobsKeepsTasksAndRecovers(s: &Sandbox) {
    s.mount_tmpfs("state", "size=48m");
    let mut master = s.master("");
    let agent = s.agent("");
    s.make_gate("gate");
    s.submit("--gpus 4", "read x <gate; echo nowhere to go; exit 9");
    s.submit("--gpus 1", "true");
    s.wait("1 --state RUNNING");
    let task = s.cgroups.processes().into_iter().find(|process| process.name() == "init").unwrap();
    let large = [3, 4, 5].map(|_| s.submit("--gpus 5 --tasks 10000", "true"));
    let small = s.submit("--gpus 5", "true");
    s.shell(ROOT, "cat /dev/zero >state/filler").fails(1, "No space left");

    s.berth("submit -- true").fails(1, "is full\n  help: free some space");
    agent.crash();
    let _agent = s.agent("");
    assert_eq!(s.berth("ps --json").json()[0]["state"], "RUNNING");
    // The store keeps some spare space: enough to kill a small job, but not all the large ones.
    s.berth(&format!("kill {small}")).succeeds();
    let refused = large
        .map(|job| s.berth(&format!("kill {job}")).run())
        .into_iter()
        .find(|ran| ran.code != 0);
    refused.unwrap().exits(1, "nothing was stored");
    master.until("is full");
    s.open_gate("gate");
    assert!(task.exits());

    std::fs::remove_file(s.path("state/filler")).unwrap();
    s.wait("2");
    assert_eq!(s.show(1)["tasks"][0]["exit_code"], json!(9));
    let logs = s.berth("logs 1").fails(0, "");
    assert!(
        logs.stdout() == "nowhere to go\n" || logs.stderr.contains("14 bytes of task 1.0's stdout")
    );
    s.berth("kill 3 4 5").succeeds();
    s.berth("run -- true").succeeds();
}

fn ROOT_CGROUPS_EndlessOutputLeavesSpaceForRecordsAndIsRemovedLater(s: &Sandbox) {
    s.mount_tmpfs("state", "size=32m");
    let mut up = s.up("");
    s.make_gate("full");
    s.submit("", "head -c 64M /dev/zero; echo >full; exec yes");
    s.shell(ROOT, "cat full").succeeds();
    s.berth("run --gpus 1 --tasks 5 -- true").succeeds();
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
    while s.berth("logs --tail 0 1").run().code == 0 {
        up.until("removed the output of");
    }
    assert_eq!(s.berth("run -- echo room again").succeeds(), "room again\n");
}
