//! Each mix of a released and a current client, master and agent does what users do every day.

use serde_json::json;

use super::{
    binary::{
        Binary, MASTER_ADDRESS, Version,
        Version::{Current, Released},
    },
    json,
};
use crate::support::{ANA, BEN, CommandExt, Layer, Network, ROOT, Sandbox, Terminal};

crate::tests![
    ROOT_CGROUPS_NETNS_IMAGES_RELEASE_AReleasedClientWorksWithCurrentDaemons,
    ROOT_CGROUPS_NETNS_IMAGES_RELEASE_AReleasedMasterWorksWithCurrentPeers,
    ROOT_CGROUPS_NETNS_IMAGES_RELEASE_AReleasedAgentWorksWithACurrentMasterAndClient,
    ROOT_CGROUPS_NETNS_IMAGES_RELEASE_ACurrentClientWorksWithReleasedDaemons,
    ROOT_CGROUPS_NETNS_IMAGES_RELEASE_ACurrentMasterWorksWithReleasedPeers,
    ROOT_CGROUPS_NETNS_IMAGES_RELEASE_ACurrentAgentWorksWithAReleasedMasterAndClient,
];

struct Mix {
    client: Version,
    master: Version,
    agent: Version,
}

fn ROOT_CGROUPS_NETNS_IMAGES_RELEASE_AReleasedClientWorksWithCurrentDaemons(s: &Sandbox) {
    check_mix(s, Mix { client: Released, master: Current, agent: Current });
}

fn ROOT_CGROUPS_NETNS_IMAGES_RELEASE_AReleasedMasterWorksWithCurrentPeers(s: &Sandbox) {
    check_mix(s, Mix { client: Current, master: Released, agent: Current });
}

fn ROOT_CGROUPS_NETNS_IMAGES_RELEASE_AReleasedAgentWorksWithACurrentMasterAndClient(s: &Sandbox) {
    check_mix(s, Mix { client: Current, master: Current, agent: Released });
}

fn ROOT_CGROUPS_NETNS_IMAGES_RELEASE_ACurrentClientWorksWithReleasedDaemons(s: &Sandbox) {
    check_mix(s, Mix { client: Current, master: Released, agent: Released });
}

fn ROOT_CGROUPS_NETNS_IMAGES_RELEASE_ACurrentMasterWorksWithReleasedPeers(s: &Sandbox) {
    check_mix(s, Mix { client: Released, master: Current, agent: Released });
}

fn ROOT_CGROUPS_NETNS_IMAGES_RELEASE_ACurrentAgentWorksWithAReleasedMasterAndClient(s: &Sandbox) {
    check_mix(s, Mix { client: Released, master: Released, agent: Current });
}

fn check_mix(s: &Sandbox, mix: Mix) {
    let _network = Network::new(s, 1);
    let _master = Binary::new(s, mix.master).master();
    let mut agent = Binary::new(s, mix.agent).remote_agent(MASTER_ADDRESS);
    let client = Binary::new(s, mix.client);

    check_job_flags(s, &client);
    check_run(&client);
    check_logs_exec_and_kill(s, &client);
    check_terminal(client.command(ANA, "run -it -- sh"));
    check_gang(&client);
    check_images(s, &client);
    check_waiting_job(&client);
    check_both_clients_print_the_same_json(s);

    client.log_in("ana", MASTER_ADDRESS);
    assert_eq!(client.remote("run -- id -un").succeeds(), "ana\n");
    client.command(ROOT, "agents remove node1").succeeds();
    assert!(!agent.wait().success());
    assert!(agent.log.contains("an operator removed this agent"), "{}", agent.log);
}

#[track_caller]
fn submit(client: &Binary, flags: &str, script: &str) -> String {
    client.job(ANA, &format!("submit {flags}"), script).succeeds().trim().to_owned()
}

/// The flags reach the task, and come back in `berth show`. This is job 1.
fn check_job_flags(s: &Sandbox, client: &Binary) {
    s.shell(ANA, "mkdir work data work/mounted && echo volume >data/file").succeeds();
    let workdir = s.path("work").display().to_string();
    let flags = format!(
        "run --name flags --gpus 1 --gpu-model simulated --cpus 0.5 --cpu-limit 1 --mem 64M \
         --ports 1 --env GIVEN=flag --workdir work --volume data:{workdir}/mounted:ro \
         --shm-size 8M --output out-%j --priority -3 --on node1 --time 1h --grace 7s"
    );
    let script = "echo $GIVEN $INHERITED $BERTH_PORTS $CUDA_VISIBLE_DEVICES $(pwd) \
                  $(cat mounted/file) $(df --output=size /dev/shm | tail -1)";
    let output = client.job(ANA, &flags, script).env("INHERITED", "caller").succeeds();
    assert_eq!(output, format!("flag caller 31000 0 {workdir} volume 8192\n"));
    assert_eq!(s.read("work/out-1"), output);

    let expected = json!({
        "name": "flags", "user": "ana", "queue": "root.default", "state": "COMPLETED",
        "command": ["sh", "-c", script], "workdir": workdir, "priority": -3, "on": "node1",
        "time_limit_ms": 3_600_000, "grace_ms": 7000,
        "resources": {"cpus": 0.5, "gpus": 1, "mem": 64},
        "tasks": [{"agent": "node1", "exit_code": 0, "ports": [31000]}],
    });
    json::assert_compatible("job 1", &client.command(ANA, "show 1 --json").json(), &expected);
    let hidden = json!({"command": null, "workdir": null});
    json::assert_compatible("job 1", &client.command(BEN, "show 1 --json").json(), &hidden);
    let usage = &client.command(ANA, "usage --json").json()[0];
    assert_eq!(usage["user"], "ana");
    assert!(usage["granted_gpu_hours"].as_f64().unwrap() > 0.0, "{usage}");
}

/// Several messages' worth, with every value that is not valid UTF-8 among them.
fn binary_data() -> Vec<u8> {
    (0..=u8::MAX).chain([0]).cycle().take(600_000).collect()
}

fn check_run(client: &Binary) {
    let failed = client.job(ANA, "run -q", "echo out; echo err >&2; exit 7").fails(7, "");
    assert_eq!(failed.stdout(), "out\n");
    assert_eq!(failed.stderr, "err\n");
    let echoed = client.command(ANA, "run -q -- cat").given(binary_data()).exits(0, "");
    assert!(echoed.bytes == binary_data());
    client.command(ANA, "run -- no-such-program").fails(127, "command not found");
    client.command(ANA, "run --queue nowhere -- true").fails(125, "nowhere");
}

fn check_logs_exec_and_kill(s: &Sandbox, client: &Binary) {
    s.make_gate("gate");
    let job = submit(client, "--env OWN=task", "echo one; read x <gate; echo two; exec sleep 600");
    let mut logs = client.command(ANA, &format!("logs -f {job}")).start();
    let mut events = client.command(ANA, &format!("events --follow --job {job}")).start();
    assert_eq!(logs.line(), "one");
    s.open_gate("gate");
    assert_eq!(logs.line(), "two");
    assert_eq!(client.command(ANA, &format!("logs --tail 1 {job}")).succeeds(), "two\n");

    client.command(ANA, &format!("wait {job}.0 --state TASK_RUNNING")).succeeds();
    let exec = format!("exec {job}");
    let failed = client.job(ANA, &exec, "echo $OWN; echo err >&2; exit 9").fails(9, "err");
    assert_eq!(failed.stdout(), "task\n");
    assert!(client.job(ANA, &exec, "cat").given(binary_data()).exits(0, "").bytes == binary_data());
    client.command(ANA, &format!("{exec} -- no-such-program")).fails(127, "command not found");
    check_terminal(client.command(ANA, &format!("exec -it {job} -- sh")));

    client.job(BEN, &exec, "true").fails(125, "belongs to ana");
    client.command(BEN, &format!("logs {job}")).fails(1, "belongs to ana");
    client.command(BEN, &format!("kill {job}")).fails(1, "belongs to ana");
    client.command(ANA, "logs 99").fails(1, "there is no job 99");

    client.command(ANA, &format!("kill {job}")).succeeds();
    client.command(ANA, &format!("wait {job} --state KILLED")).succeeds();
    assert_eq!(logs.finish().exits(0, "").stdout(), "");
    while !events.line().contains("KILLED_BY_USER") {}
    events.process.kill();
    events.finish();
    client.job(ANA, &exec, "true").fails(125, "not running");
}

/// `shell` starts `sh` on a terminal. Keys, the window's size and the exit code get through.
#[track_caller]
fn check_terminal(shell: std::process::Command) {
    let mut terminal = Terminal::run(shell);
    terminal.sees("$ ");
    // With job control on, SIGWINCH would go to `sleep` and not to the shell.
    terminal
        .press("set +m; trap 'stty size; exit 5' WINCH; stty size; while sleep 0.05; do :; done\r");
    terminal.sees("30 100\r\n");
    terminal.resize(40, 132);
    terminal.sees("40 132\r\n");
    assert_eq!(terminal.ends_restored(), Some(5));
}

fn check_gang(client: &Binary) {
    let flags = "run --gang hard --tasks 2 --after 1";
    let output = client.job(ANA, flags, "echo $NODE_RANK/$PET_NNODES $MASTER_ADDR").succeeds();
    let mut lines: Vec<&str> = output.lines().collect();
    lines.sort();
    assert_eq!(lines, ["0/2 10.0.0.1", "1/2 10.0.0.1"]);
}

fn check_images(s: &Sandbox, client: &Binary) {
    s.make_image("a", "--config.cmd /says", [Layer::base().file("says", 0o644, "image")]);
    assert_eq!(client.command(ANA, "run --image oci:images:a -- cat /says").succeeds(), "image");
    let image = format!("oci:{}:a", s.path("images").display());
    let expected = json!([{"agent": "node1", "image": image, "user": "ana"}]);
    json::assert_compatible("images", &client.command(ANA, "images --json").json(), &expected);
    // An executor keeps its image in use until it exits.
    assert!(s.executors().iter().all(|executor| executor.exits()));
    assert!(client.command(ROOT, "images prune").succeeds().starts_with("node1: freed"));
    assert_eq!(client.command(ANA, "images --json").json(), json!([]));
}

/// Leaves a job waiting, for the comparison of JSON.
fn check_waiting_job(client: &Binary) {
    let why = "no agent can fit it";
    client.command(ANA, "submit --gpus 2 -- true").fails(0, why);
    let listed = &client.command(ANA, "ps --json").json()[0];
    assert_eq!(listed["state"], "ACCEPTED");
    assert!(listed["message"].as_str().unwrap().contains(why), "{listed}");
}

fn check_both_clients_print_the_same_json(s: &Sandbox) {
    let listings =
        ["ps --all", "show 1", "events", "usage", "agents", "gpus", "queues", "token list"];
    for listing in listings {
        let [current, released] = [Current, Released].map(|version| {
            let mut list = Binary::new(s, version).command(ROOT, &format!("{listing} --json"));
            json::parse(&list.succeeds())
        });
        json::assert_compatible(listing, &current, &released);
    }
}
