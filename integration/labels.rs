//! `--label` and `--timestamps`: whole lines, each behind its task's id or its time.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use crate::support::{ANA, CommandExt, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_LabelledLinesAreNeverSpliced,
    ROOT_CGROUPS_LabelledLinesStayWholeInAFlood,
    ROOT_CGROUPS_LabelsWorkWithTailAndProgressBars,
    ROOT_CGROUPS_ATimestampIsWhenTheTaskWroteTheLine,
];

fn ROOT_CGROUPS_LabelledLinesAreNeverSpliced(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("gate0");
    s.make_gate("gate1");
    let script = "printf 'whole\nhalf '; read x <gate$BERTH_TASK_INDEX; echo done; printf last >&2";
    let mut run = s.job(ANA, "run -q --label --tasks 2 --gang hard", script).start();
    let mut first = [run.line(), run.line()];
    first.sort();
    assert_eq!(first, ["1.0: whole", "1.1: whole"]);
    for index in [1, 0] {
        s.open_gate(&format!("gate{index}"));
        assert_eq!(run.line(), format!("1.{index}: half done"));
    }
    run.finish().exits(0, "1.0: last\n").exits(0, "1.1: last\n");
    let stored = s.berth("logs --label 1").fails(0, "1.0: last\n1.1: last\n");
    assert_eq!(stored.stdout(), "1.0: whole\n1.0: half done\n1.1: whole\n1.1: half done\n");
    s.berth("run --label -t -- true").fails(2, "--label");
}

fn ROOT_CGROUPS_LabelledLinesStayWholeInAFlood(s: &Sandbox) {
    let _up = s.up("");
    let script = "yes $(printf %0999d $BERTH_TASK_INDEX) | head -n 3000";
    let printed = s.job(ANA, "run --label --tasks 3", script).succeeds();
    assert_eq!(printed.lines().count(), 9000);
    for index in 0..3 {
        let expected = format!("1.{index}: {index:0999}");
        assert_eq!(printed.lines().filter(|line| *line == expected).count(), 3000);
    }
}

fn ROOT_CGROUPS_LabelsWorkWithTailAndProgressBars(s: &Sandbox) {
    let _up = s.up("");
    s.job(ANA, "run --retries 1", r"printf '\r1%%\r2%%\r%s' $BERTH_ATTEMPT; exit 1").fails(1, "");
    assert_eq!(s.berth("logs --label --tail 4 1").succeeds(), "1.0: 1\n1.0: 1%\n1.0: 2%\n1.0: 2\n");
    assert_eq!(s.berth("logs --label --tail 1 -f 1").succeeds(), "1.0: 2\n");
}

fn ROOT_CGROUPS_ATimestampIsWhenTheTaskWroteTheLine(s: &Sandbox) {
    let _up = s.up("");
    s.make_gate("gate");
    let now = || Timestamp::now().as_millisecond();
    let before = now();
    s.submit("", "echo one; read x <gate; echo two");
    let mut following = s.berth("logs -f --timestamps --label 1").env("TZ", "UTC0").start();
    let first = following.line();
    let between = now();
    s.open_gate("gate");
    let second = following.line();
    let after = now();
    following.finish().exits(0, "");
    let time_of = |line: &str, rest| {
        let time: DateTime = line.strip_suffix(rest).unwrap().parse().unwrap();
        TimeZone::UTC.to_timestamp(time).unwrap().as_millisecond()
    };
    let times =
        [before, time_of(&first, " 1.0: one"), between, time_of(&second, " 1.0: two"), after];
    assert!(times.is_sorted(), "{times:?}");
    let stored = s.berth("logs --timestamps --label 1").env("TZ", "UTC0").succeeds();
    assert_eq!(stored, format!("{first}\n{second}\n"));

    // An older executor stores no times.
    s.shell(ROOT, "rm state/agent/*/*/stdout.0.times").succeeds();
    let unknown = "????-??-?? ??:??:??.???";
    assert_eq!(
        s.berth("logs --timestamps 1").succeeds(),
        format!("{unknown} one\n{unknown} two\n")
    );
}
