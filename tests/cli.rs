//! Tests of the command line that need no root: bad input, and a master with no agent.

mod common;

use common::{Master, assert_exits, berth};
use serde_json::{Value, json};

fn start_master() -> Master {
    Master::start_in(tempfile::tempdir().unwrap())
}

#[test]
fn wrong_usage_is_named_and_exits_with_2() {
    let dir = tempfile::tempdir().unwrap();
    for (words, message) in [
        ("launch", "'launch'"),
        ("run --gpu 1 -- true", "'--gpu'"),
        ("run --gpus 1", "<COMMAND>"),
        ("run --gpus 0.5 -- true", "--gpu-share or --mig"),
        ("run --gpus -1 -- true", "'-1' for '--gpus <N>'"),
        ("submit --cpus 0 -- true", "more than 0"),
        ("submit --mem 4X -- true", "expected a size"),
        ("submit --time 30 -- true", "write 30s or 30m"),
        ("submit --tasks 0 -- true", "--tasks"),
        ("submit --env NAME -- true", "NAME=value"),
        ("submit -e NAME -- true", "NAME=value"),
        ("submit -v a:/data -v b:/data/ -- true", "two volumes are at `/data/`"),
        ("submit --pull always --image a", "--pull takes no value"),
        ("submit --gpu-model h100 -- true", "need --gpus"),
        ("submit --resources cpus:1;mem:nan -- true", "`mem:nan`"),
        ("submit --resources cpus(a):1 -- true", "has a role"),
        ("submit --gpus 1 --resources gpus:2 -- true", "both give gpus"),
        ("run --simulate-gpus 2 -- true", "--local"),
        ("agent --resources ports:5", "`ports:5`"),
        ("agent --gpu-devices 0,,1", "neither an index"),
        ("agent --device-control v2", "expected v1 or ebpf"),
        ("agent --cgroup-parent ../up", "`..`"),
        ("kill 1.x", "a task such as 42.0"),
        ("wait 1 --state DONE", "`DONE` is not a state of job 1"),
        ("wait 1.0 --state COMPLETED", "TASK_FINISHED"),
        ("ps --state DONE", "ACCEPTED"),
    ] {
        assert_eq!(assert_exits(&mut berth(&dir, words), 2, message), "", "{words}");
    }
}

#[test]
fn without_a_master_a_client_says_what_to_do() {
    let dir = tempfile::tempdir().unwrap();
    for (words, code) in
        [("run -- true", 125), ("submit -- true", 1), ("ps", 1), ("wait 1", 1), ("events -f", 1)]
    {
        assert_exits(&mut berth(&dir, words), code, "no master answers at master.sock");
        assert_exits(
            &mut berth(&dir, words),
            code,
            "`berth up`, or run one job without a daemon with `berth run --local`",
        );
    }
    assert_exits(&mut berth(&dir, "gpus --probe"), 0, "");
}

#[test]
fn a_request_past_a_limit_is_refused_at_once() {
    let master = start_master();
    assert_exits(&mut berth(&master.dir, "submit --tasks 10001 -- true"), 1, "1 to 10000 tasks");
    let large_environment = (0..11).map(|n| (format!("V{n}"), "x".repeat(100_000)));
    assert_exits(
        berth(&master.dir, "run -- true").envs(large_environment),
        125,
        "the limit is 1048576",
    );
    assert_eq!(master.json("ps --all --json"), json!([]));
    assert_eq!(master.succeeds("submit --tasks 10000 -- true"), "1\n");
    assert_eq!(master.json("show --json 1")["tasks"][9999]["id"], "1.9999");
}

#[test]
fn the_default_job_name_omits_a_variables_value() {
    let master = start_master();
    master.succeeds("submit -- TOKEN=se/cret python");
    assert_eq!(master.json("show --json 1")["name"], "TOKEN");
}

#[test]
fn a_job_with_no_agent_waits_says_why_and_can_be_killed() {
    let master = start_master();
    let mut submit = berth(&master.dir, "submit --gpus 1 --cpus 0.25 --mem 1G -- python train.py");
    assert_eq!(
        assert_exits(&mut submit, 0, "warning: job 1 will wait: no agent is registered"),
        "1\n"
    );
    let job = master.json("show --json 1");
    let task = &job["tasks"][0];
    assert_eq!(
        json!([job["name"], job["state"], job["command"], job["started"]]),
        json!(["python", "ACCEPTED", ["python", "train.py"], null])
    );
    assert_eq!(
        json!([task["state"], task["agent"], task["gpus"], task["ports"]]),
        json!(["TASK_PENDING", null, [], []])
    );
    assert_eq!(task["resources"], json!({"cpus": 0.25, "gpus": 1, "mem": 1024}));
    assert_eq!(master.json("ps --json")[0]["message"], "no agent is registered");
    assert_exits(&mut berth(&master.dir, "wait 1 --timeout 0"), 124, "");
    assert_eq!(master.succeeds("logs 1"), "");

    assert_exits(
        &mut berth(&master.dir, "kill 7 1.1 1"),
        1,
        "there is no job 7\nerror: there is no task 1.1",
    );
    master.succeeds("wait 1 --state KILLING");
    for words in
        ["show 7", "wait 7", "logs 7", "events --job 7", "wait 1.1", "show 18446744073709551615"]
    {
        assert_exits(&mut berth(&master.dir, words), 1, "there is no");
    }
    let count = |words: &str| master.json(words).as_array().unwrap().len();
    assert_eq!(count("ps --json"), 0);
    assert_eq!(count("ps --json --all"), 1);
    assert_eq!(count("ps --json --state killed"), 1);
    assert_eq!(count("ps --json --since 1h"), 1);
    assert_eq!(count("ps --json --all --user nobody-at-all"), 0);
}

#[test]
fn events_resume_with_no_gap_and_no_repeat() {
    let master = start_master();
    master.succeeds("submit --tasks 600 -- true");
    let events = |words: &str| -> Vec<Value> {
        master
            .succeeds(&format!("events --json {words}"))
            .lines()
            .map(|line| line.parse().unwrap())
            .collect()
    };
    // The job has one event, and so has each task.
    let all = events("");
    assert!(all.iter().map(|event| event["seq"].as_u64().unwrap()).eq(1..=601));
    assert_eq!(events("--after 255"), all[255..]);
    assert_eq!(events("--after 601"), [] as [Value; 0]);
    assert_exits(&mut berth(&master.dir, "events --after 602"), 1, "there is no event 602");

    let time = all[1]["time"].as_str().unwrap();
    assert!(
        time.len() == 24 && time.ends_with('Z') && time.parse::<jiff::Timestamp>().is_ok(),
        "{time}"
    );
    let expected = json!({"seq": 2, "time": time, "job": 1, "task": "1.0", "attempt": 1,
                          "state": "TASK_PENDING", "reason": null, "message": null, "by": null});
    assert_eq!(all[1], expected);
    assert_eq!(all[0]["task"], Value::Null);
}

#[test]
fn control_characters_in_a_job_are_refused_or_escaped() {
    let master = start_master();
    assert_exits(
        berth(&master.dir, "submit --name").args(["\x1b[2J", "--", "true"]),
        2,
        "control characters",
    );
    assert_exits(berth(&master.dir, "submit --").args(["\x1b[2Jx", "a\rb"]), 0, "");
    for words in ["ps", "show 1"] {
        let shown = master.succeeds(words);
        assert!(shown.contains("\\u{1b}[2Jx") && !shown.contains(['\x1b', '\r']), "{shown}");
    }
}

#[test]
fn the_manual_and_the_completions_have_each_commands_flags() {
    let dir = tempfile::tempdir().unwrap();
    assert_exits(&mut berth(&dir, "manual ."), 0, "");
    let read = |name: &str| std::fs::read_to_string(dir.path().join(name)).unwrap();
    assert!(read("berth-run.1").contains(r"\-\-gpus"));
    assert!(read("berth.bash").contains("--gpus"));
    // Hidden subcommands and `help` are left out.
    assert!(!read("berth.bash").contains("janitor"));
    assert!(!dir.path().join("berth-help.1").exists());
}

#[test]
fn a_waiting_job_has_a_reason_for_scripts_and_no_other_job_has() {
    let master = start_master();
    let waiting = |job| master.json(&format!("show --json {job}"))["waiting"].clone();
    master.succeeds("submit -- true");
    master.succeeds("submit --after 1 -- true");
    let expected = json!({"reason": "NO_AGENT_FITS", "position": null, "expected_start": null});
    assert_eq!(waiting(1), expected);
    assert_eq!(master.json("ps --json")[1]["waiting"]["reason"], "DEPENDENCY");
    master.succeeds("kill 1");
    assert!(waiting(1).is_null() && waiting(2).is_null());
}
