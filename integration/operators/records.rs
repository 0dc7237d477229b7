//! Reports and backups.

use std::os::unix::fs::MetadataExt;

use serde_json::json;

use super::kill;
use crate::support::{ANA, BEN, CommandExt, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_AReportCoversItsPeriodAndKeepsNamesAsText,
    ROOT_CGROUPS_ABackupOfARunningMasterCanBeRestored,
];

fn ROOT_CGROUPS_AReportCoversItsPeriodAndKeepsNamesAsText(s: &Sandbox) {
    s.write("passwd", &format!("root:x:0:0::/:/bin/sh\n=1+1:x:{ANA}:{ANA}::/:/bin/sh\n"));
    s.shell(ROOT, "mount --bind passwd /etc/passwd").succeeds();
    let _up = s.up("");
    s.job(ANA, "run --gpus 2 --cpus 6", "sleep 0.2").succeeds();
    let between = jiff::Timestamp::now();
    s.job(BEN, "run --cpus 1", "sleep 0.2").succeeds();
    let report = |flags: &str| s.berth(&format!("usage --json {flags}")).json();
    let before = report(&format!("--to {between}"));
    let [gpu_hours, cpu_hours] =
        ["granted_gpu_hours", "cpu_hours"].map(|key| before[0][key].as_f64().unwrap());
    assert!(
        (cpu_hours / gpu_hours - 3.0).abs() < 0.1 && before[0]["mean_wait_seconds"].is_number(),
        "{before}"
    );
    assert_eq!(json!([before[0]["user"], before[1]]), json!(["=1+1", null]));
    let after = report(&format!("--from {between} --by user"));
    assert_eq!(
        json!([after[0]["user"], after[0]["granted_gpu_hours"], after[1]]),
        json!(["62000", 0.0, null])
    );
    let by_queue = report("--by queue");
    assert_eq!(json!([by_queue[0]["granted_gpu_hours"], by_queue[1]]), json!([gpu_hours, null]));

    let csv = s.berth("usage --by day,user --csv").succeeds();
    assert!(csv.starts_with("day,user,granted_gpu_hours,") && csv.contains(",'=1+1,"), "{csv}");
    s.berth("usage --from +1h").fails(1, "must be in the past");
}

fn ROOT_CGROUPS_ABackupOfARunningMasterCanBeRestored(s: &Sandbox) {
    let master = s.master("");
    s.submit("--env KEPT=yes", "echo $KEPT");
    s.berth_as(ANA, "backup stolen.db").fails(1, "only root");
    for other in ["state", "state/master/berth.db", "driver/gpus"] {
        s.berth(&format!("backup {other}")).fails(1, "is not an earlier backup");
    }
    s.berth("backup copy.db").succeeds();
    s.berth("backup copy.db").succeeds();
    assert_eq!(s.path("copy.db").metadata().unwrap().mode() & 0o777, 0o600);
    assert!(!s.path("stolen.db").exists());
    kill(s, "1");
    drop(master);

    s.shell(ROOT, "rm state/master/berth.db*; cp copy.db state/master/berth.db").succeeds();
    let _daemons = (s.master(""), s.agent(""));
    assert_eq!(s.berth("logs -f 1").succeeds(), "yes\n");
}
