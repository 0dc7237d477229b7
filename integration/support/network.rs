//! Simulates several hosts with network namespaces, joined by veth pairs to a bridge. The
//! namespaces disappear when the test's thread and processes have ended.

use std::{fs::File, process::Command};

use nix::sched::{CloneFlags, setns, unshare};

use super::{CommandExt, Daemon, ROOT, Sandbox};

/// An `/etc/passwd` with root, ana and ben.
pub const USERS: &str =
    "root:x:0:0::/root:/bin/sh\nana:x:61000:61000::/:/bin/sh\nben:x:62000:62000::/:/bin/sh\n";

/// Host N has the address 10.0.0.N. Host 0 is only the switch: it has the bridge, and no address.
pub struct Network<'a> {
    sandbox: &'a Sandbox,
    hosts: Vec<File>,
}

fn new_namespace() -> File {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    File::open("/proc/thread-self/ns/net").unwrap()
}

impl<'a> Network<'a> {
    /// Makes hosts 1 to `count`, and moves the test to host 1. All of them have the accounts of
    /// `USERS`.
    pub fn new(sandbox: &'a Sandbox, count: usize) -> Self {
        sandbox.write("passwd", USERS);
        sandbox.shell(ROOT, "mount --bind passwd /etc/passwd").succeeds();
        let network = Self { sandbox, hosts: (0..=count).map(|_| new_namespace()).collect() };
        network.run_on(0, "ip link add name hub type bridge && ip link set hub up");
        let hub = format!(
            "/proc/{}/fd/{}",
            std::process::id(),
            std::os::fd::AsRawFd::as_raw_fd(&network.hosts[0])
        );
        for host in 1..=count {
            let script = format!(
                "ip link add name eth0 type veth peer name port{host} netns {hub} && ip link set lo up && \
                 ip address add 10.0.0.{host}/24 dev eth0 && ip link set eth0 up"
            );
            network.run_on(host, &script);
            network.run_on(0, &format!("ip link set port{host} master hub up"));
        }
        network
    }

    /// Runs `work` on that host, so that the processes and sockets that it makes are there.
    pub fn on<T>(&self, host: usize, work: impl FnOnce() -> T) -> T {
        setns(&self.hosts[host], CloneFlags::CLONE_NEWNET).unwrap();
        let result = work();
        setns(&self.hosts[1], CloneFlags::CLONE_NEWNET).unwrap();
        result
    }

    #[track_caller]
    pub fn run_on(&self, host: usize, script: &str) -> String {
        let ran = self.on(host, || self.sandbox.shell(ROOT, script).run());
        ran.exits(0, "").stdout()
    }

    pub fn spawn_on(&self, host: usize, command: &mut Command) -> Daemon {
        self.on(host, || Daemon::spawn(command))
    }

    /// Silently drops the packets to and from that host that match one of these nftables
    /// expressions.
    pub fn cut(&self, host: usize, matches: &[&str]) {
        let rules: String = matches.iter().map(|rule| format!("{rule} drop; ")).collect();
        let chains = ["input", "output"]
            .map(|hook| format!("chain {hook} {{ type filter hook {hook} priority 0; {rules}}}; "));
        self.run_on(host, &format!("nft 'table inet cut {{ {} }}'", chains.concat()));
    }

    /// Undoes `cut`.
    pub fn heal(&self, host: usize) {
        self.run_on(host, "nft delete table inet cut");
    }
}

impl Sandbox {
    /// Runs `berth token create FLAGS`, and returns the token.
    #[track_caller]
    pub fn token(&self, flags: &str) -> String {
        self.berth(&format!("token create {flags}")).succeeds().trim().to_owned()
    }

    /// The command for an agent that connects over TCP. It has one simulated GPU, and `name` is
    /// also its state directory. It serves users on `NAME.sock`.
    pub fn remote_agent(&self, name: &str, masters: &str, flags: &str) -> Command {
        let own = self.host_flags(&format!(
            "--name {name} --state-dir {name} --simulate-gpus 1 --resources cpus:8 --socket={name}.sock {flags}"
        ));
        self.berth(&format!("agent --master {masters} {own}"))
    }

    /// `berth WORDS` as a client on another host, with the certificate that `log_in` saved for
    /// `login`. It runs under an unrelated uid, so that only the certificate can identify it.
    pub fn remote(&self, login: &str, words: &str) -> Command {
        let mut command = self.berth_as(64_000, words);
        command.env_remove("BERTH_MASTER").env("HOME", self.path(&format!("home-{login}")));
        command
    }

    /// Runs `berth login` for that user, so that `remote` can act as them.
    #[track_caller]
    pub fn log_in(&self, user: &str, masters: &str) {
        let token = self.token(&format!("--user {user}"));
        self.remote(user, &format!("login {masters} --token {token}"))
            .fails(0, &format!(" as {user}"));
    }
}
