//! The queue file's people: admins, denied users, and each user's limits.

use serde_json::json;

use super::{kill, text};
use crate::support::{ANA, BEN, CommandExt, Network, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_ALeadControlsTheirGroupsJobsAndIsOnRecord,
    ROOT_CGROUPS_NETNS_ThreeCommandsShutAUserOut,
    ROOT_CGROUPS_AWrongQueueFileIsShownUntilItIsMended,
];

fn ROOT_CGROUPS_ALeadControlsTheirGroupsJobsAndIsOnRecord(s: &Sandbox) {
    let leads = BEN + 1;
    s.write("queues.yaml", &format!(
        "queues:\n- {{name: vision, users: [{ANA}], admins: [\"%{leads}\"], max_tasks_per_user: 3}}\n- {{name: speech, users: [{BEN}]}}"
    ));
    let mut master = s.master("--queues queues.yaml");
    let _agent = s.agent("");
    s.job(ANA, "submit", "exec sleep 600").succeeds();
    s.job(ANA, "submit --gpus 5 --tasks 2", "true").succeeds();
    s.job(ANA, "submit", "true")
        .fails(1, "allows one user 3 tasks in live jobs, and this would make 4");
    s.job(ROOT, "submit", "true").fails(1, "give --queue with one of root.vision, root.speech");
    s.submit("--queue speech --gpus 5", "true");
    s.wait("1 --state RUNNING");
    assert_eq!(s.show(1)["queue"], "root.vision");

    s.berth_as(BEN, "hold 2").succeeds();
    s.berth_as(ANA, "release 2").fails(1, "you cannot lift that hold");
    s.berth("hold 2").succeeds();
    s.berth_as(BEN, "release 2").fails(1, "you cannot lift that hold");
    s.berth_as(BEN, "update 2 --time 1h").succeeds();
    s.berth_as(BEN, "update 2 --queue speech").fails(1, "root.speech");
    s.berth_as(BEN, "logs 1").fails(1, "only its owner and root");
    assert_eq!(s.berth_as(BEN, "show 1 --json").json()["command"], json!(null));
    s.berth_as(BEN, "kill 3").fails(1, "the admins of root.speech");
    s.berth_as(BEN, "agents drain node1").fails(1, "the admins at the top");
    s.berth_as(BEN, "kill 1").succeeds();
    s.wait("1 --state KILLED");
    s.berth_as(BEN, "kill 1").succeeds();
    s.berth("agents drain node1 --reason fans").succeeds();
    let gpu = &s.berth("gpus --json").json()[0];
    assert_eq!(
        json!([gpu["state"], gpu["message"]]),
        json!(["BUSY", "its agent is draining: fans"])
    );

    master.kill();
    let _master = s.master("--queues queues.yaml");
    let entries = s.berth_as(ANA, "audit --since 1h --json").json();
    let entries = entries
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| ["by", "action", "subject"].map(|key| text(&entry[key])).join(" "));
    assert_eq!(
        entries.collect::<Vec<_>>(),
        ["62000 hold 2", "root hold 2", "62000 update 2", "62000 kill 1", "root drain node1"]
    );
    let killing = &s.show(1)["history"][2];
    assert_eq!(json!([killing["state"], killing["by"]]), json!(["KILLING", "62000"]));
    kill(s, "2 3");
}

fn ROOT_CGROUPS_NETNS_ThreeCommandsShutAUserOut(s: &Sandbox) {
    let _network = Network::new(s, 1);
    s.write("queues.yaml", "queues: []");
    let _up = s.up("--queues queues.yaml --listen 10.0.0.1:7070");
    s.log_in("ben", "10.0.0.1:7070");
    s.job(BEN, "submit --gpus 4", "exec sleep 600").succeeds();
    s.job(BEN, "submit --gpus 4", "touch ran").succeeds();
    s.wait("1 --state RUNNING");

    s.write("queues.yaml", "deny_users: [ben]");
    s.berth("queues reload").succeeds();
    assert_eq!(s.show(2)["waiting"]["reason"], "HELD");
    s.berth_as(BEN, "update 1 --time 10d").fails(1, "deny_users");
    s.berth_as(BEN, "release 2").run();
    kill(s, "1");
    s.job(ANA, "run --gpus 4", "true").succeeds();
    assert!(!s.path("ran").exists());
    s.berth("token revoke --user ben").succeeds();
    s.berth("kill --user ben").fails(0, "killed 1 job");
    for words in ["submit -- true", "retry 2", "token create --user ben"] {
        s.berth_as(BEN, words).fails(1, "ben is in the deny_users of queue root");
    }
    assert_eq!(s.remote("ben", "ps").run().code, 1);
    let sees_tokens = |user| s.berth_as(user, "audit").succeeds().contains("revoke");
    assert!(sees_tokens(ROOT) && !sees_tokens(ANA));
}

fn ROOT_CGROUPS_AWrongQueueFileIsShownUntilItIsMended(s: &Sandbox) {
    s.write("queues.yaml", "queues: [{name: a}]");
    s.berth("queues check queues.yaml").fails(0, "no master answers");
    let _up = s.up("--queues queues.yaml --resources cpus:8;cpus(gone):1");
    s.write("queues.yaml", "queues:\n- name: a\n  idle_limit: soon\n");
    s.berth("queues check queues.yaml").fails(1, "queues.yaml:3");
    s.berth("queues reload").fails(1, "queues.yaml:3");
    assert!(
        s.berth_as(ANA, "queues").fails(0, "the last reload failed").stdout().contains("root.a")
    );

    s.write(
        "queues.yaml",
        "queues: [{name: a, guaranteed: {gpus: 9}, max_per_user: {jobs: 2}, deny_users: [bne]}]",
    );
    for words in ["queues check queues.yaml", "queues reload", "queues"] {
        let warnings = s.berth(words).fails(0, "root.gone, which is no queue").stderr;
        assert!(
            warnings.contains("the resource jobs, which no agent has")
                && warnings.contains("the guarantees come to"),
            "{warnings}"
        );
        assert!(
            warnings.contains("warning: there is no user bne")
                && !warnings.contains("the last reload failed"),
            "{warnings}"
        );
    }
}
