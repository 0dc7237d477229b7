//! How Berth shows GPU usage: in commands and in metrics.

use std::{io::Write, net::TcpStream};

use serde_json::{Value, json};

use crate::{
    gpu_health::FAST_SAMPLING,
    support::{ANA, CommandExt, Daemon, GPUS, ROOT, Sandbox},
};

crate::tests![
    ROOT_CGROUPS_UsageIsShownLiveAndKeptAfterTheEnd,
    ROOT_CGROUPS_ATaskOnASharedGpuIsShownOnlyItsOwnMemory,
    ROOT_CGROUPS_PROMTOOL_TheAlertsAndTheDashboardUseMetricsThatExist,
    ROOT_CGROUPS_PROMTOOL_MetricsAreValidAndNameTheRightGpu,
];

/// A job name that would run a script, or break the metrics, if it were not escaped.
pub const MARKUP_NAME: &str = "<img/src=x/onerror=document.title=1>\"}";

fn ROOT_CGROUPS_UsageIsShownLiveAndKeptAfterTheEnd(s: &Sandbox) {
    s.tell_driver(0, "use", "50 4000");
    s.tell_driver(1, "use", "0 10");
    let _up = s.up(&format!("{FAST_SAMPLING} --idle-after 1s"));
    s.make_gate("gate");
    let work = "head -c 20000000 /dev/zero >/dev/shm/held; read x <gate";
    for (job, (user, script)) in [(ANA, work), (ROOT, "exec sleep 600")].into_iter().enumerate() {
        s.job(user, "submit --gpus 1", script).succeeds();
        s.wait(&format!("{} --state RUNNING", job + 1));
    }
    let gpus = s.until("gpus", |gpus| gpus[1]["idle"] == true);
    let figures = |gpu: &Value| json!([gpu["utilization"], gpu["memory_used_mib"], gpu["idle"]]);
    assert_eq!(figures(&gpus[0]), json!([50, 4000, false]));
    assert_eq!((&gpus[2]["utilization"], &gpus[2]["state"]), (&Value::Null, &json!("FREE")));
    assert!(s.berth("gpus").succeeds().contains("idle for "));

    s.tell_driver(0, "use", "50 1000");
    let has_shrunk = |job: &Value| job["tasks"][0]["usage"]["gpu_memory_mib"] == 1000;
    assert_eq!(s.until("show 1", has_shrunk)["tasks"][0]["usage"]["gpu_utilization"], 50);
    s.open_gate("gate");
    s.wait("1");
    s.berth("kill 2").succeeds();
    s.wait("2 --state KILLED");
    let usage = &s.show(1)["tasks"][0]["usage"];
    assert_eq!(
        json!([usage["mean_gpu_utilization"], usage["peak_gpu_memory_mib"]]),
        json!([50, 4000])
    );
    assert!(usage["cpu_seconds"].as_f64().unwrap() > 0.0, "{usage}");
    assert!(usage["peak_memory_mib"].as_f64().unwrap() >= 19.0, "{usage}");

    let totals = s.berth("usage --json").json();
    let hours = |row: usize, key: &str| totals[row][key].as_f64().unwrap();
    assert_eq!(json!([totals[0]["user"], totals[0]["queue"]]), json!(["61000", "root.default"]));
    assert!(hours(0, "granted_gpu_hours") >= 1.0 / 3600.0, "{totals}");
    assert!((hours(0, "busy_gpu_hours") / hours(0, "granted_gpu_hours") - 0.5).abs() < 0.01);
    assert_eq!(hours(1, "busy_gpu_hours"), 0.0);
}

fn ROOT_CGROUPS_ATaskOnASharedGpuIsShownOnlyItsOwnMemory(s: &Sandbox) {
    let _up = s.up(FAST_SAMPLING);
    let pids = [601, 602].map(|seconds| {
        let job = s.berth(&format!("submit --gpu-share 0.5 -- sleep {seconds}")).succeeds();
        s.wait(&format!("{job} --state RUNNING"));
        s.processes(&format!("sleep {seconds}"))[0].pid
    });
    s.tell_driver(0, "pids", &format!("{} 300\n{} 700\n", pids[0], pids[1]));
    for (job, mib) in [(1, 300), (2, 700)] {
        s.until(&format!("show {job}"), |job| job["tasks"][0]["usage"]["gpu_memory_mib"] == mib);
    }
    assert_eq!(s.berth("gpus --json").json()[0]["message"], Value::Null);
    s.berth("kill 1 2").succeeds();
    for job in 1..=2 {
        s.wait(&format!("{job} --state KILLED"));
    }
}

/// Starts `berth up` with its web page, and returns the address of that too.
pub fn up_with_page(s: &Sandbox, flags: &str) -> (Daemon, String) {
    let up = s.up(&format!("{FAST_SAMPLING} --http 0 {flags}"));
    let address = up.log.split("http://").nth(1).unwrap().split('/').next().unwrap().to_owned();
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    (up, address)
}

/// Sends a request such as `GET /`, and returns the status code and the body.
pub fn http_request(address: &str, request: &str) -> (String, String) {
    let mut stream = TcpStream::connect(address).unwrap();
    write!(stream, "{request} HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
    let answer = std::io::read_to_string(stream).unwrap();
    (answer[9..12].to_owned(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn ROOT_CGROUPS_PROMTOOL_MetricsAreValidAndNameTheRightGpu(s: &Sandbox) {
    s.tell_driver(0, "use", "97 2");
    s.tell_driver(0, "model", "Odd \"model\" \\ }");
    let (_up, address) = up_with_page(s, "");
    s.submit(&format!("--name {MARKUP_NAME} --resources made-up:1"), "true");
    s.until("gpus", |gpus| gpus[0]["utilization"] == 97);
    let (_, metrics) = http_request(&address, "GET /metrics");
    s.shell(ROOT, "promtool check metrics").given(metrics.clone().into()).exits(0, "");
    let of = |name: &str| metrics.lines().filter(|line| line.starts_with(name)).collect::<Vec<_>>();
    let (minor, uuid) = GPUS[0];
    assert_eq!(
        of("berth_gpu_utilization_ratio"),
        [format!("berth_gpu_utilization_ratio{{agent=\"node1\",uuid=\"{uuid}\"}} 0.97")]
    );
    let labels = ["index=\"0\"".to_owned(), format!("minor=\"{minor}\""), uuid.to_owned()];
    assert!(
        of("berth_gpu_info").iter().any(|line| labels.iter().all(|label| line.contains(label)))
    );
    assert!(of("berth_jobs").contains(&"berth_jobs{state=\"ACCEPTED\"} 1"), "{metrics}");
    assert!(!metrics.contains("onerror") && !metrics.contains("made-up"), "{metrics}");
    for (request, status) in [("GET /healthz", "200"), ("GET /job-9", "404"), ("POST /", "405")] {
        assert_eq!(http_request(&address, request).0, status, "{request}");
    }
}

fn ROOT_CGROUPS_PROMTOOL_TheAlertsAndTheDashboardUseMetricsThatExist(s: &Sandbox) {
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/monitoring");
    s.shell(ROOT, &format!("promtool test rules {examples}/alerts.test.yaml")).succeeds();
    let dashboard: Value = s.read(&format!("{examples}/dashboard.json")).parse().unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<Value> = targets
        .enumerate()
        .map(|(n, target)| json!({"record": format!("panel{n}"), "expr": target["expr"]}))
        .collect();
    s.write("panels.yaml", &json!({"groups": [{"name": "panels", "rules": rules}]}).to_string());
    s.shell(ROOT, "promtool check rules panels.yaml").succeeds();

    s.write("queues.yaml", "queues: []");
    s.tell_driver(0, "use", "0 2");
    let (_up, address) = up_with_page(s, "--queues queues.yaml --idle-after 100ms");
    s.berth("run -- false").fails(1, "");
    s.submit("--gpus 1", "exec sleep 600");
    s.submit("--gpus 4", "true");
    s.until("gpus", |gpus| gpus[0]["idle"] == true);
    s.write("queues.yaml", "queues: 3");
    s.berth("queues reload").fails(1, "");
    s.berth("agents drain node1 --reason fans").succeeds();
    let (_, metrics) = http_request(&address, "GET /metrics");
    for line in [
        "berth_task_failures_total{reason=\"EXIT_CODE\"} 1",
        "berth_task_wait_seconds_bucket{le=\"+Inf\"} 2",
        "berth_idle_gpus_wanted 1",
        "berth_queue_reload_failed 1",
        "berth_agent_gpu_problem{agent=\"node1\"} 0",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} is not in {metrics}");
    }
    assert!(
        !metrics.lines().any(|line| line.contains("\"FREE\"") && line.ends_with(" 1")),
        "{metrics}"
    );
    let queries = s.read(&format!("{examples}/alerts.yaml")) + &s.read("panels.yaml");
    for name in queries
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("berth_"))
    {
        assert!(
            metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name)),
            "there is no {name}"
        );
    }
    s.berth("kill 3 2").succeeds();
    s.wait("2 --state KILLED");
}
