//! A task gets what is true where it runs, and nothing stale from where it was submitted.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::support::{ANA, CommandExt, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_ATaskHasTheCallersSoftLimits,
    ROOT_CGROUPS_AJobThatATaskSubmitsInheritsNothingOfThatTask,
    ROOT_CGROUPS_VariablesSayWhatATaskWasGiven,
    ROOT_CGROUPS_TerminalsBelongToTheGroupTty,
    ROOT_CGROUPS_ThePeakOfMemoryLeavesOutTheFileCache,
    ROOT_CGROUPS_ATailCountsRedrawsAndCoversEarlierAttempts,
];

fn ROOT_CGROUPS_ATaskHasTheCallersSoftLimits(s: &Sandbox) {
    let _up = s.up("");
    let script = "ulimit -Ss unlimited; ulimit -Sf 999999; ulimit -St 5000; ulimit -Sv 99999999
        berth run -- sh -c 'ulimit -Ss; ulimit -Sf; ulimit -St; ulimit -Sv'";
    assert_eq!(s.shell(ANA, script).succeeds(), "unlimited\n999999\n5000\n99999999\n");
}

fn ROOT_CGROUPS_AJobThatATaskSubmitsInheritsNothingOfThatTask(s: &Sandbox) {
    let _up = s.up("");
    let flags = "run --gang hard --tasks 2 --cpu-limit 1 --mem 256M --time 1h";
    let script = "[ $NODE_RANK = 1 ] && exit; echo $TMPDIR; GOMAXPROCS=9 berth run -- env";
    let printed = s.job(ANA, flags, script).succeeds();
    let (own_folder, inner) = printed.split_once('\n').unwrap();
    for stale in ["MASTER_", "NODE_RANK", "PET_", "OMP_NUM", "DEADLINE", "MEM_MIB", own_folder] {
        assert!(!inner.contains(stale), "{stale} is in {inner}");
    }
    assert!(inner.contains("GOMAXPROCS=9\n"), "{inner}");
}

fn ROOT_CGROUPS_VariablesSayWhatATaskWasGiven(s: &Sandbox) {
    let _up = s.up("");
    let script = "echo $BERTH_AGENT $BERTH_CPUS $BERTH_MEM_MIB $OMP_NUM_THREADS $GOMAXPROCS";
    let given = "run --cpus 0.5 --mem 1G --cpu-limit 1.5 -e GOMAXPROCS=7";
    assert_eq!(s.job(ANA, given, script).succeeds(), "node1 0.5 1024 2 7\n");
    assert_eq!(s.job(ANA, "run", script).succeeds(), "node1 1\n");

    let in_an_hour = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 3600;
    let earliest = in_an_hour();
    let deadline = s.job(ANA, "run --time 1h", "printf $BERTH_DEADLINE").succeeds();
    assert!((earliest..=in_an_hour()).contains(&deadline.parse().unwrap()), "{deadline}");
}

fn ROOT_CGROUPS_TerminalsBelongToTheGroupTty(s: &Sandbox) {
    let _up = s.up("");
    let printed = s.job(ANA, "run", "exec 3<>/dev/ptmx; stat -c '%u %g %a' /dev/pts/0").succeeds();
    assert_eq!(printed, "61000 5 620\n");
}

fn ROOT_CGROUPS_ThePeakOfMemoryLeavesOutTheFileCache(s: &Sandbox) {
    let _up = s.up("--sample-interval 100ms");
    // The sandbox's own files are in memory, and so are no cache.
    let disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let write = format!("dd if=/dev/zero of={}/file bs=1M count=200", disk.path().display());
    s.job(ROOT, "run", &write).succeeds();
    s.job(ROOT, "run", "dd if=/dev/zero of=/dev/null bs=200M count=1").succeeds();
    let peaks =
        [1, 2].map(|job| s.show(job)["tasks"][0]["usage"]["peak_memory_mib"].as_u64().unwrap());
    assert!(peaks[0] < 60 && (200..260).contains(&peaks[1]), "{peaks:?}");
}

fn ROOT_CGROUPS_ATailCountsRedrawsAndCoversEarlierAttempts(s: &Sandbox) {
    let _up = s.up("");
    s.job(ANA, "run", r"seq 100000 | tr '\n' '\r'; printf done").succeeds();
    assert_eq!(s.berth("logs --tail 2 1").succeeds(), "100000\rdone");

    let script = "if [ $BERTH_ATTEMPT = 1 ]; then seq 5; echo why >&2; exit 1; fi; echo again";
    s.job(ANA, "run --retries 1", script).succeeds();
    let ran = s.berth("logs --tail 3 2").fails(0, "");
    assert_eq!((ran.stdout().as_str(), ran.stderr.as_str()), ("4\n5\nagain\n", "why\n"));
    assert_eq!(s.berth("logs --tail 3 --attempt 2 2").succeeds(), "again\n");
}
