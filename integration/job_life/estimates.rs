//! When a waiting job should start, as `ps`, `show` and `--dry-run` tell it.

use jiff::Timestamp;
use serde_json::Value;

use super::submit;
use crate::support::{ANA, BEN, CommandExt, Sandbox};

crate::tests![ROOT_CGROUPS_WaitingJobsHaveAPlaceInLineAndAStart];

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

fn ROOT_CGROUPS_WaitingJobsHaveAPlaceInLineAndAStart(s: &Sandbox) {
    let _up = s.up("");
    let dry_run =
        |user, flags: &str| s.job(user, &format!("submit --dry-run {flags}"), "true").succeeds();
    assert!(dry_run(ANA, "--gpus 4").ends_with("it would start now\n"));
    for flags in ["--time 1h", "--time 1h", "--time 1h", "", "--time 1h"] {
        submit(s, &format!("--gpus 4 {flags}"), "exec sleep 600");
    }
    submit(s, "--after 2", "true");
    s.wait("1 --state RUNNING");
    let placed = time(&s.show(1)["tasks"][0]["attempts"][0]["placed"]);
    let estimate = |job: &Value| {
        let Value::Object(waiting) = &job["waiting"] else { return "-".to_owned() };
        let start = &waiting["expected_start"];
        let minutes =
            start.as_str().map(|_| (time(start).duration_since(placed).as_secs() + 1) / 60);
        format!("{}:{minutes:?}", waiting["position"])
    };
    let jobs = s.berth("ps --json").json();
    let estimates: Vec<String> = jobs.as_array().unwrap().iter().map(estimate).collect();
    assert_eq!(
        estimates,
        ["-", "1:Some(60)", "2:Some(120)", "4:Some(180)", "5:None", "3:Some(120)"]
    );

    let listing = s.berth_as(ANA, "ps --me").succeeds();
    for text in
        [" left", "second in line, about ", "5th in line, no estimate: job 4 has no time limit"]
    {
        assert!(listing.contains(text), "{listing}");
    }
    assert_eq!(s.berth_as(BEN, "ps --me").succeeds().lines().count(), 1);
    assert!(dry_run(ANA, "--gpus 4").contains("no estimate: job 4 has no time limit"));
    assert!(dry_run(BEN, "--gpus 4").contains("it would wait: first in line, about "));
    s.berth_as(BEN, "kill --state ACCEPTED").fails(0, "killed 0 job(s), and left 5");
    s.berth_as(ANA, "kill --me").succeeds();
    s.wait("1 --state KILLED");
}
