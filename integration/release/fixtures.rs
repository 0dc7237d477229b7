//! What the release stored opens whole. `tests/fixtures/ceba611/record` made these fixtures, and
//! says what each job in them is for.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::json;

use super::{etcd, json};
use crate::support::{ANA, CommandExt, Daemon, Layer, Network, REGISTRY, ROOT, Sandbox};

crate::tests![
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheReleasesSqliteStoreAndAgentDirectoryOpenWhole,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ETCD_TheReleasesEtcdRecordsOpenWhole,
    ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ETCD_TheReleasesSqliteStoreMigratesToEtcd,
];

const MASTER_ADDRESS: &str = "127.0.0.1:7070";
/// Keeps the fixtures' jobs and output from expiring as they age.
const FOR_EVER: &str = "36500d";

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_TheReleasesSqliteStoreAndAgentDirectoryOpenWhole(
    s: &Sandbox,
) {
    let _network = Network::new(s, 1);
    copy_sqlite_store(s);
    check_cluster(s, "", "master listening");
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ETCD_TheReleasesEtcdRecordsOpenWhole(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _server = etcd::start(s);
    load_etcd_records(s);
    check_cluster(s, &format!("--etcd {}", etcd::URL), etcd::LEADS);
}

fn ROOT_CGROUPS_NETNS_IMAGES_REGISTRY_ETCD_TheReleasesSqliteStoreMigratesToEtcd(s: &Sandbox) {
    let _network = Network::new(s, 1);
    let _server = etcd::start(s);
    copy_sqlite_store(s);
    s.berth(&format!("migrate --state-dir state --etcd {}", etcd::URL)).succeeds();
    check_cluster(s, &format!("--etcd {}", etcd::URL), etcd::LEADS);
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/ceba611").join(name)
}

fn copy_sqlite_store(s: &Sandbox) {
    fs::create_dir_all(s.path("state/master")).unwrap();
    fs::copy(fixture("berth.db"), s.path("state/master/berth.db")).unwrap();
}

/// In the fixture, each key is on a line, and its value is on the next.
fn load_etcd_records(s: &Sandbox) {
    // etcd allows 128 operations in a transaction.
    const PUTS_PER_TRANSACTION: usize = 100;
    let records = fs::read_to_string(fixture("etcd.txt")).unwrap();
    let lines: Vec<&str> = records.lines().collect();
    let puts: Vec<String> =
        lines.chunks(2).map(|record| format!("put {} {}\n", record[0], json!(record[1]))).collect();
    for batch in puts.chunks(PUTS_PER_TRANSACTION) {
        // A blank line ends each part: the comparisons, what to do if they hold, and what if not.
        let transaction = format!("\n{}\n\n", batch.concat());
        let mut etcdctl = s.command(ROOT, "etcdctl");
        etcdctl.args(["--endpoints", etcd::URL, "txn"]).given(transaction.into()).exits(0, "");
    }
}

/// Starts a master on the stored cluster, then its agent, and lets the waiting jobs run.
fn check_cluster(s: &Sandbox, store_flags: &str, ready_line: &str) {
    // The jobs' paths and the agent's records are all under /srv.
    s.mount_tmpfs("/srv", "mode=755");
    let mut tar = s.command(ROOT, "tar");
    tar.args(["-C", "/srv", "--xattrs", "--xattrs-include=*", "-xzf"]);
    tar.arg(fixture("srv.tar.gz")).succeeds();
    s.set_boot_id("boot-of-the-fixture");

    let flags = format!(
        "--listen {MASTER_ADDRESS} --queues /srv/queues.yaml --keep-jobs {FOR_EVER} {store_flags}"
    );
    // The first start migrates the store, and the second reads what the first has written.
    drop(Daemon::spawn(&mut s.master_command(&flags)).ready(ready_line));
    let _master = Daemon::spawn(&mut s.master_command(&flags)).ready(ready_line);
    replay(s, "master-alone.txt");

    // The agent has only its stored certificate to join with.
    let agent_flags = s.host_flags(&format!(
        "--name node1 --state-dir /srv/state --simulate-gpus 4 --keep-output {FOR_EVER} \
         --resources cpus:8;mem:4096;licences:2"
    ));
    let mut agent =
        s.berth(&format!("agent --master {MASTER_ADDRESS} --socket node1.sock {agent_flags}"));
    let _agent = Daemon::spawn(&mut agent).ready("registered with the master");
    let _registry = s.registry(Some(("ana", "not-a-secret")));
    s.make_image("b", "", [Layer::new().file("says", 0o644, "pulled with the stored login\n")]);
    s.push("b", "private:b", "--dest-creds ana:not-a-secret");
    replay(s, "with-agent.txt");

    let ended_unattended = json!({"tasks": [{"attempt": 1, "exit_code": 42}]});
    json::assert_compatible("job 10", &s.show(10), &ended_unattended);
    check_logins_and_image_cache(s);
    assert_eq!(s.submit("--on nowhere", "true"), 22);
}

/// Runs jobs 20 and 21.
fn check_logins_and_image_cache(s: &Sandbox) {
    // The registry has no such tag now, so only the agent's cache can supply it.
    let cached = format!("run --image {REGISTRY}/private:a -v /usr/bin/busybox:/busybox");
    let mut with_login = s.berth_as(ANA, &format!("{cached} -- /busybox cat /says"));
    with_login.env_remove("BERTH_MASTER").env("HOME", "/srv/home");
    assert_eq!(with_login.succeeds(), "from the image\n");

    let token = fs::read_to_string("/srv/unused-token").unwrap();
    s.remote("ben", &format!("login {MASTER_ADDRESS} --token {token}")).succeeds();
    assert_eq!(s.remote("ben", "run -- id -un").succeeds(), "ben\n");
}

/// Runs each `$ berth` line of a transcript, and compares the output with what the release printed.
fn replay(s: &Sandbox, transcript: &str) {
    let transcript = fs::read_to_string(fixture(transcript)).unwrap();
    let steps = transcript.strip_prefix("$ berth ").unwrap().split("$ berth ");
    for step in steps {
        let (words, released) = step.split_once('\n').unwrap();
        let ran = s.berth(words).run().exits(0, "");
        let current = ran.stdout() + &ran.stderr;
        if !words.ends_with("--json") {
            assert_eq!(current, released, "berth {words}");
            continue;
        }
        let mut current = json::parse(&current);
        let mut released = json::parse(released);
        if words == "usage --json" {
            // Ben's jobs are stored as running, so his hours grow with the fixture's age.
            for totals in [&mut current[0], &mut released[0]] {
                totals.as_array_mut().unwrap().retain(|total| total["user"] != "ben");
            }
        }
        if words == "gpus --json" {
            // The release called a GPU free although it could not be granted.
            let gpus = released[0].as_array_mut().unwrap().iter_mut();
            gpus.filter(|gpu| gpu["message"] == "its agent is away")
                .for_each(|gpu| gpu["state"] = "BUSY".into());
        }
        if words == "images --json" {
            // This is a directory's modification time, which unpacking the fixture changes.
            released[0][0].as_object_mut().unwrap().remove("used").unwrap();
        }
        json::assert_compatible(words, &current, &released);
    }
}
