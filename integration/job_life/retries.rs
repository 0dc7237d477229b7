//! `--each` and `berth retry`.

use super::submit;
use crate::support::{ANA, BEN, CommandExt, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_FailedPointsOfASweepRunAgainAsTheyWere,
    ROOT_CGROUPS_AnEnvironmentIsKeptOnlyForAWhile,
];

fn ROOT_CGROUPS_FailedPointsOfASweepRunAgainAsTheyWere(s: &Sandbox) {
    let master = s.master("");
    let _agent = s.agent("");
    s.write("rates", "0.1\r\n\r\nbad; $(one) {}\r\n0.3\r\nbad two\r\n");
    let script = r#"echo "$BERTH_TASK_INDEX/$BERTH_TASK_COUNT [$1] [$BERTH_ITEM] $SECRET $EXTRA $PWD"
        case $1 in *two*) [ "$EXTRA" = 2 ] ;; *bad*) [ "$BERTH_MEM_MIB" ] ;; esac"#;
    let mut sweep = s.job(ANA, "submit --each rates --gpus 1 -w /var -e EXTRA=0", script);
    sweep.args(["sh", "lr={}"]).env("SECRET", "first").succeeds();
    s.berth("wait 1").fails(1, "");
    assert!(s.berth("ps --all").succeeds().contains("2 done, 2 failed"));
    master.crash();
    let _master = s.master("");

    s.berth_as(BEN, "retry 1").fails(1, "only its owner");
    s.berth("retry 1").fails(1, "only its owner may retry it");
    let ran = s.berth_as(ANA, "retry 1 --mem 64M -e EXTRA=1").env("SECRET", "second").run();
    assert_eq!((ran.stdout(), ran.stderr), ("2\n".to_owned(), String::new()));
    s.berth("wait 2").fails(1, "");
    let expected = "1/4 [lr=bad; $(one) {}] [bad; $(one) {}] first 1 /var\n3/4 [lr=bad two] [bad two] first 1 /var\n";
    assert_eq!(s.berth("logs 2").succeeds(), expected);
    let job = s.show(2);
    assert_eq!((job["retry_of"].as_u64(), job["resources"]["gpus"].as_u64()), (Some(1), Some(1)));
    assert!(s.berth_as(BEN, "show --json 2").json()["tasks"][0]["item"].is_null());

    s.berth_as(ANA, "retry 2 -e EXTRA=2").succeeds();
    s.wait("3");
    assert_eq!(s.berth("logs 3").succeeds(), "3/4 [lr=bad two] [bad two] first 2 /var\n");
    s.berth_as(ANA, "retry 3").fails(1, "nothing to retry");
    // A job that has completed keeps no environment.
    s.berth_as(ANA, "retry 3 --all -e EXTRA=2").env("SECRET", "third").fails(0, "has this shell's");
    s.wait("4");
    assert_eq!(s.berth("logs 4").succeeds(), "3/4 [lr=bad two] [bad two] third 2 /var\n");
}

fn ROOT_CGROUPS_AnEnvironmentIsKeptOnlyForAWhile(s: &Sandbox) {
    let master = s.master("");
    submit(s, "-e SECRET=in-the-store", "true");
    s.berth_as(ANA, "retry 1").fails(1, "has not ended");
    s.berth("kill 1").succeeds();
    drop(master);
    let is_stored = || s.shell(ROOT, "grep -rq in-the-store state/master").run().code == 0;
    assert!(is_stored());

    let master = s.master("--keep-environments 1ms");
    while !s.berth_as(ANA, "retry 1 --dry-run").run().stderr.contains("no longer kept") {}
    drop(master);
    assert!(!is_stored());
}
