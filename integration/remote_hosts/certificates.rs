//! Agents and users on other hosts than the master: tokens, certificates and revocation.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::json;

use super::fleet::{LISTEN, MASTER, join_agent};
use crate::support::{ANA, BEN, CommandExt, Daemon, Network, ROOT, Sandbox, USERS};

crate::tests![
    ROOT_CGROUPS_NETNS_PYTHON_ThreeAgentsJoinAndAGangRunsAcrossThem,
    ROOT_CGROUPS_NETNS_PYTHON_AGangFindsATaskOnTheMastersOwnHost,
    ROOT_CGROUPS_NETNS_BadTokensAndTakenNamesChangeNothing,
    ROOT_CGROUPS_NETNS_UnauthenticatedConnectionsAreRefusedAndLimited,
    ROOT_CGROUPS_NETNS_ACertificateIsGoodForItsHolderAlone,
    ROOT_CGROUPS_NETNS_ARevokedLoginEndsAtOnce,
    ROOT_CGROUPS_NETNS_AMissingUserOrADifferentUidFailsTheLaunch,
    ROOT_CGROUPS_NETNS_ARemovedAgentsCertificateIsRefusedWithTheReason,
    ROOT_CGROUPS_NETNS_CertificatesRenewThemselves,
    ROOT_CGROUPS_NETNS_AnAgentThatARestoredMasterHasForgottenJoinsAgain,
];

/// Each task tells task 0 its rank and its address, and task 0 prints what it has heard.
const RENDEZVOUS_PROGRAM: &str = r#"
import os, socket
rank, count = int(os.environ["NODE_RANK"]), int(os.environ["PET_NNODES"])
place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == 0:
    server = socket.create_server(("", place[1]))
    for other in range(1, count):
        open(f"gate{other}", "w").close()
    calls = [server.accept() for _ in range(count - 1)]
    print(os.getuid(), place[0], *sorted(f"{call.recv(9).decode()}@{at[0]}" for call, at in calls))
else:
    open(f"gate{rank}").read()
    socket.create_connection(place).send(b"%d" % rank)
"#;

fn write_rendezvous_program(s: &Sandbox) {
    s.write("meet.py", RENDEZVOUS_PROGRAM);
    for gate in ["gate1", "gate2"] {
        s.make_gate(gate);
    }
}

fn ROOT_CGROUPS_NETNS_PYTHON_ThreeAgentsJoinAndAGangRunsAcrossThem(s: &Sandbox) {
    let network = Network::new(s, 5);
    let master = s.master(LISTEN);
    let agents =
        [(2, "a"), (3, "b"), (4, "c")].map(|(host, name)| join_agent(s, &network, host, name));
    assert_eq!(network.run_on(2, "ss -Htln"), "", "an agent has a port open");
    write_rendezvous_program(s);
    network.on(5, || {
        s.log_in("ana", MASTER);
        let met = s.remote("ana", "run --nodes 3 --gpus 1 -- /usr/bin/python3 meet.py").succeeds();
        assert_eq!(met, "61000 10.0.0.2 1@10.0.0.3 2@10.0.0.4\n");
        assert_eq!(s.remote("ana", "logs 1").succeeds(), met);
        let bytes: Vec<u8> = (0..3_000_000u32).map(|n| (n % 251) as u8).collect();
        assert!(s.remote("ana", "run -q -- cat").given(bytes.clone()).exits(0, "").bytes == bytes);
        for words in
            ["ps --all", "show 1", "events", "wait 1", "kill 1", "gpus", "agents", "queues"]
        {
            s.remote("ana", words).succeeds();
        }
    });

    // After a restart, neither the agent nor the user needs a token again.
    drop((master, agents));
    let _master = s.master(LISTEN);
    let _agent = network.spawn_on(2, &mut s.remote_agent("a", MASTER, "")).ready("registered with");
    assert_eq!(s.remote("ana", "run -- id -un").succeeds(), "ana\n");
    s.remote("ana", "logout").succeeds();
    s.remote("ana", &format!("ps --master {MASTER}")).fails(1, "you are not logged in");
}

fn ROOT_CGROUPS_NETNS_PYTHON_AGangFindsATaskOnTheMastersOwnHost(s: &Sandbox) {
    let network = Network::new(s, 2);
    let _up = s.up("--name a --simulate-gpus 1 --resources cpus:8 --listen 0.0.0.0:7070");
    let _agent = join_agent(s, &network, 2, "b");
    write_rendezvous_program(s);
    let met = s.berth("run --nodes 2 -- /usr/bin/python3 meet.py").succeeds();
    assert_eq!(met, "0 10.0.0.1 1@10.0.0.2\n");
}

fn ROOT_CGROUPS_NETNS_BadTokensAndTakenNamesChangeNothing(s: &Sandbox) {
    let network = Network::new(s, 2);
    let master = s.master("");
    s.berth("token create").fails(1, "start it with --listen");
    drop(master);
    let _master = s.master(LISTEN);
    let used = s.token("");
    let expired = s.token("--lifetime 0");
    let good = s.token("");
    let of_user = s.token("--user ana");
    let _first = network
        .spawn_on(2, &mut s.remote_agent("a", MASTER, &format!("--join {used}")))
        .ready("registered with");
    let state = || ["token list", "agents", "events"].map(|words| s.berth(words).succeeds());
    let before = state();
    let zeros = "0".repeat(32);
    for (token, code, complaint) in [
        (&used, 1, "the token is used up"),
        (&expired, 1, "the token expired"),
        (&format!("{}{zeros}", &good[..40]), 1, "the token is wrong"),
        (&format!("berth1_{zeros}{}", &good[39..]), 1, "from another cluster's authority"),
        (&of_user, 1, "that is a user's token"),
        (&good[..70].to_owned(), 2, "not a whole token"),
    ] {
        let refused =
            s.remote_agent("b", MASTER, &format!("--join {token}")).fails(code, complaint);
        assert!(!refused.stderr.contains(&token[40..]), "the secret is shown");
    }
    s.remote_agent("b", MASTER, "").fails(1, "it has no certificate");
    let same_name =
        s.host_flags(&format!("--name a --state-dir other --socket b.sock --join {good}"));
    s.berth(&format!("agent --master {MASTER} {same_name}")).fails(1, "another agent is named a");
    s.remote("ana", &format!("login {MASTER} --token {good}")).fails(1, "that is an agent's token");
    s.berth("token create --user nobody-at-all").fails(1, "has no user nobody-at-all");
    assert_eq!(state(), before);
    Daemon::spawn(&mut s.remote_agent("b", MASTER, &format!("--join {good}")))
        .until("registered with");
}

fn ROOT_CGROUPS_NETNS_UnauthenticatedConnectionsAreRefusedAndLimited(s: &Sandbox) {
    let network = Network::new(s, 2);
    let other = Daemon::spawn(
        &mut s.berth(&format!("master --state-dir other --socket master.sock {LISTEN}")),
    );
    let other = other.ready("listening");
    s.log_in("ben", MASTER);
    drop(other);
    let mut master = s.master(LISTEN);
    s.log_in("ana", MASTER);
    s.remote("ben", "ps").fails(1, "its certificate is from another cluster's authority");
    // Make ben trust this cluster's authority, while his certificate is still the other one's.
    let [ours, theirs] =
        ["ana", "ben"].map(|user| s.read(&format!("home-{user}/.config/berth/login.pem")));
    let authority = |pem: &str| pem.rfind("-----BEGIN").unwrap();
    s.write(
        "home-ben/.config/berth/login.pem",
        &format!("{}{}", &theirs[..authority(&theirs)], &ours[authority(&ours)..]),
    );
    s.remote("ben", "submit -- true").fails(1, "does not accept our certificate");

    let mut plain = TcpStream::connect(MASTER).unwrap();
    plain.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(plain).unwrap().contains("speaks only TLS"));
    master.until("refused a connection from 10.0.0.1");

    let mut idle: Vec<TcpStream> =
        network.on(2, || (0..65).map(|_| TcpStream::connect(MASTER).unwrap()).collect());
    assert_eq!(idle.pop().unwrap().read(&mut [0]).unwrap(), 0);
    assert_eq!(s.remote("ana", "ps --all --json").json(), json!([]));
    // The master closes each idle connection in the end, and then accepts that host again.
    for mut stream in &idle {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    network.on(2, || s.remote("ana", "ps").succeeds());
}

fn ROOT_CGROUPS_NETNS_ACertificateIsGoodForItsHolderAlone(s: &Sandbox) {
    let network = Network::new(s, 2);
    let _master = s.master(LISTEN);
    let agent = join_agent(s, &network, 2, "a");
    for user in ["ana", "ben", "root"] {
        s.log_in(user, MASTER);
    }
    s.remote("ana", "submit --env KEY=secret -- sh -c")
        .arg("echo secret; exec sleep 600")
        .succeeds();
    s.wait("1 --state RUNNING");
    let as_ben = |words: &str| [s.remote("ben", words), s.berth_as(BEN, words)];
    for mut command in ["kill 1", "logs 1", "logs -f 1"].into_iter().flat_map(as_ben) {
        command.fails(1, "job 1 belongs to ana");
    }
    for mut command in ["show 1 --json", "ps --json", "events --json"].into_iter().flat_map(as_ben)
    {
        assert!(!command.succeeds().contains("secret"));
    }
    assert!(s.remote("ana", "show 1 --json").succeeds().contains("secret"));
    for mut command in
        ["token create", "token create --user ana", "token revoke --user ana", "agents drain a"]
            .into_iter()
            .flat_map(as_ben)
    {
        command.fails(1, "only root and the master's own user");
    }
    for mut command in as_ben("token list") {
        let listed = command.succeeds();
        assert_eq!((listed.lines().count(), listed.contains("ben")), (2, true), "{listed}");
    }
    assert!(s.remote("root", "token list").succeeds().contains("ana"));
    s.berth_as(ANA, "kill 1").succeeds();
    s.wait("1 --state KILLED");

    drop(agent);
    let agent_with_certificate = |name: &str, certificate: &str| {
        s.shell(
            ROOT,
            &format!("mkdir -p {name}/agent && cp {certificate} {name}/agent/credentials.pem"),
        )
        .succeeds();
        Daemon::spawn(&mut s.remote_agent(name, MASTER, ""))
    };
    agent_with_certificate("b", "home-root/.config/berth/login.pem")
        .until("a user's certificate cannot act as an agent");
    agent_with_certificate("c", "a/agent/credentials.pem")
        .until("its certificate is that of agent a");
    s.write("home-ben/.config/berth/login.pem", &s.read("a/agent/credentials.pem"));
    s.remote("ben", "ps").fails(1, "an agent's certificate cannot act as a user");
    assert_eq!(s.berth("agents --json").json().as_array().unwrap().len(), 1);
}

fn ROOT_CGROUPS_NETNS_ARevokedLoginEndsAtOnce(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _master = s.master(LISTEN);
    for user in ["ana", "ben"] {
        s.log_in(user, MASTER);
    }
    let unused = s.token("--user ana");
    s.remote("ana", "submit -- true").succeeds();
    let mut following = s.remote("ana", "events --follow").start();
    following.line();
    s.berth("token revoke --user ana").succeeds();
    following.finish().exits(1, "this certificate has been revoked");
    s.remote("ana", &format!("login {MASTER} --token {unused}")).fails(1, "was revoked");
    s.remote("ben", "ps").succeeds();
    let id = s.berth("token list --json").json()[0]["id"].as_str().unwrap().to_owned();
    s.berth(&format!("token revoke {id}")).succeeds();
    s.remote("ben", "ps").fails(1, "revoked");
    s.berth(&format!("token revoke {id}")).fails(1, "there is no such token or login");
    s.berth(&format!("token revoke {}", s.token(""))).succeeds();
    // If her uid is given to somebody else, her login must not reach that uid's jobs.
    s.log_in("ana", MASTER);
    s.write("passwd", &USERS.replace("ana:", "eve:"));
    s.remote("ana", "kill 1").fails(1, "the leading master's host has no user ana");
}

fn ROOT_CGROUPS_NETNS_AMissingUserOrADifferentUidFailsTheLaunch(s: &Sandbox) {
    let network = Network::new(s, 2);
    let _master = s.master(LISTEN);
    s.log_in("ana", MASTER);
    s.write(
        "other-passwd",
        &USERS.replace("ana:x:61000", "eve:x:61000").replace("ben:x:62000", "ben:x:62005"),
    );
    let agent = s.remote_agent("a", MASTER, &format!("--join {}", s.token("")));
    let mut unshared = s.command(ROOT, "unshare");
    unshared.args(["-m", "sh", "-c", "mount --bind other-passwd /etc/passwd && exec \"$@\"", "sh"]);
    let _agent = network
        .spawn_on(2, unshared.arg(agent.get_program()).args(agent.get_args()))
        .ready("registered with");
    s.remote("ana", "run -- touch ran").fails(125, "this host has no user ana");
    s.berth_as(BEN, "run -- touch ran")
        .fails(125, "this host knows ben as uid 62005, and not as 62000");
    assert!(!s.path("ran").exists());
    // A group that the caller has on the master's host is not given on this one.
    assert_eq!(s.shell(ROOT, "setpriv --regid 4 --groups 5 berth run -- id -G").succeeds(), "0\n");
}

fn ROOT_CGROUPS_NETNS_ARemovedAgentsCertificateIsRefusedWithTheReason(s: &Sandbox) {
    let network = Network::new(s, 2);
    let _master = s.master(LISTEN);
    let mut agent = join_agent(s, &network, 2, "a");
    s.submit("", "[ $BERTH_ATTEMPT = 2 ] || exec sleep 600");
    s.wait("1 --state RUNNING");
    let certificate = s.read("a/agent/credentials.pem");
    s.berth("agents remove a").succeeds();
    assert!(!agent.wait().success() && agent.log.contains("an operator removed this agent"));
    s.log_in("ana", MASTER);
    s.write("home-ana/.config/berth/login.pem", &certificate);
    s.remote("ana", "ps").fails(1, "an operator removed this agent");
    s.remote_agent("a", MASTER, "").fails(1, "it has no certificate");
    let _again = join_agent(s, &network, 2, "a");
    s.wait("1");
}

fn ROOT_CGROUPS_NETNS_CertificatesRenewThemselves(s: &Sandbox) {
    let network = Network::new(s, 2);
    let master = s.master(&format!("{LISTEN} --certificate-lifetime 9s"));
    for user in ["ana", "ben"] {
        s.log_in(user, MASTER);
    }
    let mut agent = join_agent(s, &network, 2, "a");
    // Each renewal comes two seconds or more after the last.
    for _ in 0..6 {
        agent.until("renewed the agent's certificate");
        s.remote("ana", "ps").succeeds();
    }
    s.remote("ben", "ps").fails(1, "our certificate has expired");
    let grants = s.berth("token list --json").json();
    assert!(
        grants.as_array().unwrap().iter().all(|g| g["user"] != "ben" && g["expires"].is_string())
    );
    master.crash();
    let _master = s.master(LISTEN);
    s.remote("ana", "run -- true").succeeds();
}

fn ROOT_CGROUPS_NETNS_AnAgentThatARestoredMasterHasForgottenJoinsAgain(s: &Sandbox) {
    let network = Network::new(s, 2);
    drop(s.master(LISTEN));
    s.shell(ROOT, "cp -a state/master backup").succeeds();
    let master = s.master(LISTEN);
    let agent = join_agent(s, &network, 2, "a");
    s.submit("", "exec sleep 600");
    s.wait("1 --state RUNNING");
    agent.crash();
    drop(master);
    s.shell(ROOT, "rm -r state/master && mv backup state/master").succeeds();
    let _master = s.master(LISTEN);
    let _agent = join_agent(s, &network, 2, "a");
    assert_eq!(s.show(2)["name"], "adopted-1.0");
    s.berth("kill 2").succeeds();
    s.wait("2 --state KILLED");
}
