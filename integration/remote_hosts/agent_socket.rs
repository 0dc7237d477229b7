//! An agent's socket, through which its host's users and tasks reach the master with no login.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use super::fleet::{LISTEN, MASTER, join_agent};
use crate::support::{
    ANA, BEN, CommandExt, Daemon, Network, ROOT, Sandbox, USERS, released_binary,
};

crate::tests![
    ROOT_CGROUPS_NETNS_UsersOnAnAgentsSocketActAsThemselvesAndNoMore,
    ROOT_CGROUPS_NETNS_NoAgentVouchesForRootTheMastersUserOrAnotherUid,
    ROOT_CGROUPS_NETNS_WithoutTrustAgentsTheDefaultSocketNamesLogin,
    ROOT_CGROUPS_NETNS_ATaskWaitsOnItsAgentsSocketThroughRestarts,
    ROOT_CGROUPS_NETNS_ARemovedAgentVouchesForNobody,
    ROOT_CGROUPS_NETNS_AMasterHasTheSocketBeforeAnyAgent,
    ROOT_CGROUPS_NETNS_ETCD_AnAgentsSocketFollowsAFailover,
    ROOT_CGROUPS_NETNS_RELEASE_AnAgentsSocketWorksWithReleasedPeers,
];

const TRUSTING: &str = "--listen 10.0.0.1:7070 --trust-agents";

/// `berth WORDS` as that user, on the socket of the agent `a`.
fn via_agent(s: &Sandbox, user: u32, words: &str) -> Command {
    let mut command = s.berth_as(user, words);
    command.env("BERTH_MASTER", s.path("a.sock"));
    command
}

fn ROOT_CGROUPS_NETNS_UsersOnAnAgentsSocketActAsThemselvesAndNoMore(s: &Sandbox) {
    let network = Network::new(s, 2);
    s.write("queues.yaml", "queues: [{name: default}, {name: lab, groups: [lab]}]");
    s.write("group", "root:x:0:\nlab:x:61001:\n");
    s.shell(ROOT, "mount --bind group /etc/group").succeeds();
    let _master = s.master(&format!("{TRUSTING} --queues queues.yaml"));
    let _agent = join_agent(s, &network, 2, "a");
    assert_eq!(via_agent(s, ANA, "run -- id -un").succeeds(), "ana\n");
    let bytes: Vec<u8> = (0..3_000_000u32).map(|n| (n % 251) as u8).collect();
    assert!(via_agent(s, ANA, "run -q -- cat").given(bytes.clone()).exits(0, "").bytes == bytes);
    for words in ["kill 1", "logs 1", "exec 1 -- true"] {
        assert!(via_agent(s, BEN, words).run().stderr.contains("job 1 belongs to ana"), "{words}");
    }
    for words in ["agents drain a", "images prune", "token create", "token create --user ben"] {
        via_agent(s, ANA, words).fails(1, "only root and the master's own user");
    }
    via_agent(s, ANA, "token create --user ana").fails(1, "cannot be made through an agent's");
    // Her process is in that group, but only the master's host may say who is.
    s.berth_as(ANA, "submit --queue lab -- true").succeeds();
    via_agent(s, ANA, "submit --queue lab -- true").fails(1, "root.lab");
    s.write("group", "root:x:0:\nlab:x:61001:ana\n");
    via_agent(s, ANA, "run --queue lab -- true").succeeds();
    s.wait("3");

    // More callers at once than the master lets one address have in their handshakes.
    let callers: Vec<_> = (0..80).map(|_| via_agent(s, BEN, "ps").start()).collect();
    for caller in callers {
        caller.finish().exits(0, "");
    }
}

fn ROOT_CGROUPS_NETNS_NoAgentVouchesForRootTheMastersUserOrAnotherUid(s: &Sandbox) {
    let network = Network::new(s, 2);
    let master = format!("master --state-dir bens --socket master.sock {TRUSTING}");
    let _master = Daemon::spawn(&mut s.berth_as(BEN, &master)).ready("listening");
    let others = "root:x:63000:1::/:/bin/sh\nana:x:64000:1::/:/bin/sh\neve:x:61000:1::/:/bin/sh\n";
    s.write("other-passwd", &format!("{others}{}", USERS.replace("ana:", "old:")));
    let agent = s.remote_agent("a", MASTER, &format!("--join {}", s.token("")));
    let mut unshared = s.command(ROOT, "unshare");
    unshared.args(["-m", "sh", "-c", "mount --bind other-passwd /etc/passwd && exec \"$@\"", "sh"]);
    unshared.arg(agent.get_program()).args(agent.get_args());
    let _agent = network.spawn_on(2, &mut unshared).ready("registered with");
    for (uid, complaint) in [
        (ROOT, "no agent may speak for root or for the master's user"),
        (BEN, "no agent may speak for root or for the master's user"),
        (63_000, "knows root as uid 0, and not as 63000"),
        (64_000, "knows ana as uid 61000, and not as 64000"),
        (ANA, "has no user eve"),
        (65_000, "has no user 65000"),
        (1000, "has no user 1000"),
    ] {
        via_agent(s, uid, "submit -- true").fails(1, complaint);
    }
    for uid in [1, 999, 65_534] {
        via_agent(s, uid, "submit -- true").fails(1, "a system account").exits(1, "berth login");
    }
    assert_eq!(s.berth("ps --all --json").json(), json!([]));
}

fn ROOT_CGROUPS_NETNS_WithoutTrustAgentsTheDefaultSocketNamesLogin(s: &Sandbox) {
    let network = Network::new(s, 2);
    s.mount_tmpfs("/run", "mode=755");
    let _master = s.master(LISTEN);
    let flags = s.host_flags(&format!("--state-dir a --simulate-gpus 1 --join {}", s.token("")));
    let mut agent = s.berth(&format!("agent --name a --master {MASTER} {flags}"));
    let agent = network.spawn_on(2, &mut agent).ready("registered with");
    let as_ana = |words: &str| {
        let mut command = s.berth_as(ANA, words);
        command.env_remove("BERTH_MASTER").env("HOME", s.path("home"));
        command
    };
    for words in ["ps", "submit -- true", "wait 1"] {
        let refused = as_ana(words).fails(1, &format!("help: run `berth login {MASTER} --token"));
        assert!(refused.stderr.contains("--trust-agents") && !refused.stderr.contains("berth up"));
    }
    let report = as_ana("doctor").run().stdout();
    assert!(report.contains("berth login") && !report.contains("berth up"), "{report}");
    // She does as it says, with no help from root, and her login then comes before the socket.
    let token = s.berth_as(ANA, "token create --user ana").succeeds();
    as_ana(&format!("login {MASTER} --token {token}")).succeeds();
    as_ana("run -- berth ps").succeeds();
    as_ana("logout").succeeds();
    drop(agent);
    let stopped = as_ana("ps").fails(1, "systemctl start berth-agent");
    assert!(stopped.stderr.contains("berth login") && !stopped.stderr.contains("berth up"));
}

fn ROOT_CGROUPS_NETNS_ATaskWaitsOnItsAgentsSocketThroughRestarts(s: &Sandbox) {
    let network = Network::new(s, 3);
    let master = s.master(TRUSTING);
    let agent = join_agent(s, &network, 2, "a");
    s.log_in("ana", MASTER);
    s.make_gate("gate");
    s.make_gate("down");
    // The task inherits an address for which it has no login.
    let script = "berth submit -- sh -c 'read x <gate' && { read x <down; berth ps >ps & \
                  berth wait 2 && wait $! && berth show 2 --json | grep user; }";
    let mut run = s.remote("ana", "run -q -- sh -c");
    let mut run = network.on(3, || run.arg(script).env("BERTH_MASTER", MASTER).start());
    assert_eq!(run.line(), "2");
    s.wait("2 --state RUNNING");
    let mut events = via_agent(s, ANA, "events --follow").start();
    events.line();
    agent.crash();
    s.open_gate("down");
    let _agent = network.spawn_on(2, &mut s.remote_agent("a", MASTER, "")).ready("registered with");
    s.shell(ROOT, "until grep -q ana ps; do berth ps >/dev/null; done").succeeds();
    master.crash();
    let _master = s.master(TRUSTING);
    s.open_gate("gate");
    assert_eq!(run.finish().exits(0, "").stdout(), "  \"user\": \"ana\",\n");
    events.until_line("COMPLETED");
}

fn ROOT_CGROUPS_NETNS_ARemovedAgentVouchesForNobody(s: &Sandbox) {
    let network = Network::new(s, 2);
    let _master = s.master(TRUSTING);
    let mut agent = join_agent(s, &network, 2, "a");
    via_agent(s, ANA, "run -- true").succeeds();
    s.log_in("ana", MASTER);
    let certificate = s.read("a/agent/credentials.pem");
    let mut events = via_agent(s, ANA, "events --follow").start();
    events.line();
    // The master closes her connection, though the agent does nothing about its removal.
    agent.process.signal(Signal::STOP);
    s.berth("agents remove a").succeeds();
    network.run_on(1, "while ss -Htn state established | grep -q :7070; do :; done");
    events.process.kill();
    events.finish();
    agent.process.signal(Signal::CONT);
    agent.wait();
    // The agent reads its certificate anew for each caller.
    let _agent = join_agent(s, &network, 2, "a");
    via_agent(s, ANA, "ps").succeeds();
    for other in [certificate, s.read("home-ana/.config/berth/login.pem")] {
        s.write("a/agent/credentials.pem", &other);
        via_agent(s, ANA, "ps").fails(1, "this host's agent is not in the cluster");
    }
}

fn ROOT_CGROUPS_NETNS_AMasterHasTheSocketBeforeAnyAgent(s: &Sandbox) {
    let network = Network::new(s, 2);
    let master = s.master(TRUSTING);
    let start = |name: &str, socket: &str, says: &str| {
        let flags = format!("--state-dir {name} --simulate-gpus 1 --join {}", s.token(""));
        let flags = s.host_flags(&format!("--name {name} --socket {socket} {flags}"));
        let agent = network.spawn_on(2, &mut s.berth(&format!("agent --master {MASTER} {flags}")));
        agent.ready(says).ready("registered with")
    };
    let _agents = [
        start("a", "a.sock", "forwarding this host's users from"),
        start("b", "a.sock", "another agent is listening there"),
        start("c", "master.sock", "a master is listening there"),
        start("d", "passwd", "another file is there"),
    ];
    assert_eq!(s.read("passwd"), USERS);
    via_agent(s, ANA, "ps").succeeds();
    via_agent(s, ROOT, "ps").fails(1, "no agent may speak for root");
    drop(master);
    let moved = format!("master --state-dir state --socket a.sock {TRUSTING}");
    let _master = Daemon::spawn(&mut s.berth(&moved)).ready("listening");
    via_agent(s, ROOT, "token list").succeeds();
}

fn ROOT_CGROUPS_NETNS_ETCD_AnAgentsSocketFollowsAFailover(s: &Sandbox) {
    let network = Network::new(s, 3);
    let _etcd = Daemon::spawn(&mut s.command(ROOT, "etcd")).foreign().ready("ready to serve");
    let flags = "--etcd http://127.0.0.1:2379 --lease 3s --trust-agents";
    let leader = s.master(&format!("{LISTEN} {flags}")).ready("this master leads");
    let second = format!("master --state-dir two --socket two.sock --listen 10.0.0.1:7071 {flags}");
    let _standby = Daemon::spawn(&mut s.berth(&second)).ready("stands by");
    let both = format!("{MASTER},10.0.0.1:7071");
    let mut agent = s.remote_agent("a", &both, &format!("--join {}", s.token("")));
    let _agent = network.spawn_on(2, &mut agent).ready("registered with");
    let mut run = via_agent(s, ANA, "run -q -- sh -c").arg("echo before; cat; id -un").start();
    assert_eq!(run.line(), "before");
    leader.crash();
    assert_eq!(via_agent(s, BEN, "run -- id -un").succeeds(), "ben\n");
    assert_eq!(run.finish().exits(0, "").stdout(), "ana\n");
}

fn ROOT_CGROUPS_NETNS_RELEASE_AnAgentsSocketWorksWithReleasedPeers(s: &Sandbox) {
    let network = Network::new(s, 2);
    s.command(ROOT, "install").arg(released_binary()).arg("released").succeeds();
    let mut released = s.command(ROOT, s.path("released"));
    let master = Daemon::spawn(released.args(s.master_command(LISTEN).get_args()));
    let master = master.ready("listening");
    let _agent = join_agent(s, &network, 2, "a");
    via_agent(s, ANA, "ps").fails(1, "the master is too old");
    drop(master);
    let _master = s.master(TRUSTING);
    assert_eq!(s.shell(ANA, "./released run --master a.sock -- id -un").succeeds(), "ana\n");
}
