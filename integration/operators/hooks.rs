//! The agent's prolog, epilog and health check, and the master's `--notify` program.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
};

use serde_json::{Value, json};

use super::{kill, text, write_hook};
use crate::support::{ANA, CommandExt, GPUS, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_AnEpilogEndsBeforeTheGpuIsGrantedAgain,
    ROOT_CGROUPS_AFailedHookClosesItsHostUntilTheCheckPasses,
    ROOT_CGROUPS_AHookThatHangsIsKilledAndBlocksNothing,
    ROOT_CGROUPS_TheNotifyProgramIsToldOfJobsAndHosts,
    ROOT_CGROUPS_PYTHON_TheExampleHooksWork,
];

fn ROOT_CGROUPS_AnEpilogEndsBeforeTheGpuIsGrantedAgain(s: &Sandbox) {
    write_hook(
        s,
        "prolog",
        "ls /run/berth-claims/${BERTH_GPUS%%,*}@$(stat -c %d.%i driver/dev) && echo prolog $BERTH_TASK $(id -u) $BERTH_UID $BERTH_QUEUE $MINE >>log",
    );
    write_hook(
        s,
        "epilog",
        "echo $BERTH_GPUS >entered; read x <gate; echo epilog $BERTH_TASK >>log",
    );
    s.make_gate("gate");
    s.make_gate("entered");
    s.shell(ROOT, "touch log; chmod 666 log").succeeds();
    let _master = s.master("");
    let _agent = s.agent("--prolog prolog --epilog epilog");
    for _ in 1..=2 {
        s.job(ANA, "submit --gpus 4 --env MINE=secret", "echo task $BERTH_JOB >>log").succeeds();
    }
    for job in 1..=2 {
        assert!(s.shell(ROOT, "cat entered").succeeds().contains(GPUS[3].1));
        assert_eq!(s.claims().len(), 4);
        assert_eq!(s.berth("gpus --json").json()[0]["task"], format!("{job}.0"));
        s.open_gate("gate");
    }
    s.wait("1 2");
    let lines = |job| format!("prolog {job}.0 0 {ANA} root.default\ntask {job}\nepilog {job}.0\n");
    assert_eq!(s.read("log"), lines(1) + &lines(2));

    s.shell(ROOT, "chmod 777 prolog").succeeds();
    s.agent_command("--prolog prolog").fails(2, "another user could change it");
    s.shell(ROOT, "mkdir -m 777 open; cp epilog open/; sed -i 's/$/\\r/' epilog").succeeds();
    s.agent_command("--epilog open/epilog").fails(2, "/open to root");
    s.agent_command("--epilog epilog").fails(2, "CRLF");
}

fn until_fault(s: &Sandbox, message: &str) {
    s.until("agents", |agents| agents[0]["host_fault"] == true && agents[0]["message"] == message);
}

fn ROOT_CGROUPS_AFailedHookClosesItsHostUntilTheCheckPasses(s: &Sandbox) {
    write_hook(s, "check", "! cat sick 2>/dev/null");
    write_hook(s, "prolog", "! mv before sick 2>/dev/null");
    write_hook(s, "epilog", "! mv after sick 2>/dev/null");
    s.write("sick", "no /data\nmore");
    let mut master = s.master("");
    let mut agent =
        s.agent("--health-check check --health-interval 100ms --prolog prolog --epilog epilog");
    let heal = || std::fs::remove_file(s.path("sick")).unwrap();
    s.submit("--gpus 1", "test ! -e sick");
    until_fault(s, "the health check failed: no /data");
    assert_eq!(s.berth("gpus --json").json()[3]["state"], "BUSY");
    heal();
    s.wait("1");

    s.write("before", "first");
    s.submit("--gpus 1", "test ! -e sick");
    agent.until("the prolog failed: exit status: 1");
    master.until("takes no tasks");
    until_fault(s, "the health check failed: first");
    heal();
    s.wait("2");
    assert_eq!(s.show(2)["tasks"][0]["attempt"], 2);

    s.write("after", "second");
    s.berth("run -- true").succeeds();
    assert_eq!(s.berth("agents --json").json()[0]["host_fault"], true);
    s.submit("", "test ! -e sick");
    heal();
    s.wait("4");
}

fn ROOT_CGROUPS_AHookThatHangsIsKilledAndBlocksNothing(s: &Sandbox) {
    write_hook(s, "check", "if [ -e hang ]; then sleep 600 & sleep 600; fi");
    let _up = s.up("--health-check check --health-interval 100ms --hook-timeout 2s");
    s.submit("", "exec sleep 601");
    s.wait("1 --state RUNNING");
    s.write("hang", "");
    until_fault(s, "the health check took longer than 2s");
    kill(s, "1");
    std::fs::remove_file(s.path("hang")).unwrap();
    s.berth("run -- true").succeeds();
}

/// Lets the `--notify` program write to a FIFO, and returns a function that waits for its next notice.
fn notices(s: &Sandbox) -> impl FnMut() -> Value {
    s.make_gate("notices");
    write_hook(s, "notify", "exec cat >notices");
    let fifo = std::fs::File::options().read(true).write(true).open(s.path("notices")).unwrap();
    let mut lines = BufReader::new(fifo).lines();
    move || lines.next().unwrap().unwrap().parse().unwrap()
}

fn ROOT_CGROUPS_TheNotifyProgramIsToldOfJobsAndHosts(s: &Sandbox) {
    let mut next = notices(s);
    let master = s.master("");
    s.job(ANA, "submit --notify end", "true").fails(0, "nobody will be notified");
    s.berth("kill 1").succeeds();
    drop(master);
    let _master = s.master("--notify notify --agent-timeout 5s");
    write_hook(s, "check", "! cat sick 2>/dev/null");
    let agent = s.agent("--health-check check --health-interval 100ms");
    s.job(ANA, "run --notify fail", "true").succeeds();
    s.job(ANA, "run --notify START,fail --name $(id)", "exit 3").fails(3, "");
    assert_eq!(next()["kind"], "job_started");
    let ended = next();
    assert_eq!(
        json!(["kind", "job", "name", "state", "reason"].map(|key| &ended[key])),
        json!(["job_ended", 3, "$(id)", "FAILED", "EXIT_CODE"])
    );
    s.berth_as(ANA, "slurm sbatch -W -a 1-3 --mail-type=END --mail-user=a@b --wrap true")
        .succeeds();
    let ended = next();
    assert_eq!(json!([ended["job"], ended["tags"]["mail-user"]]), json!([6, "a@b"]));

    let uuid = GPUS[0].1;
    s.berth(&format!("gpus quarantine {uuid} --reason rattles")).succeeds();
    assert_eq!(s.berth("gpus --json").json()[0]["message"], "rattles (by root)");
    assert_eq!(
        next(),
        json!({"kind": "gpu_quarantined", "agent": "node1", "gpu": uuid, "message": "rattles (by root)"})
    );
    s.write("sick", "no /data");
    assert_eq!(next()["kind"], "agent_sick");
    drop(agent);
    assert_eq!(next()["kind"], "agent_lost");
}

fn ROOT_CGROUPS_PYTHON_TheExampleHooksWork(s: &Sandbox) {
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/hooks");
    s.shell(
        ROOT,
        &format!("cp {examples}/* .; sed -i \"s|/home /data|$PWD $PWD/driver|\" check-mounts"),
    )
    .succeeds();
    assert!(
        s.shell(ROOT, "./check-mounts").fails(1, "").stdout().ends_with("/driver is not mounted\n")
    );

    let mut next = notices(s);
    let _up = s.up("--notify notify");
    s.job(ANA, "run --notify end --name <!here>@all --tag mail-user=x@elsewhere.test", "true")
        .succeeds();
    let notice = next().to_string().into_bytes();
    write_hook(s, "sendmail", "cat");
    let mail = s.shell(ROOT, "PATH=$PWD:$PATH ./mail").given(notice.clone()).exits(0, "").stdout();
    assert!(
        mail.starts_with("To: 61000\nSubject: Berth: job 1 (<!here>@all) COMPLETED\n"),
        "{mail}"
    );

    let chat = TcpListener::bind("127.0.0.1:0").unwrap();
    s.write("webhook.url", &format!("http://{}/\n", chat.local_addr().unwrap()));
    let server = std::thread::spawn(move || {
        let mut stream = BufReader::new(chat.accept().unwrap().0);
        stream.by_ref().lines().find(|line| line.as_ref().unwrap().is_empty());
        let body: Value =
            serde_json::Deserializer::from_reader(&mut stream).into_iter().next().unwrap().unwrap();
        stream.get_mut().write_all(b"HTTP/1.0 200 OK\r\n\r\n").unwrap();
        body
    });
    s.shell(ROOT, "./webhook").given(notice).exits(0, "");
    let body = server.join().unwrap();
    assert!(
        text(&body["text"]).starts_with("job ended: job 1 (&lt;!here&gt;@\u{200b}all) of 61000"),
        "{body}"
    );
}
