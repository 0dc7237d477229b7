//! Job files (`-f job.yaml`), and job flags that contradict each other.

mod common;

use common::{Master, assert_exits, berth};
use serde_json::json;

#[test]
fn a_job_file_is_read_as_its_flags_would_be_and_flags_override_it() {
    let master = Master::start_in(tempfile::tempdir().unwrap());
    // Submits the file, and returns some fields of the job.
    let submit = |text: &str, flags: &str| {
        std::fs::write(master.dir.path().join("job.yaml"), text).unwrap();
        let id = master.succeeds(&format!("submit -f job.yaml {flags}"));
        let job = master.json(&format!("show --json {id}"));
        json!([job["name"], job["command"], job["resources"], job["task_count"], job["gang"]])
    };
    let plain = "name: 1.10\nnodes: 2\nmem: 1G\nresources: {cpus: 2, disk: 5}\nno-requeue: yes\n\
                 env: [A=1]\ncommand: [echo, no, 007, '', --gpus]\n";
    let command = ["echo", "no", "007", "", "--gpus"];
    let expected = json!(["1.10", command, {"cpus": 2, "disk": 5, "mem": 1024}, 2, "hard"]);
    let saved_on_windows = format!("\u{feff}# a job\n\n{plain}").replace('\n', "\r\n");
    let respelled = plain.replace("1G", "1024").replace("no-requeue", "No_Requeue");
    for text in [plain, &saved_on_windows, &respelled] {
        assert_eq!(submit(text, ""), expected);
    }
    let overridden = json!(["n", ["true"], {"cpus": 3, "disk": 5, "mem": 1024}, 4, "hard"]);
    assert_eq!(submit(plain, "--name n --cpus 3 --tasks 4 -- true"), overridden);
    for (text, flags, resources) in [
        ("cpus: 4", "--resources cpus:2", json!({"cpus": 2})),
        ("gpus: 2", "--resources gpus:0", json!({"cpus": 1})),
        ("mem: 1G", "--resources mem:64", json!({"cpus": 1, "mem": 64})),
        ("gpu-share: 0.5", "--resources gpus:2", json!({"cpus": 1, "gpus": 2})),
        ("resources: {gpus: 1}", "--mig 1g.10gb", json!({"cpus": 1, "mig-1g.10gb": 1})),
        ("resources: {mig-1g.10gb: 1}", "--gpus 1", json!({"cpus": 1, "gpus": 1})),
    ] {
        assert_eq!(submit(text, &format!("{flags} -- true"))[2], resources, "{text}");
    }
    for (text, name) in [("name: null", "true"), ("name: NULL", "true"), ("name: 'null'", "null")] {
        assert_eq!(submit(text, "-- true")[0], name);
    }
}

#[test]
fn a_mistake_in_a_file_is_named_with_its_line() {
    let dir = tempfile::tempdir().unwrap();
    for (text, message) in [
        ("command: [a]\ngpu: 1", "job.yaml:2: unknown key `gpu`"),
        ("command: [a]\n\ntime: 30", "job.yaml:3: invalid value '30' for '--time <DUR>': a bare"),
        ("command: python train.py", "job.yaml:1: `command` is a list"),
        ("command: [a]\ngpus: [1, 2]", "job.yaml:2: expected a single value"),
        ("gpus: 1", "job.yaml has no `command`"),
        ("n\0a\0", "it is not UTF-8"),
        (&"#".repeat(2 << 20), "larger than the limit of 1 MiB"),
    ] {
        std::fs::write(dir.path().join("job.yaml"), text).unwrap();
        assert_exits(&mut berth(&dir, "submit -f job.yaml"), 1, message);
    }
    std::fs::write(dir.path().join("queues.yaml"), "\nmaximum: {gpus: 1}").unwrap();
    let master = "master --state-dir state --socket master.sock --queues queues.yaml";
    assert_exits(&mut berth(&dir, master), 1, "queues.yaml:2: unknown key `maximum`");
}

#[test]
fn flags_that_contradict_each_other_are_wrong_usage() {
    let dir = tempfile::tempdir().unwrap();
    for (flags, message) in [
        ("--nodes 2 --tasks 3", "disagree"),
        ("--gang-timeout 1s", "needs --gang"),
        ("--gang hard --tasks 2 --max-running 1", "--max-running"),
        ("--nodes 2 --on a", "cannot be on one agent"),
    ] {
        assert_exits(&mut berth(&dir, &format!("submit {flags} -- true")), 2, message);
    }
}

#[test]
fn a_job_file_may_come_from_standard_input_and_the_answer_be_json() {
    let master = Master::start_in(tempfile::tempdir().unwrap());
    let given = |text: &str| {
        let path = master.dir.path().join("input");
        std::fs::write(&path, text).unwrap();
        let mut submit = berth(&master.dir, "submit --json -f -");
        submit.stdin(std::fs::File::open(path).unwrap());
        submit
    };
    let printed = assert_exits(&mut given("time: 1-12:00:00\ncommand: [a]"), 0, "");
    let printed: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let job = master.json("show --json 1");
    assert_eq!(json!([job["command"], job["time_limit_ms"]]), json!([["a"], 36 * 3_600_000]));
    assert_eq!(printed["waiting"]["reason"], "NO_AGENT_FITS");
    for field in ["id", "message"] {
        assert_eq!(printed[field], job[field]);
    }
    assert_exits(&mut given("command: [a]\ngpu: 1"), 1, "standard input:2: unknown key `gpu`");
    assert_exits(&mut given(""), 1, "standard input has no `command`");
}
