//! A client or an agent acts on a refusal from a master of the other version: it goes to the
//! leader, stops trying, or joins again. The release tells these refusals apart by their wording.

use super::{
    binary::{
        Binary, MASTER_ADDRESS, Version,
        Version::{Current, Released},
    },
    etcd,
};
use crate::support::{CommandExt, Network, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_NETNS_ETCD_RELEASE_ReleasedPeersUnderstandCurrentMastersOnEtcd,
    ROOT_CGROUPS_NETNS_ETCD_RELEASE_CurrentPeersUnderstandReleasedMastersOnEtcd,
    ROOT_CGROUPS_NETNS_RELEASE_AReleasedAgentRejoinsARestoredCurrentMaster,
    ROOT_CGROUPS_NETNS_RELEASE_ACurrentAgentRejoinsARestoredReleasedMaster,
];

fn ROOT_CGROUPS_NETNS_ETCD_RELEASE_ReleasedPeersUnderstandCurrentMastersOnEtcd(s: &Sandbox) {
    check_standby_and_outage(s, Current, Released);
}

fn ROOT_CGROUPS_NETNS_ETCD_RELEASE_CurrentPeersUnderstandReleasedMastersOnEtcd(s: &Sandbox) {
    check_standby_and_outage(s, Released, Current);
}

fn check_standby_and_outage(s: &Sandbox, masters: Version, peers: Version) {
    let _network = Network::new(s, 1);
    let masters = Binary::new(s, masters);
    let peers = Binary::new(s, peers);
    let server = etcd::start(s);
    let _leader = masters.spawn(etcd::second_master(s)).ready(etcd::LEADS);
    let mut standby = masters.spawn(etcd::first_master(s)).ready("stands by");

    // Both know only the standby's address.
    let _agent = peers.remote_agent(MASTER_ADDRESS);
    peers.log_in("ana", MASTER_ADDRESS);
    assert_eq!(peers.remote("run -- id -un").succeeds(), "ana\n");

    server.crash();
    standby.until("it cannot use etcd");
    peers.command(ROOT, "submit -- true").fails(1, "the job was not stored");
}

fn ROOT_CGROUPS_NETNS_RELEASE_AReleasedAgentRejoinsARestoredCurrentMaster(s: &Sandbox) {
    check_rejoin(s, Current, Released);
}

fn ROOT_CGROUPS_NETNS_RELEASE_ACurrentAgentRejoinsARestoredReleasedMaster(s: &Sandbox) {
    check_rejoin(s, Released, Current);
}

/// The backup is older than the agent's certificate, and than its running task.
fn check_rejoin(s: &Sandbox, master_version: Version, agent_version: Version) {
    let _network = Network::new(s, 1);
    let master_binary = Binary::new(s, master_version);
    let agent_binary = Binary::new(s, agent_version);
    drop(master_binary.master());
    s.shell(ROOT, "cp -a state/master backup").succeeds();
    let master = master_binary.master();
    let agent = agent_binary.remote_agent(MASTER_ADDRESS);
    s.submit("--gpus 1", "exec sleep 600");
    s.wait("1 --state RUNNING");
    drop(agent);
    drop(master);

    s.shell(ROOT, "rm -r state/master && mv backup state/master").succeeds();
    let _master = master_binary.master();
    let _agent = agent_binary.remote_agent(MASTER_ADDRESS);
    let adopted = s.show(2);
    assert_eq!(adopted["name"], "adopted-1.0");
    assert_eq!(adopted["resources"]["gpus"], 1);
    s.berth("kill 2").succeeds();
    s.wait("2 --state KILLED");
}
