//! The daemons' state on disk: older and newer formats, damaged files, and restored backups.

use std::{fs, path::Path};

use serde_json::json;

use crate::{
    recovery::STATES_UP_TO_RUNNING,
    support::{CommandExt, GPUS, ROOT, Sandbox, states},
};

crate::tests![
    ROOT_CGROUPS_StateOfFormat1OpensAndItsJobsContinue,
    ROOT_CGROUPS_ANewerOrDamagedIdentityIsRefusedUntouched,
    ROOT_CGROUPS_AnAgentRefusesAMasterOlderThanOneItHasServed,
    ROOT_CGROUPS_ATornLastUpdateIsDropped,
    ROOT_CGROUPS_DamagedRecordsAreKeptAndTheirGpusWithheld,
    ROOT_CGROUPS_AMasterRestoredFromABackupStartsNothingTwice,
];

/// In the fixture, job 1 has completed, job 2 ended while both daemons were down, and job 3 waits.
fn ROOT_CGROUPS_StateOfFormat1OpensAndItsJobsContinue(s: &Sandbox) {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1/state");
    s.command(ROOT, "cp").arg("-r").arg(fixture).arg("state").succeeds();
    s.set_boot_id("boot-of-the-fixture");
    let _up = s.up("--simulate-gpus 1");
    s.wait("3");
    let task = &s.show(2)["tasks"][0];
    assert_eq!(
        (states(task), &task["exit_code"]),
        (format!("{STATES_UP_TO_RUNNING} TASK_FAILED"), &json!(42))
    );
    for (job, output) in [(1, "first\n"), (2, "second\n"), (3, "third\n")] {
        assert_eq!(s.berth(&format!("logs {job}")).succeeds(), output);
    }
}

fn ROOT_CGROUPS_ANewerOrDamagedIdentityIsRefusedUntouched(s: &Sandbox) {
    drop(s.up(""));
    for (identity, complaint) in [
        (r#"{"format": 99, "new": []}"#, "identity.json has format 99"),
        (r#"{"format": 1, "id"#, "identity.json is damaged"),
    ] {
        s.write("state/agent/identity.json", identity);
        let list = || s.shell(ROOT, "find state/agent -printf '%p %s %T@\\n'").succeeds();
        let before = list();
        s.agent_command("").fails(1, complaint);
        assert_eq!(list(), before);
    }
}

fn ROOT_CGROUPS_ATornLastUpdateIsDropped(s: &Sandbox) {
    let _master = s.master("");
    let agent = s.agent("");
    s.submit("--gpus 4", "sleep 600");
    s.wait("1 --state RUNNING");
    agent.crash();
    for executor in s.executors() {
        executor.kill();
        assert!(executor.exits());
    }
    s.shell(ROOT, r#"printf '{"uuid":"12' >>$(ls state/agent/live/*/updates.jsonl)"#).succeeds();

    let agent = s.agent("");
    s.berth("run --gpus 4 -- true").succeeds();
    assert_eq!(s.show(1)["reason"], "EXECUTOR_LOST");
    assert!(!agent.log.contains("damaged") && !s.path("state/agent/damaged").exists());
}

fn ROOT_CGROUPS_DamagedRecordsAreKeptAndTheirGpusWithheld(s: &Sandbox) {
    let _master = s.master("");
    let mut agent = s.agent("");
    let cases: [&[&str]; 3] =
        [&["record.json"], &["updates.jsonl"], &["record.json", "updates.jsonl"]];
    for files in cases {
        let mut run = s.job(ROOT, "run --gpus 1", "echo $BERTH_GPUS; read stop; exit 6").start();
        assert_eq!(run.line(), GPUS[0].1);
        agent.kill();
        let dir = s.live_attempt();
        for file in files {
            fs::write(dir.join(file), "damage\n").unwrap();
        }

        agent = s.agent("");
        assert!(
            agent.log.contains(&format!("{} is damaged", dir.join(files[0]).display())),
            "{}",
            agent.log
        );
        let others = s.job(ROOT, "run --gpus 3", "echo $BERTH_GPUS").succeeds();
        assert!(!others.contains(GPUS[0].1), "{others}");
        run.finish().exits(6, "");
        s.berth("run --gpus 4 -- true").succeeds();
        let kept = s.path("state/agent/damaged").join(dir.file_name().unwrap());
        for file in files {
            assert!(fs::read(kept.join(file)).unwrap().starts_with(b"damage\n"));
        }
        assert!(s.claims().is_empty());
    }
}

fn ROOT_CGROUPS_AMasterRestoredFromABackupStartsNothingTwice(s: &Sandbox) {
    let master = s.master("");
    let _agent = s.agent("");
    s.make_gate("gate");
    s.submit("--gpus 1", "echo ran >>count; read x <gate; exit 5");
    s.wait("1 --state RUNNING");
    let store = rusqlite::Connection::open(s.path("state/master/berth.db")).unwrap();
    store.execute("VACUUM INTO ?", [s.path("backup.db").to_str()]).unwrap();
    drop(store);
    s.open_gate("gate");
    s.wait("1 --state FAILED");
    s.submit("--gpus 4", "sleep 600");
    s.wait("2 --state RUNNING");

    master.crash();
    s.shell(ROOT, "rm state/master/berth.db* && cp backup.db state/master/berth.db").succeeds();
    let _master = s.master("");
    s.berth("wait 1").fails(1, "exited with code 5");
    assert_eq!(s.read("count"), "ran\n");
    s.wait("3 --state RUNNING");
    assert_eq!(s.show(3)["name"], "adopted-2.0");
    assert_eq!(s.berth("agents --json").json()[0]["used"]["gpus"], 4);
    s.berth("kill 3").succeeds();
    s.wait("3 --state KILLED");
}

fn ROOT_CGROUPS_AnAgentRefusesAMasterOlderThanOneItHasServed(s: &Sandbox) {
    let master_at = |epoch: i64| {
        let store = rusqlite::Connection::open(s.path("state/master/berth.db")).unwrap();
        store.execute("UPDATE head SET record = json_set(record, '$.epoch', ?)", [epoch]).unwrap();
        drop(store);
        s.master("")
    };
    drop(s.master(""));
    let later = master_at(1 << 60);
    let mut agent = s.agent("");
    drop(later);
    let earlier = master_at(1);
    s.submit("", "echo ran >>runs");
    agent.until("it has been deposed");
    assert!(!s.path("runs").exists() && s.executors().is_empty());
    drop(earlier);
    let _latest = master_at(1 << 61);
    s.wait("1");
    assert_eq!(s.read("runs"), "ran\n");
}
