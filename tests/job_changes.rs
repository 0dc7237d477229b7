//! Changes to jobs that wait, with a master and no agent.

#[allow(dead_code)]
mod common;

use std::fs;

use common::{Master, assert_exits, berth};
use serde_json::json;

fn master() -> Master {
    Master::start_in(tempfile::tempdir().unwrap())
}

/// The flags that `berth submit --help` lists and a stored job has no trace of.
const NOT_IN_A_SPEC: [&str; 8] =
    ["master", "json", "env", "file", "snapshot", "dry-run", "help", "mig"];

#[test]
fn a_jobs_spec_is_a_job_file_that_has_every_flag_and_gives_the_same_job() {
    let master = master();
    fs::write(master.dir.path().join("lines"), "a: b\n- \"c\" #\x1b\n").unwrap();
    master.succeeds("submit true");
    let mut keys = Vec::new();
    for flags in [
        "--gpus 2 --gpu-model h100 --gpu-mem 40G --cpus 2 --cpu-limit 1.5 --pin-cpus --mem 1.5G --ports 1 \
         --resources licences:2 --name null --tag a=b:c --workdir /a --output o.%j --error e --nodes 2 --allocate \
         --gang-timeout 1d1s --priority -3 --exclude a,b --feature x --hold --begin +1h \
         --after 1 --after-any 1 --after-failure 1 --time 1h0.5s --warn usr1@5m --resume 2 --grace 1s \
         --stop all --retries 1 --no-requeue --nested --shm-size 1M -- echo ~ [a] {b} - --c=d",
        "--gpu-share 0.5 --each lines --max-running 1 --throttle t=2 --on a --image example.test/a:1 --pull --entrypoint= -v /a:/b:ro",
        "--tasks 3 --gang soft --notify start,fail --mig 1g.10gb true",
    ] {
        let spec_of = |job: String| {
            let spec = master.succeeds(&format!("show --spec {job}"));
            spec.split_once('\n').unwrap().1.to_owned()
        };
        let spec = spec_of(master.succeeds(&format!("submit {flags}")));
        assert!(!spec.contains('\x1b'));
        fs::write(master.dir.path().join("job.yaml"), &spec).unwrap();
        assert_eq!(spec_of(master.succeeds("submit -f job.yaml")), spec);
        keys.extend(spec.lines().map(|line| line.split(':').next().unwrap().to_owned()));
    }
    assert_eq!(master.json("show --json 5")["tasks"][1]["item"], "- \"c\" #\x1b");
    // These need an agent, so the root suite looks for their keys.
    keys.extend(["exclusive", "reservation"].map(str::to_owned));
    assert_exits(&mut berth(&master.dir, "submit --exclusive true"), 1, "no registered agent");
    assert_exits(
        &mut berth(&master.dir, "submit --exclusive --gpu-share 0.1 true"),
        2,
        "whole GPUs",
    );
    let help = master.succeeds("submit -h");
    let options =
        help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    let flags: Vec<&str> =
        options.map(|line| line.split("--").nth(1).unwrap().split(' ').next().unwrap()).collect();
    assert!(flags.len() > 40);
    for flag in flags {
        assert!(
            keys.iter().any(|key| key == flag) || NOT_IN_A_SPEC.contains(&flag),
            "--{flag} is lost"
        );
    }
}

#[test]
fn each_reads_a_file_as_people_save_it() {
    let master = master();
    let path = master.dir.path().join("lines");
    for text in ["a b\n$(c);'\n", "\u{feff}a b\r\n\r\n \t\r\n$(c);'", "\n\na b\r$(c);'\r"] {
        fs::write(&path, text).unwrap();
        let job =
            master.json(&format!("show --json {}", master.succeeds("submit --each lines true")));
        let items: Vec<_> =
            job["tasks"].as_array().unwrap().iter().map(|task| &task["item"]).collect();
        assert_eq!(items, ["a b", "$(c);'"]);
    }
    let long_line = "x".repeat(70_000);
    for (bytes, flags, code, complaint) in [
        (&b"\xff\xfea\0\n\0"[..], "true", 1, "lines: it is not UTF-8"),
        (b" \n\n", "true", 1, "has no line"),
        (b"a\nb\n", "--tasks 3 true", 2, "--each gives 2 tasks"),
        (&b"a\n".repeat(10_001), "true", 1, "1 to 10000 tasks"),
        (long_line.as_bytes(), "echo {}{}", 1, "one argument or variable takes 140000 bytes"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_exits(
            &mut berth(&master.dir, &format!("submit --each lines {flags}")),
            code,
            complaint,
        );
    }
}

#[test]
fn a_job_waits_for_the_ends_that_it_names() {
    let master = master();
    for flags in
        ["", "", "--after-any 1,2", "--after-failure 1,2", "--after 1", "--after-any 5 --hold"]
    {
        master.succeeds(&format!("submit {flags} true"));
    }
    let reasons = || {
        let jobs = master.json("ps --all --json");
        let reason = |job: &serde_json::Value| {
            job["waiting"]["reason"].as_str().or(job["reason"].as_str()).unwrap().to_owned()
        };
        jobs.as_array().unwrap()[2..].iter().map(reason).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(reasons(), "DEPENDENCY DEPENDENCY DEPENDENCY HELD");
    assert_eq!(master.json("show --json 3")["message"], "waiting for job 1, 2 to end");
    master.succeeds("kill 1");
    assert_eq!(reasons(), "DEPENDENCY DEPENDENCY DEPENDENCY_FAILED HELD");
    master.succeeds("kill 2");
    master.succeeds("release 6");
    master.succeeds("submit --after-failure 1 true");
    assert_eq!(
        reasons(),
        "NO_AGENT_FITS NO_AGENT_FITS DEPENDENCY_FAILED NO_AGENT_FITS NO_AGENT_FITS"
    );
    assert_exits(&mut berth(&master.dir, "submit --after-any 99 true"), 1, "there is no job 99");
}

#[test]
fn kill_and_ps_choose_the_same_jobs_and_wait_takes_several() {
    let master = master();
    for flags in ["--name a", "--name b", "--name a --after-any 1", "--name c"] {
        master.succeeds(&format!("submit {flags} true"));
    }
    let ids = |filter: &str| {
        let jobs = master.json(&format!("ps --json {filter}"));
        json!(jobs.as_array().unwrap().iter().map(|job| &job["id"]).collect::<Vec<_>>())
    };
    assert_eq!(ids("--me --name a --queue root --state accepted"), json!([1, 3]));
    assert_eq!(ids("--queue def"), json!([]));
    for wrong in ["kill", "kill 1 --me", "kill --user="] {
        assert_exits(&mut berth(&master.dir, wrong), 2, "");
    }
    assert_exits(&mut berth(&master.dir, "kill --user nobody-here"), 0, "killed 0 job(s)");
    assert_exits(&mut berth(&master.dir, "kill --name a --queue Default"), 0, "killed 2 job(s)");
    assert_eq!(ids(""), json!([2, 4]));
    master.succeeds("wait 1 3 --state KILLED");
    assert_exits(&mut berth(&master.dir, "wait 1 3"), 1, "job 3 ended as KILLED");
    assert_exits(&mut berth(&master.dir, "wait 1 2 --timeout 0"), 124, "job 2");
    assert_exits(&mut berth(&master.dir, "wait 2 99"), 1, "there is no job 99");
}

#[test]
fn a_dry_run_stores_nothing() {
    let master = master();
    let said = master.succeeds("submit --dry-run --gpus 1 --time 1h true");
    assert!(
        said.contains("would be admitted") && said.contains("no agent is registered"),
        "{said}"
    );
    let held = master.json("submit --dry-run --json --hold true");
    assert_eq!((&held["id"], &held["waiting"]["reason"]), (&json!(null), &json!("HELD")));
    assert_exits(&mut berth(&master.dir, "submit --dry-run --queue none true"), 1, "no queue");
    assert_eq!(master.succeeds("events"), "");
    assert_eq!(master.succeeds("submit true"), "1\n");
}

#[test]
fn a_likely_mistake_is_pointed_out() {
    let master = master();
    let says = |words: &str, code, text: &str| {
        assert_exits(&mut berth(&master.dir, words), code, text);
    };
    fs::write(master.dir.path().join("lines"), "a\n").unwrap();
    says("submit --each lines --output out-{} true", 0, "use %t");
    says("submit --after 1 4 -- true", 0, "the command is a number");
    says("retry 1", 1, "end it with `berth kill 1`");
    master.succeeds("kill 1");
    says("submit --after 1 true", 0, "job 3 will not run: it comes after job 1");
    says("retry 3", 0, "job 3 came after job 1, and this one waits for none");
    says("retry 1 3", 2, "one job at a time");
}
