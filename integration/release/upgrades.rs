//! A current master takes over from a released one, while jobs wait and run.

use std::process::Command;

use serde_json::Value;

use super::{
    binary::{
        Binary,
        Version::{Current, Released},
    },
    etcd, json,
};
use crate::support::{ANA, Background, CommandExt, Daemon, Network, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_NETNS_RELEASE_AMasterOnSqliteIsUpgradedInPlace,
    ROOT_CGROUPS_NETNS_ETCD_RELEASE_AMasterOnEtcdIsUpgradedInPlace,
    ROOT_CGROUPS_NETNS_ETCD_RELEASE_ACurrentStandbyTakesOverFromAReleasedLeader,
];

/// What a master logs when the agent has come back.
const AGENT_IS_BACK: &str = "agent node1 registered";

fn ROOT_CGROUPS_NETNS_RELEASE_AMasterOnSqliteIsUpgradedInPlace(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let master = Binary::new(s, Released).master();
    let workload = Workload::start(s);
    // After a crash, the latest changes are only in SQLite's write-ahead log.
    master.crash();
    upgrade_in_place(s, workload, || s.master_command(""));
}

fn ROOT_CGROUPS_NETNS_ETCD_RELEASE_AMasterOnEtcdIsUpgradedInPlace(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _server = etcd::start(s);
    let master = Binary::new(s, Released).spawn(etcd::first_master(s)).ready(etcd::LEADS);
    let workload = Workload::start(s);
    drop(master);
    upgrade_in_place(s, workload, || etcd::first_master(s));
}

/// The first start migrates the store, and the second reads what the first has written.
fn upgrade_in_place(s: &Sandbox, workload: Workload, master_command: impl Fn() -> Command) {
    let migrating = Daemon::spawn(&mut master_command()).ready(AGENT_IS_BACK);
    workload.assert_unchanged(s);
    drop(migrating);
    let _master = Daemon::spawn(&mut master_command()).ready(AGENT_IS_BACK);
    workload.assert_unchanged(s);
    workload.finish(s);
}

fn ROOT_CGROUPS_NETNS_ETCD_RELEASE_ACurrentStandbyTakesOverFromAReleasedLeader(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _server = etcd::start(s);
    let leader = Binary::new(s, Released).spawn(etcd::second_master(s)).ready(etcd::LEADS);
    // The standby has the sandbox's socket, and forwards its callers to the leader.
    let mut standby = Daemon::spawn(&mut etcd::first_master(s)).ready("stands by");
    let workload = Workload::start(s);
    drop(leader);
    standby.until(AGENT_IS_BACK);
    workload.assert_unchanged(s);
    workload.finish(s);
}

/// Listings that do not change while the workload stands still. Those of a running job's use do.
const LISTINGS: [&str; 7] =
    ["ps --all", "show 1", "show 3", "show 4", "events", "agents", "queues"];

/// A released agent and client. Job 1 has failed, job 2 runs on every GPU, and jobs 3 and 4 wait.
struct Workload {
    _agent: Daemon,
    running: Background,
    /// What the release printed for each of `LISTINGS`.
    listed: [Value; LISTINGS.len()],
}

impl Workload {
    fn start(s: &Sandbox) -> Self {
        let released = Binary::new(s, Released);
        let agent = released.local_agent("");
        released.job(ANA, "run --gpus 1", "echo ended; exit 3").fails(3, "");
        let echo_input = "echo ready; read line; echo $line; exit 4";
        let mut running = released.job(ANA, "run --gpus 4", echo_input).start();
        assert_eq!(running.line(), "ready");
        released.command(ANA, "wait 2 --state RUNNING").succeeds();
        // The two have the same environment, and the second needs it after the first has ended.
        for flags in ["submit --gpus 1 --env GIVEN=flag", "submit --after 3 --env GIVEN=flag"] {
            let mut submit = released.job(ANA, flags, "echo $BERTH_JOB $GIVEN $INHERITED");
            submit.env("INHERITED", "caller").succeeds();
        }
        let listed = LISTINGS.map(|listing| list(&released, listing));
        Self { _agent: agent, running, listed }
    }

    #[track_caller]
    fn assert_unchanged(&self, s: &Sandbox) {
        for version in [Current, Released] {
            let client = Binary::new(s, version);
            for (listing, before) in LISTINGS.iter().zip(&self.listed) {
                json::assert_compatible(listing, &list(&client, listing), before);
            }
        }
    }

    fn finish(mut self, s: &Sandbox) {
        self.running.send("still attached");
        assert_eq!(self.running.finish().exits(4, "").stdout(), "still attached\n");
        s.wait("4");
        for (job, output) in [(1, "ended\n"), (3, "3 flag caller\n"), (4, "4 flag caller\n")] {
            assert_eq!(s.berth(&format!("logs {job}")).succeeds(), output);
        }
        assert_eq!(s.submit("--on nowhere", "true"), 5);
    }
}

#[track_caller]
fn list(client: &Binary, listing: &str) -> Value {
    json::parse(&client.command(ROOT, &format!("{listing} --json")).succeeds())
}
