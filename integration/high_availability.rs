//! High availability: several masters on a real etcd, through failovers, outages and a migration.

use std::{
    collections::BTreeSet,
    sync::mpsc::{self, Receiver},
    thread,
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustix::process::Signal;

use crate::support::{ANA, CommandExt, Daemon, Network, ROOT, Sandbox, states};

crate::tests![
    ROOT_CGROUPS_NETNS_ETCD_NoJobIsLostOrRunTwiceThroughFailovers,
    ROOT_CGROUPS_NETNS_ETCD_WithEtcdDownTasksRunOnAndSubmitFails,
    ROOT_CGROUPS_NETNS_ETCD_AnIdleLeaderNoticesThatEtcdWasRestored,
    ROOT_CGROUPS_NETNS_ETCD_AStandbysSocketServesItsUsersAsThemselves,
    ROOT_CGROUPS_NETNS_ETCD_AClusterMovesToEtcdOverTlsWhileItsTasksRun,
    ROOT_CGROUPS_NETNS_ETCD_DEBUG_ALargeJobIsStoredWholeOrNotAtAll,
];

const MASTERS: &str = "10.0.0.1:7070,10.0.0.2:7070,10.0.0.3:7070";
const SINGLE_ETCD_FLAGS: &str = "--etcd http://10.0.0.1:2379 --lease 3s";
/// What a master logs when it wins the election.
const LEADS: &str = "this master leads";

/// Starts etcd on `host`, as a member of a cluster on the hosts `members`.
fn etcd_member(
    s: &Sandbox,
    network: &Network,
    host: usize,
    members: &[usize],
    flags: &str,
) -> Daemon {
    let scheme = if flags.contains("cert") { "https" } else { "http" };
    let peers: Vec<String> =
        members.iter().map(|n| format!("e{n}=http://10.0.0.{n}:2380")).collect();
    let client = format!("{scheme}://10.0.0.{host}:2379");
    let peer = format!("http://10.0.0.{host}:2380");
    let flags = format!(
        "--name e{host} --initial-cluster {} --listen-client-urls {client} --advertise-client-urls {client} \
         --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} {flags}",
        peers.join(",")
    );
    network.spawn_on(host, s.command(ROOT, "etcd").args(flags.split_whitespace())).foreign()
}

fn single_etcd(s: &Sandbox, network: &Network, flags: &str) -> Daemon {
    etcd_member(s, network, 1, &[1], flags).ready("ready to serve")
}

/// The master for that host. The one on host 1 has the socket that `Sandbox::berth` uses.
fn master_command(s: &Sandbox, host: usize, flags: &str) -> std::process::Command {
    let socket = if host == 1 { "master.sock".to_owned() } else { format!("master{host}.sock") };
    s.berth(&format!(
        "master --state-dir master{host} --socket {socket} --listen 10.0.0.{host}:7070 {flags}"
    ))
}

fn join_agent(s: &Sandbox, network: &Network, host: usize) -> Daemon {
    let mut agent =
        s.remote_agent(&format!("node{host}"), MASTERS, &format!("--join {}", s.token("")));
    network.spawn_on(host, &mut agent).ready("registered with the master")
}

/// Waits until six more submissions are acknowledged and a new job has run. Adds the ids of
/// acknowledged jobs to `all`.
fn wait_for_progress(s: &Sandbox, acknowledged: &Receiver<u64>, all: &mut Vec<u64>) {
    all.extend(acknowledged.try_iter());
    all.extend(acknowledged.iter().take(6));
    s.remote("ana", "run --on node4 -- true").succeeds();
}

fn ROOT_CGROUPS_NETNS_ETCD_NoJobIsLostOrRunTwiceThroughFailovers(s: &Sandbox) {
    let network = Network::new(s, 9);
    let mut members = [7, 8, 9]
        .map(|host| etcd_member(s, &network, host, &[7, 8, 9], ""))
        .map(|e| e.ready("ready to serve"));
    let flags = "--etcd http://10.0.0.7:2379,http://10.0.0.8:2379,http://10.0.0.9:2379 --lease 3s --agent-timeout 4s";
    let start = |host| network.spawn_on(host, &mut master_command(s, host, flags));
    let mut masters =
        [start(1).ready(LEADS), start(2).ready("stands by"), start(3).ready("stands by")];
    let _agents = [4, 5].map(|host| join_agent(s, &network, host));
    s.log_in("ana", MASTERS);
    s.make_gate("gate");
    s.shell(ANA, ": >runs").succeeds();
    let long = "echo before; read x <gate; echo after";
    let mut long = network.on(6, || s.remote("ana", "run --on node5 -- sh -c").arg(long).start());
    assert_eq!(long.line(), "before");
    let leader = || loop {
        let record =
            network.run_on(6, "etcdctl --endpoints 10.0.0.7:2379,10.0.0.8:2379 get /berth/leader");
        match (1..=3).find(|host| record.contains(&format!("10.0.0.{host}:7070"))) {
            Some(host) => break host,
            None => drop(network.on(6, || s.remote("ana", "ps").succeeds())),
        }
    };

    let mut submit = s.remote("ana", "submit --gpus 1 -- sh -c");
    let (sender, acknowledged) = mpsc::channel();
    let mut all = Vec::new();
    // A thread submits jobs throughout, and sends the id of each one that was acknowledged.
    let load = network.on(6, || {
        thread::spawn(move || {
            submit.arg("echo $BERTH_JOB >>runs");
            while sender.send(submit.succeeds().trim().parse::<u64>().unwrap()).is_ok() {}
        })
    });
    wait_for_progress(s, &acknowledged, &mut all);

    let killed = leader();
    masters[killed - 1].kill();
    wait_for_progress(s, &acknowledged, &mut all);
    masters[killed - 1] = start(killed).ready("stands by");

    let frozen = leader();
    masters[frozen - 1].process.signal(Signal::STOP);
    wait_for_progress(s, &acknowledged, &mut all);
    masters[frozen - 1].process.signal(Signal::CONT);
    masters[frozen - 1].until("no longer leads");
    wait_for_progress(s, &acknowledged, &mut all);

    let cut_off = leader();
    network.cut(cut_off, &["tcp dport 2379", "tcp sport 2379"]);
    masters[cut_off - 1].until("it cannot use etcd");
    wait_for_progress(s, &acknowledged, &mut all);
    assert_ne!(leader(), cut_off);
    network.heal(cut_off);
    masters[cut_off - 1].until("stands by");

    network.cut(5, &["meta l4proto tcp"]);
    let mut events = s.remote("ana", "events --follow --job 1 --json").start();
    s.remote("ana", "wait 1.0 --state TASK_UNREACHABLE").succeeds();
    wait_for_progress(s, &acknowledged, &mut all);
    network.heal(5);
    while !events.line().contains("is back") {}
    wait_for_progress(s, &acknowledged, &mut all);
    members[2].kill();
    wait_for_progress(s, &acknowledged, &mut all);
    drop(acknowledged);
    load.join().unwrap();

    s.open_gate("gate");
    assert_eq!(long.finish().exits(0, "").stdout(), "after\n");
    events.finish();
    assert_eq!(states(&s.show(1)), "ACCEPTED RUNNING COMPLETED");
    for job in s.remote("ana", "ps --json").json().as_array().unwrap() {
        s.remote("ana", &format!("wait {}", job["id"])).succeeds();
    }
    let runs: Vec<u64> = s.read("runs").lines().map(|line| line.parse().unwrap()).collect();
    let distinct: BTreeSet<u64> = runs.iter().copied().collect();
    assert_eq!(distinct.len(), runs.len(), "a job has run twice");
    assert!(all.is_sorted_by(|a, b| a < b), "an id was given twice");
    assert!(all.iter().all(|job| distinct.contains(job)), "a job is lost");
    // No retry of a submission made a second job. A job that ran and is not in `all` can only have
    // been submitted as the load ended.
    assert!(runs.iter().filter(|job| !all.contains(job)).all(|job| Some(job) > all.last()));
}

fn ROOT_CGROUPS_NETNS_ETCD_WithEtcdDownTasksRunOnAndSubmitFails(s: &Sandbox) {
    let network = Network::new(s, 4);
    let server = single_etcd(s, &network, "");
    let mut master = Daemon::spawn(&mut master_command(s, 1, SINGLE_ETCD_FLAGS)).ready(LEADS);
    let _agent = join_agent(s, &network, 4);
    s.log_in("ana", "10.0.0.1:7070");
    s.make_gate("gate");
    let mut run = s.job(ROOT, "run", "echo before; read x <gate; echo after; exit 3").start();
    assert_eq!(run.line(), "before");
    server.crash();
    master.until("it cannot use etcd");
    s.berth("submit -- true")
        .fails(1, "the job was not stored: this master does not lead: it cannot use etcd");
    s.remote("ana", "submit -- true").fails(1, "it cannot use etcd: http://10.0.0.1:2379");
    s.open_gate("gate");
    let _server = single_etcd(s, &network, "");
    assert_eq!(run.finish().exits(3, "").stdout(), "after\n");
    assert_eq!(s.submit("--on nowhere", "true"), 2);
}

fn ROOT_CGROUPS_NETNS_ETCD_AnIdleLeaderNoticesThatEtcdWasRestored(s: &Sandbox) {
    let network = Network::new(s, 1);
    let server = single_etcd(s, &network, "");
    // The backup has the leader's lease, which is long enough to outlast the restore.
    let flags = "--etcd http://10.0.0.1:2379 --lease 20s";
    let mut master = Daemon::spawn(&mut master_command(s, 1, flags)).ready(LEADS);
    s.submit("--name kept", "true");
    network.run_on(1, "etcdctl --endpoints 10.0.0.1:2379 snapshot save backup.db");
    s.submit("--name lost", "true");
    server.crash();
    let peer = "http://10.0.0.1:2380";
    let member =
        format!("--name e1 --initial-cluster e1={peer} --initial-advertise-peer-urls {peer}");
    network.run_on(1, &format!("etcdctl snapshot restore backup.db --data-dir restored {member}"));
    let _server = single_etcd(s, &network, "--data-dir restored");
    master.until("no longer leads");
    master.until(LEADS);
    let jobs = s.berth("ps --json").json();
    assert_eq!((jobs.as_array().unwrap().len(), &jobs[0]["name"]), (1, &"kept".into()));
}

fn ROOT_CGROUPS_NETNS_ETCD_AStandbysSocketServesItsUsersAsThemselves(s: &Sandbox) {
    let network = Network::new(s, 2);
    let _server = single_etcd(s, &network, "");
    let leader = network.spawn_on(2, &mut master_command(s, 2, SINGLE_ETCD_FLAGS)).ready(LEADS);
    let mut up = s.up(&format!("--listen 10.0.0.1:7070 {SINGLE_ETCD_FLAGS}"));
    assert_eq!(s.job(ANA, "run --gpus 1", "id -un").succeeds(), "ana\n");
    s.berth_as(crate::support::BEN, "logs 1").fails(1, "job 1 belongs to ana");
    s.berth_as(ANA, "token create").fails(1, "only root");
    s.berth_as(65_000, "run -- true").fails(125, "the leading master's host has no user 65000");
    // A client that knows only the standby is redirected to the leader.
    s.log_in("ana", "10.0.0.1:7070");
    s.remote("ana", "show 1").succeeds();
    s.berth(&format!("master --state-dir deaf --socket deaf.sock {SINGLE_ETCD_FLAGS}"))
        .fails(1, "give --listen");
    drop(leader);
    up.until(LEADS);
    assert_eq!(s.berth_as(ANA, "run -- id -un").succeeds(), "ana\n");
}

fn ROOT_CGROUPS_NETNS_ETCD_AClusterMovesToEtcdOverTlsWhileItsTasksRun(s: &Sandbox) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "an authority for etcd");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    s.write("ca.pem", &authority.pem());
    s.write("key.pem", &key.serialize_pem());
    s.write(
        "cert.pem",
        &CertificateParams::new(["10.0.0.1".into()])
            .unwrap()
            .signed_by(&key, &authority)
            .unwrap()
            .pem(),
    );
    let network = Network::new(s, 4);
    let _server = single_etcd(
        s,
        &network,
        "--cert-file cert.pem --key-file key.pem --client-cert-auth --trusted-ca-file ca.pem",
    );
    let flags =
        "--etcd https://10.0.0.1:2379 --etcd-ca ca.pem --etcd-cert cert.pem --etcd-key key.pem";

    drop(Daemon::spawn(&mut master_command(s, 1, "")).ready("listening"));
    master_command(s, 1, flags).fails(1, "has a cluster of its own");
    let master = Daemon::spawn(&mut master_command(s, 1, "")).ready("listening");
    let _agent = join_agent(s, &network, 4);
    s.log_in("ana", MASTERS);
    s.make_gate("gate");
    s.remote("ana", "run -- echo first").succeeds();
    s.submit("", "read x <gate");
    s.wait("2 --state RUNNING");
    let history = s.berth("events --json").succeeds();
    let migrate = |flags: &str| s.berth(&format!("migrate --state-dir master1 {flags}"));
    migrate(flags).fails(1, "another master is running");
    drop(master);
    master_command(s, 1, flags).fails(1, "move it to etcd with `berth migrate`");
    migrate("--etcd https://10.0.0.1:2379 --etcd-ca ca.pem").fails(1, "https://10.0.0.1:2379: ");
    migrate(flags).fails(0, "records to etcd");
    migrate(flags).fails(0, "has been moved already");
    master_command(s, 1, "").fails(1, "belongs to a master on etcd");

    let _second = network.spawn_on(2, &mut master_command(s, 2, flags)).ready(LEADS);
    assert_eq!(s.remote("ana", "events --json").succeeds(), history);
    s.open_gate("gate");
    s.remote("ana", "wait 2").succeeds();
    assert_eq!(s.remote("ana", "logs 1").succeeds(), "first\n");
}

fn ROOT_CGROUPS_NETNS_ETCD_DEBUG_ALargeJobIsStoredWholeOrNotAtAll(s: &Sandbox) {
    let network = Network::new(s, 1);
    let _server = single_etcd(s, &network, "");
    for (step, jobs_before_the_repeat) in [("intent-written", 0), ("intent-partly-applied", 2)] {
        let mut crashing = master_command(s, 1, SINGLE_ETCD_FLAGS);
        let mut crashing =
            Daemon::spawn(crashing.env("BERTH_CRASH_AT", format!("etcd:{step}"))).ready(LEADS);
        let submit = s.berth("submit --tasks 10000 -- true").start();
        assert!(!crashing.wait().success());
        submit.process.signal(Signal::STOP);
        let _next = Daemon::spawn(&mut master_command(s, 1, SINGLE_ETCD_FLAGS)).ready(LEADS);
        assert_eq!(s.berth("ps --json").json().as_array().unwrap().len(), jobs_before_the_repeat);
        submit.process.signal(Signal::CONT);
        let job = submit.finish().exits(0, "").stdout().trim().parse().unwrap();
        assert_eq!(job, jobs_before_the_repeat.max(1) as u64);
        assert_eq!(s.show(job)["tasks"][9999]["history"][0]["state"], "TASK_PENDING");
    }
}
