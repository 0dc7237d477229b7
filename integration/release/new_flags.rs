//! A released master or agent is never left to ignore what a job has asked for.

use super::binary::{Binary, Version::Released};
use crate::support::{ANA, CommandExt, Network, Sandbox};

crate::tests![
    ROOT_CGROUPS_NETNS_RELEASE_AReleasedMasterGetsNoJobThatItWouldMisread,
    ROOT_CGROUPS_NETNS_RELEASE_AReleasedAgentGetsOnlyTheJobsThatItCanRun,
];

fn ROOT_CGROUPS_NETNS_RELEASE_AReleasedMasterGetsNoJobThatItWouldMisread(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let released = Binary::new(s, Released);
    let _master = released.master();
    s.write("lines", "a\n");
    for flags in [
        "--hold",
        "--dry-run",
        "--begin +1h",
        "--each lines",
        "--resume 1",
        "--exclusive",
        "--error e",
    ] {
        s.job(ANA, &format!("submit {flags}"), "true").fails(1, "the master is too old");
    }
    assert_eq!(s.submit("", "true"), 1);
    for words in
        ["update 1 --first", "hold 1", "requeue 1", "retry 1", "kill --me", "show --spec 1"]
    {
        s.berth(words).fails(1, "the master is too old");
    }
}

fn ROOT_CGROUPS_NETNS_RELEASE_AReleasedAgentGetsOnlyTheJobsThatItCanRun(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _master = s.master("");
    let released = Binary::new(s, Released);
    let old_agent = released.local_agent("");
    s.submit("--time 1h", "[ $BERTH_ATTEMPT = 2 ] || exec sleep 600");
    s.wait("1 --state RUNNING");
    s.write("lines", "a\n");
    assert_eq!(s.job(ANA, "run --each lines", "echo {} $BERTH_ITEM").succeeds(), "a a\n");
    for flags in ["--warn USR1@1m", "--error e", "--stop command", "--nodes 1 --allocate"] {
        s.job(ANA, &format!("submit {flags}"), "true").fails(0, "needs a newer version");
    }

    drop(old_agent);
    let _agent = s.agent("");
    s.wait("3 4 5 6");
    // The agent is new, and job 1's executor is not.
    s.berth("update 1 --time +1h").fails(1, "started by an older agent");
    s.berth("signal USR1 1").fails(1, "started by an older Berth");
    s.berth("requeue 1").succeeds();
    s.wait("1");
    released.command(ANA, "wait 1").succeeds();
    released.command(ANA, "show 1").succeeds();
}
