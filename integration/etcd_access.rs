//! Masters on an etcd whose access control is on.

use std::{path::PathBuf, process::Command};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::{CommandExt, Daemon, Network, ROOT, Sandbox, unpacked};

crate::tests![
    ROOT_CGROUPS_NETNS_ETCD_MastersNeedOnlyTheirPrefix,
    ROOT_CGROUPS_NETNS_ETCD_ETCD35_MastersNeedOnlyTheirPrefix,
    ROOT_CGROUPS_NETNS_ETCD_ARefusalIsExplainedAndLeavesNoLease,
    ROOT_CGROUPS_NETNS_ETCD_ETCD35_ARefusalIsExplainedAndLeavesNoLease,
    ROOT_CGROUPS_NETNS_ETCD_ETCD35_AMasterLeadsWithoutKnowingHowFullEtcdIs,
];

const URL: &str = "https://10.0.0.1:2379";
const LEADS: &str = "this master leads";
const REFUSES: &str = "etcd's access control refuses this master";
const GRANT_PREFIX: &str = "role grant-permission berth --prefix readwrite /berth/";

/// An etcd with the users `root` and `berth`. At first, `berth` has no permissions.
struct Etcd<'a> {
    s: &'a Sandbox,
    command: Command,
    server: Option<Daemon>,
    _network: Network<'a>,
}

impl<'a> Etcd<'a> {
    fn new(s: &'a Sandbox, program: PathBuf, flags: &str) -> Self {
        write_certificates(s);
        let _network = Network::new(s, 1);
        let flags = format!(
            "--listen-client-urls {URL} --advertise-client-urls {URL} --cert-file server.pem \
             --key-file server.key --client-cert-auth --trusted-ca-file ca.pem \
             --listen-peer-urls http://127.0.0.1:2380 --heartbeat-interval 20 \
             --election-timeout 100 {flags}"
        );
        let mut command = s.command(ROOT, program);
        command.args(flags.split_whitespace());
        let mut etcd = Self { s, command, server: None, _network };
        etcd.start();
        for user in ["root", "berth"] {
            etcd.etcdctl(&format!("user add {user} --no-password"));
            etcd.etcdctl(&format!("role add {user}"));
            etcd.etcdctl(&format!("user grant-role {user} {user}"));
        }
        etcd.etcdctl("auth enable");
        etcd
    }

    fn start(&mut self) {
        self.server = Some(Daemon::spawn(&mut self.command).foreign().ready("ready to serve"));
    }

    /// Runs `etcdctl WORDS` as etcd's root user.
    #[track_caller]
    fn etcdctl(&self, words: &str) -> String {
        let login = "--cacert ca.pem --cert root.pem --key root.key";
        self.s.shell(ROOT, &format!("etcdctl --endpoints {URL} {login} {words}")).succeeds()
    }

    fn leases(&self) -> usize {
        self.etcdctl("lease list").lines().skip(1).count()
    }
}

fn write_certificates(s: &Sandbox) {
    let named = |name: &str| {
        let mut params = CertificateParams::new(["10.0.0.1".into()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params
    };
    let mut params = named("authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    s.write("ca.pem", &authority.pem());
    for (file, name) in [
        ("server", "server"),
        ("root", "root"),
        ("berth", "berth"),
        ("stranger", "stranger"),
        ("nameless", ""),
    ] {
        let key = KeyPair::generate().unwrap();
        s.write(&format!("{file}.key"), &key.serialize_pem());
        s.write(&format!("{file}.pem"), &named(name).signed_by(&key, &authority).unwrap().pem());
    }
}

/// The flags that make a master use etcd as that user.
fn flags_of(user: &str) -> String {
    format!("--etcd {URL} --etcd-ca ca.pem --etcd-cert {user}.pem --etcd-key {user}.key")
}

fn master(s: &Sandbox, flags: &str) -> Daemon {
    Daemon::spawn(&mut s.master_command(&format!("{} {flags}", flags_of("berth"))))
}

fn etcd_3_5() -> PathBuf {
    unpacked("etcd-3.5").join("usr/bin/etcd")
}

fn ROOT_CGROUPS_NETNS_ETCD_MastersNeedOnlyTheirPrefix(s: &Sandbox) {
    masters_need_only_their_prefix(s, Etcd::new(s, "etcd".into(), ""));
}

fn ROOT_CGROUPS_NETNS_ETCD_ETCD35_MastersNeedOnlyTheirPrefix(s: &Sandbox) {
    masters_need_only_their_prefix(s, Etcd::new(s, etcd_3_5(), ""));
}

fn masters_need_only_their_prefix(s: &Sandbox, etcd: Etcd) {
    etcd.etcdctl(GRANT_PREFIX);
    let on_sqlite = s.master("");
    s.submit("", "true");
    drop(on_sqlite);
    s.berth(&format!("migrate --state-dir state {}", flags_of("berth"))).succeeds();

    let flags = "--lease 5s --etcd-quota 4M";
    let first = format!("master --state-dir first --socket first.sock {}", flags_of("berth"));
    let first = Daemon::spawn(&mut s.berth(&format!("{first} {flags}"))).ready(LEADS);
    // Too large for one transaction.
    s.berth("submit --master first.sock --tasks 300 -- true").succeeds();
    let mut second = master(s, flags).ready("stands by");
    drop(first);
    second.until(LEADS);
    assert_eq!(s.submit("", "true"), 3);
    assert_eq!(etcd.leases(), 1);

    // Another client fills etcd, so the master cannot know from its own writes how full it is.
    s.write("megabyte", &"a".repeat(1 << 20));
    for key in ["a", "b", "c"] {
        etcd.etcdctl(&format!("put /other/{key} <megabyte"));
    }
    while s.berth("submit -- true").run().code == 0 {}
    s.berth("submit -- true").fails(1, "etcd is nearly full");
    s.berth("kill 1").succeeds();
    drop(second);
    assert_eq!(etcd.leases(), 0);
}

fn ROOT_CGROUPS_NETNS_ETCD_ARefusalIsExplainedAndLeavesNoLease(s: &Sandbox) {
    a_refusal_is_explained_and_leaves_no_lease(s, Etcd::new(s, "etcd".into(), ""));
}

fn ROOT_CGROUPS_NETNS_ETCD_ETCD35_ARefusalIsExplainedAndLeavesNoLease(s: &Sandbox) {
    a_refusal_is_explained_and_leaves_no_lease(s, Etcd::new(s, etcd_3_5(), ""));
}

fn a_refusal_is_explained_and_leaves_no_lease(s: &Sandbox, mut etcd: Etcd) {
    // A user who may only read gets a lease, and is refused when it tries to lead.
    etcd.etcdctl("role grant-permission berth --prefix read /berth/");
    drop(s.master(""));
    for user in ["berth", "stranger", "nameless"] {
        let ran = s.berth(&format!("migrate --state-dir state {}", flags_of(user))).run();
        assert_eq!(etcd.leases(), 0, "{user}");
        ran.exits(1, REFUSES).exits(1, "--prefix readwrite /berth/");
    }
    std::fs::remove_dir_all(s.path("state")).unwrap();

    // First etcd is down, and then it refuses. The master must report the newer problem.
    etcd.server = None;
    let mut waiting = master(s, "").ready("check that etcd runs there");
    etcd.start();
    waiting.until(REFUSES);
    s.berth("submit -- true").fails(1, REFUSES);
    etcd.etcdctl(GRANT_PREFIX);
    waiting.until(LEADS);
    assert_eq!(s.submit("", "true"), 1);
    assert_eq!(etcd.leases(), 1);
    drop(waiting);

    // A master that already has a copy of the records reads only a few keys. It may read those, so
    // here it is its watch that etcd refuses.
    etcd.etcdctl("role revoke-permission berth --prefix /berth/");
    etcd.etcdctl("role grant-permission berth read /berth/format /berth/leader0");
    master(s, "").until(REFUSES);
}

fn ROOT_CGROUPS_NETNS_ETCD_ETCD35_AMasterLeadsWithoutKnowingHowFullEtcdIs(s: &Sandbox) {
    // With this flag, etcd does not serve /metrics on its client port.
    let etcd = Etcd::new(s, etcd_3_5(), "--listen-client-http-urls https://10.0.0.1:2381");
    etcd.etcdctl(GRANT_PREFIX);
    let _master = master(s, "--lease 5s").ready("etcd does not say how full it is");
    assert_eq!(s.submit("", "true"), 1);
}
