//! A one-member etcd on loopback, and masters that use it. The test needs a `Network`.

use std::process::Command;

use crate::support::{Daemon, ROOT, Sandbox};

pub const URL: &str = "http://127.0.0.1:2379";
/// What a master on etcd logs when it wins the election.
pub const LEADS: &str = "this master leads";

#[track_caller]
pub fn start(s: &Sandbox) -> Daemon {
    let mut etcd = s.command(ROOT, "etcd");
    etcd.args(["--listen-client-urls", URL, "--advertise-client-urls", URL]);
    // A lone member waits for most of an election timeout before it elects itself.
    etcd.args(["--heartbeat-interval", "20", "--election-timeout", "100"]);
    Daemon::spawn(&mut etcd).foreign().ready("serving insecure client requests")
}

/// The master with the sandbox's socket and state directory, on port 7070.
pub fn first_master(s: &Sandbox) -> Command {
    s.master_command(&format!("--listen 10.0.0.1:7070 --etcd {URL} --lease 4s"))
}

/// A master on port 7071.
pub fn second_master(s: &Sandbox) -> Command {
    let own = "--state-dir second --socket second.sock --listen 10.0.0.1:7071";
    s.berth(&format!("master {own} --etcd {URL} --lease 4s"))
}
