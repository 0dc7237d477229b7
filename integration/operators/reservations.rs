//! Reservations, for maintenance and for users.

use serde_json::json;

use super::{kill, text};
use crate::support::{ANA, BEN, CommandExt, Sandbox};

crate::tests![
    ROOT_CGROUPS_MaintenanceLetsOnlyShortJobsAndRootsBurnInStart,
    ROOT_CGROUPS_ReservedGpusAreTheirUsersAloneThroughARestart,
];

fn ROOT_CGROUPS_MaintenanceLetsOnlyShortJobsAndRootsBurnInStart(s: &Sandbox) {
    let _up = s.up("");
    s.job(ANA, "submit --gpus 1", "exec sleep 600").succeeds();
    s.job(ANA, "submit --gpus 1 --time 30m", "exec sleep 600").succeeds();
    s.wait("1 2 --state RUNNING");
    s.berth("reserve create later --from +1h --for 2h --on node1")
        .fails(0, "may still run then: 1\n");
    s.berth("reserve create later --from +5h --for 2h --on node1").fails(1, "already");
    s.berth("reserve create other --from +5h --for 2h --on node9").fails(1, "no agent named node9");
    s.job(ANA, "run --time 10m", "true").succeeds();
    s.job(ANA, "submit --time 2h", "true").succeeds();
    let waits = s.show(4);
    assert!(
        waits["waiting"]["reason"] == "RESERVATION" && text(&waits["message"]).contains("later"),
        "{waits}"
    );
    assert!(waits["waiting"]["expected_start"].is_string(), "{waits}");
    s.berth_as(ANA, "update 2 --time +1h").fails(1, "would run into the reservation later");
    s.berth("reserve delete later").succeeds();
    s.wait("4");

    s.berth("reserve create now --from now --for 1h --on node1 --evict").fails(0, "are preempted");
    s.job(ANA, "run --reservation now", "true").fails(125, "not for this user");
    s.berth("run --reservation now --gpus 4 -- true").succeeds();
    assert_eq!(s.show(1)["tasks"][0]["attempt"], 2);
    assert_eq!(s.berth("gpus --json").json()[0]["message"], "its host is in the maintenance now");
    kill(s, "1 2");
}

fn ROOT_CGROUPS_ReservedGpusAreTheirUsersAloneThroughARestart(s: &Sandbox) {
    let mut master = s.master("");
    let _agent = s.agent("");
    s.berth(&format!("reserve create paper --from now --for 1h --gpus 3 --user {ANA}")).succeeds();
    master.kill();
    let _master = s.master("");
    let listed = &s.berth_as(BEN, "reserve list --json").json()[0];
    assert_eq!(
        json!([listed["agents"], listed["gpus"], listed["users"]]),
        json!([["node1"], 3, ["61000"]])
    );
    for _ in 1..=2 {
        s.job(BEN, "submit --gpus 1", "exec sleep 600").succeeds();
    }
    s.wait("1 --state RUNNING");
    assert_eq!(s.show(2)["waiting"]["reason"], "RESERVATION");
    s.job(ANA, "run --gpus 3 --reservation paper", "true").succeeds();
    assert!(s.berth("show --spec 3").succeeds().contains("reservation: paper\n"));
    let in_job = s
        .berth_as(ANA, "slurm srun --reservation=paper -G 3 printenv SLURM_JOB_RESERVATION")
        .succeeds();
    assert_eq!(in_job, "paper\n");
    s.job(ANA, "submit --reservation none", "true").fails(1, "there is no reservation none");
    s.berth("reserve delete paper").succeeds();
    s.wait("2 --state RUNNING");
    kill(s, "1 2");
}
