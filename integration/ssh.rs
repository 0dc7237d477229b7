//! `berth ssh` and `berth ssh-config`, with OpenSSH's own programs and rsync.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
};

use crate::{
    fence::{OPEN_EACH_GPU, access_with},
    support::{ANA, BEN, CommandExt, GPUS, Layer, Network, ROOT, Sandbox, Terminal, unpacked},
};

crate::tests![
    ROOT_CGROUPS_SSH_SshHasTheTasksUserEnvironmentAndGpus,
    ROOT_CGROUPS_SSH_SshGivesATerminalAndEndsWithItsTask,
    ROOT_CGROUPS_SSH_NETNS_ScpRsyncAndPortsWorkFromAnotherHost,
    ROOT_CGROUPS_SSH_IMAGES_SshSaysThatAnImageHasNoSshd,
];

/// Every quoting rule on the way to `ssh` has something to do in this name.
const AWKWARD: &str = "it's 100% \"mine\"";

/// Gives this test's host sshd and rsync, and accounts with homes. `laptop` is no user of the cluster.
fn install_ssh(s: &Sandbox) {
    let mut passwd = "root:x:0:0::/root:/bin/sh\n".to_owned();
    for (name, uid) in [("ana", ANA), ("ben", BEN), ("laptop", 64_000)] {
        passwd += &format!("{name}:x:{uid}:{uid}::{}:/bin/sh\n", s.path(name).display());
        s.shell(uid, &format!("mkdir {name}")).succeeds();
    }
    s.write("accounts", &passwd);
    let script = "mount --bind accounts /etc/passwd && cp -a \"$0/usr\" . && \
                  mount -t overlay -o lowerdir=usr:/usr overlay /usr";
    s.shell(ROOT, script).arg(unpacked("ssh")).succeeds();
}

fn ssh(s: &Sandbox, user: u32, words: &str) -> Command {
    let mut command = s.berth_as(user, &format!("ssh {words}"));
    command.env("HOME", s.path(&format!("{AWKWARD} {user}")));
    command
}

fn start_sleeper(s: &Sandbox, flags: &str) {
    let mut submit = s.berth_as(ANA, &format!("submit {flags} -- sleep 600"));
    submit.env("OWN", format!("{AWKWARD}\n$(false)")).succeeds();
    s.wait("1.0 --state TASK_RUNNING");
}

fn kill_job(s: &Sandbox) {
    s.berth("kill 1").succeeds();
    s.wait("1 --state KILLED");
}

fn ROOT_CGROUPS_SSH_SshHasTheTasksUserEnvironmentAndGpus(s: &Sandbox) {
    install_ssh(s);
    let _up = s.up("");
    start_sleeper(s, "--gpus 1");
    let facts = format!(
        "cd {}; {OPEN_EACH_GPU}; id; printenv OWN PATH BERTH_GPUS; readlink /proc/self/ns/*; ls -A /dev/shm",
        s.path("").display()
    );
    let expected = s.job(ANA, "exec 1", &facts).succeeds();
    assert!(expected.starts_with(&access_with(&[GPUS[0].1])) && expected.contains(AWKWARD));
    // The first logins make the key, all at once.
    let logins = [ANA, ANA, ANA, ROOT].map(|caller| ssh(s, caller, "1").arg(&facts).start());
    for login in logins {
        let ran = login.finish().exits(0, "");
        let stdout = ran.stdout();
        // Another login may be making its files just then.
        let seen = stdout.lines().filter(|line| !line.starts_with("berth-ssh."));
        assert!(seen.eq(expected.lines()) && ran.stderr.is_empty(), "{stdout}{}", ran.stderr);
    }
    assert_eq!(ssh(s, ANA, "1.0 ls -A /dev/shm").succeeds(), "");
    let piped = ssh(s, ANA, "1").arg("cat; echo err >&2; exit 7").given(b"input".into());
    assert_eq!(piped.exits(7, "err").stdout(), "input");
    ssh(s, BEN, "1 true").fails(255, "job 1 belongs to ana");
    ssh(s, ANA, "2 true").fails(1, "there is no job 2");
    kill_job(s);
    ssh(s, ANA, "1 true").fails(255, "task 1.0 is not running");
}

fn ROOT_CGROUPS_SSH_SshGivesATerminalAndEndsWithItsTask(s: &Sandbox) {
    install_ssh(s);
    let _up = s.up("");
    start_sleeper(s, "");
    let mut terminal = Terminal::run(ssh(s, ANA, "1"));
    terminal.sees("$ ");
    terminal.press("echo $BERTH_TASK $TERM $(stty size </dev/tty); exit 5\r");
    terminal.sees("1.0 vt100 30 100\r\n");
    assert_eq!(terminal.ends_restored(), Some(5));

    let mut terminal = Terminal::run(ssh(s, ANA, "-t 1 tty; sleep 601"));
    terminal.sees("/dev/pts/");
    kill_job(s);
    assert_ne!(terminal.ends_restored(), Some(0));
}

fn ROOT_CGROUPS_SSH_NETNS_ScpRsyncAndPortsWorkFromAnotherHost(s: &Sandbox) {
    let network = Network::new(s, 3);
    install_ssh(s);
    let address = "10.0.0.1:7070";
    let _master = s.master(&format!("--listen {address}"));
    let mut agent = s.remote_agent("far", address, &format!("--join {}", s.token("")));
    let _agent = network.spawn_on(2, &mut agent).ready("registered with the master");
    start_sleeper(s, "");
    let on_laptop = |login: &str, script: &str| {
        let mut command = s.shell(64_000, script);
        command.env_remove("BERTH_MASTER").env("HOME", s.path(&format!("home-{login}")));
        command.env("RSYNC_RSH", format!("ssh -F {login}.config")).env("PATH", "/usr/bin:/bin");
        command
    };
    let mut tunnel = network.on(3, || {
        for login in ["ana", "ben"] {
            s.log_in(login, address);
            s.write(&format!("{login}.config"), &s.remote(login, "ssh-config").succeeds());
        }
        // Only the task sees its /dev/shm.
        let script = "set -e; head -c 5000000 /dev/urandom >sent
            scp -F ana.config sent 1.berth:/dev/shm/a
            rsync 1.0.berth:/dev/shm/a by-rsync; cmp sent by-rsync
            rsync sent 1.berth:/dev/shm/b
            scp -F ana.config 1.berth:/dev/shm/b by-scp; cmp sent by-scp
            ssh -F ana.config 1.berth 'id -un; ls /dev/shm'";
        let ran = on_laptop("ana", script).fails(0, "");
        assert_eq!((ran.stdout().as_str(), ran.stderr.as_str()), ("ana\na\nb\n", ""));
        on_laptop("ben", "ssh -F ben.config -l ana 1.berth true").fails(255, "belongs to ana");
        on_laptop("ana", "ssh -F ana.config x.berth true").fails(255, "expected a job");
        s.remote("ana", "ssh -L 9000:127.0.0.1:8888 1 echo; cat").start()
    });
    tunnel.line();
    assert_eq!(network.run_on(2, "ss -Htln"), "", "the task's host has a port open");
    let server = network.on(2, || TcpListener::bind("127.0.0.1:8888").unwrap());
    let mut client = network.on(3, || TcpStream::connect("127.0.0.1:9000").unwrap());
    server.accept().unwrap().0.write_all(b"hello").unwrap();
    let mut greeting = String::new();
    client.read_to_string(&mut greeting).unwrap();
    assert_eq!(greeting, "hello");
    drop(client);
    tunnel.finish().exits(0, "");
    kill_job(s);
}

fn ROOT_CGROUPS_SSH_IMAGES_SshSaysThatAnImageHasNoSshd(s: &Sandbox) {
    s.make_image("a", "", [Layer::base()]);
    install_ssh(s);
    let _up = s.up("");
    start_sleeper(s, "--image oci:images");
    ssh(s, ANA, "1 true").fails(255, "task 1.0 has no sshd\n  help: install openssh-server");
    kill_job(s);
}
