//! Life under systemd, and the package. These change the whole host, so they run only on the test
//! host that `scripts/test-host` boots, and one at a time.

use std::{
    process::{Command, Stdio},
    sync::Mutex,
};

use crate::{
    doctor::expect_failure,
    support::{Background, CommandExt, Daemon, Process, Sandbox},
};

crate::tests![
    ROOT_TESTHOST_SystemdRestartsAndUpgradesLeaveATaskUnchanged,
    ROOT_TESTHOST_ThePackageTakesJobsFencesLoginsAndPurgesClean,
    ROOT_TESTHOST_ThePackageInstallsWhileMaskedAndKeepsWhatItNeeds,
    ROOT_TESTHOST_TheSlurmPackageRunsAScriptAndConflictsWithSlurms,
    ROOT_TESTHOST_BerthWorksFromARootLogin,
    ROOT_TESTHOST_WithoutSystemdTheAgentNeedsACgroupThatCanDelegate,
];

static HOST: Mutex<()> = Mutex::new(());

/// Exclusive use of the host, with a user `ana`. Dropping it undoes what the tests install.
struct Host(#[expect(dead_code)] std::sync::MutexGuard<'static, ()>);

impl Host {
    fn take() -> Self {
        let host = Self(HOST.lock().unwrap_or_else(|poisoned| poisoned.into_inner()));
        sh("id ana || useradd --create-home ana").succeeds();
        // The strictest setting that an administrator could choose: a logout kills all processes.
        let strict = "mkdir -p /etc/systemd/logind.conf.d && cd $_ && printf '[Login]\\nKillUserProcesses=yes\\nKillExcludeUsers=\\nUserStopDelaySec=0\\n' >strict.conf";
        sh(&format!("{strict} && systemctl restart systemd-logind")).succeeds();
        host
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", sh("journalctl --no-pager -n 40").run().stdout());
        }
        sh("set +e; dpkg --purge berth-slurm slurm-client berth; systemctl unmask berth; loginctl terminate-user ana; rm -f /dev/nvidia* /usr/local/bin/berth").run();
    }
}

/// Runs a script as root, outside any sandbox.
fn sh(script: &str) -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["300", "nsenter", "--target=1", "--mount", "bash", "-ec", script])
        .stdin(Stdio::null());
    command
}

/// Runs a script in a login session of that user, which logind puts beneath `user.slice`.
fn login(user: &str, script: &str) -> Command {
    let mut command = sh(r#"exec runuser --login "$0" --command "$1""#);
    command.args([user, script]);
    command
}

/// Installs that revision of the Debian package.
fn install(revision: u32) {
    sh(&format!("dpkg --install /job/packages/{revision}.deb")).succeeds();
}

/// Installs the stand-in driver, with its nodes in the host's own `/dev`, and restarts Berth with
/// these flags for the agent.
fn install_driver(s: &Sandbox, flags: &str) {
    let gpus = s.read("driver/gpus");
    let nodes = "for n in 0 1 2 3; do mknod -m 666 /dev/nvidia$n c 121 $n; done; mknod -m 666 /dev/nvidiactl c 121 255; mknod -m 666 /dev/nvidia-uvm c 122 0";
    sh(&format!("{nodes}; cp -rT /job/driver /opt/driver; printf '{gpus}' >/opt/driver/gpus"))
        .succeeds();
    let flags = format!("--nvml-lib /opt/driver/libnvidia-ml.so.1 {flags}");
    sh(&format!(
        r#"echo 'BERTH_AGENT_FLAGS="{flags}"' >>/etc/default/berth; systemctl restart berth"#
    ))
    .succeeds();
}

/// A task that keeps opening its own GPU and another, and reading its limits. It prints the results
/// whenever they change, and whenever a file named `ask` appears.
const WATCHER: &str = r#"
import errno, os, time
def attempt(minor):
    try: os.open(f"/dev/nvidia{minor}", os.O_RDWR)
    except OSError as error: return errno.errorcode[error.errno]
def limit(name): return open(f"/sys/fs/cgroup/{name}").read().strip()
last = None
while True:
    seen = [attempt(2), attempt(0), *map(limit, ["memory.max", "cpu.max", "cpu.weight", "pids.max"])]
    if seen != last or os.path.exists("ask"):
        if last == seen: os.remove("ask")
        print("same" if last == seen else "new", *seen, flush=True)
    last = seen
    time.sleep(0.05)
"#;

fn ROOT_TESTHOST_SystemdRestartsAndUpgradesLeaveATaskUnchanged(s: &Sandbox) {
    let _host = Host::take();
    install(1);
    install_driver(s, "--max-processes 77");
    std::fs::write("/home/ana/watcher.py", WATCHER).unwrap();
    let submit = "berth submit --gpus 1 --cpus 0.5 --cpu-limit 0.5 --mem 64M -- python3 watcher.py; cat /proc/self/cgroup; read logout";
    let mut session = login("ana", submit).start();
    assert_eq!(session.line(), "1");
    assert!(session.line().starts_with("0::/user.slice/"));
    let mut logs: Background = sh("exec berth logs -f 1").start();
    let seen = "ENXIO EPERM 67108864 50000 100000 20 77";
    assert_eq!(logs.line(), format!("new {seen}"));
    let pid = sh("grep -al '^python3.watcher' /proc/[0-9]*/cmdline | cut -d/ -f3").succeeds();
    let task = Process::open(pid.trim().parse().unwrap()).unwrap();
    let cgroup = sh(&format!("cat /proc/{}/cgroup", task.pid)).succeeds();
    assert!(
        cgroup.starts_with("0::/system.slice/berth-") && cgroup.contains(".scope/"),
        "{cgroup}"
    );

    // From the login, the user's manager starts a process. From a task, it cannot be reached.
    let escape = "XDG_RUNTIME_DIR=/run/user/$(id -u) systemd-run --user --wait --quiet true";
    login("ana", escape).succeeds();
    login("ana", &format!("berth run -- sh -c '{escape}'")).fails(1, "Failed to connect");
    login("ana", "berth run -- systemd-run --user --machine ana@ true").fails(1, "Failed to");
    sh("berth run -- systemd-run true").fails(1, "Failed to");

    let mut assert_unchanged_by = |action: &str| {
        sh(&format!("{action}; touch /home/ana/ask")).succeeds();
        assert_eq!(logs.line(), format!("same {seen}"), "{action}");
        assert!(task.is_alive(), "{action}");
    };
    session.finish();
    assert_unchanged_by("systemctl stop user-$(id -u ana).slice");
    assert_unchanged_by("systemctl restart berth");
    assert_unchanged_by("systemctl stop berth; systemctl start berth");
    assert_unchanged_by("systemctl kill --signal KILL berth; systemctl restart berth");
    assert_unchanged_by("systemctl daemon-reload");
    assert_unchanged_by("systemctl daemon-reexec");
    assert_unchanged_by("dpkg --install /job/packages/2.deb");
    assert_unchanged_by("systemctl start berth-master berth-agent");
    assert_unchanged_by("systemctl restart berth-agent; systemctl restart berth-master");
    assert_unchanged_by("dpkg --install /job/packages/2.deb");
    assert_eq!(
        sh("systemctl is-active berth berth-master berth-agent").run().stdout(),
        "inactive\nactive\nactive\n"
    );

    sh("berth kill 1; berth wait 1 --state KILLED").succeeds();
    logs.finish();
    // An agent whose scope has been stopped makes another.
    sh("systemctl stop 'berth-????????.scope'; berth run --gpus 4 -- true").succeeds();
    // A removed agent has not failed, so systemd leaves it down.
    let removed = "pid=$(systemctl show -P MainPID berth-agent); berth agents remove test-host; tail --pid $pid -f /dev/null";
    assert_eq!(
        sh(&format!("{removed}; systemctl show -P Result berth-agent")).succeeds(),
        "success\n"
    );
}

fn ROOT_TESTHOST_ThePackageTakesJobsFencesLoginsAndPurgesClean(s: &Sandbox) {
    let _host = Host::take();
    install(1);
    assert_eq!(login("ana", "berth run -q -- id -un").succeeds(), "ana\n");
    let files = sh("dpkg --listfiles berth").succeeds();
    assert!(files.contains("man1/berth-run.1.gz") && !files.contains("executor"), "{files}");
    assert_eq!(sh(". /usr/share/bash-completion/completions/berth; COMP_WORDS=(berth su) COMP_CWORD=1; _berth berth su berth; echo $COMPREPLY").succeeds(), "submit\n");

    // A service that is not running yet, and that tries a GPU once it is told to.
    let service =
        "[Service]\\nExecStart=/bin/sh -c \"read go </run/go; berth gpus --probe >/run/go\"\\n";
    sh(&format!("printf '{service}' >/run/systemd/system/other.service; mkfifo /run/go"))
        .succeeds();
    sh("berth agent --state-dir /tmp/other --fence other.service")
        .fails(1, "write system.slice/other.service");
    install_driver(s, "--fence user.slice --fence system.slice/other.service");
    let fenced = "grep -q 'fenced.*other.service' <(exec journalctl --follow --unit berth 2>&-)";
    let probe =
        sh(&format!("systemctl start other; {fenced}; echo >/run/go; cat /run/go")).succeeds();
    assert_eq!(probe.matches("denied").count(), 4);
    let denied = |command: &mut Command| command.succeeds().matches("denied").count();
    assert_eq!(denied(&mut login("ana", "berth gpus --probe")), 4);
    assert!(
        login("ana", "berth run --gpus 1 -- /opt/driver/nvidia-smi -L")
            .succeeds()
            .starts_with("GPU 0")
    );
    sh("berth doctor --nvml-lib /opt/driver/libnvidia-ml.so.1").succeeds();
    assert!(login("root", "berth doctor").succeeds().contains("this shell is fenced"));
    sh("systemctl daemon-reload; systemctl stop berth").succeeds();
    expect_failure(
        &mut sh("berth doctor --json"),
        "master",
        "no master answers",
        "systemctl start berth",
    );
    assert_eq!(denied(&mut login("ana", "berth gpus --probe")), 4);
    sh("berth unfence").succeeds();
    assert_eq!(denied(&mut login("ana", "berth gpus --probe")), 0);
    sh("systemctl start berth").succeeds();
    assert_eq!(denied(&mut login("ana", "berth gpus --probe")), 4);

    login("ana", "berth wait --state RUNNING $(berth submit --gpus 1 -- sleep 600)").succeeds();
    sh("dpkg --remove berth").succeeds();
    login("ana", "cat /dev/nvidia0").fails(1, "No such device or address");
    sh("dpkg --purge berth").succeeds();
    assert_no_units_or_cgroups();
    assert_eq!(
        sh("ls -d /var/lib/berth /etc/default/berth /run/berth /etc/systemd/system/*/berth*")
            .fails(2, "")
            .stdout(),
        ""
    );
}

fn ROOT_TESTHOST_ThePackageInstallsWhileMaskedAndKeepsWhatItNeeds(_: &Sandbox) {
    let _host = Host::take();
    sh("systemctl mask berth").succeeds();
    for revision in [1, 2] {
        install(revision);
        let state = sh("systemctl is-enabled berth || systemctl is-active berth").run().stdout();
        assert_eq!(state, "masked\ninactive\n");
    }
    for needed in ["ca-certificates", "procps"] {
        sh(&format!("dpkg --no-act --remove {needed}")).fails(1, "berth depends on");
    }
    sh("systemctl unmask berth; systemctl start berth; systemctl reload berth").succeeds();

    // A unit that is masked while it runs cannot be restarted, and neither step may fail for that.
    sh("systemctl mask berth").succeeds();
    install(2);
    sh("dpkg --purge berth; systemctl unmask berth").succeeds();
    assert_no_units_or_cgroups();
}

fn ROOT_TESTHOST_TheSlurmPackageRunsAScriptAndConflictsWithSlurms(_: &Sandbox) {
    let _host = Host::take();
    install(1);
    sh("dpkg --install /job/packages/slurm-1.deb").succeeds();
    let job = "sbatch --quiet --wait --output out --wrap 'srun id -un'; cat out";
    assert_eq!(login("ana", job).succeeds(), "ana\n");
    let control = "Package: slurm-client\\nVersion: 1\\nArchitecture: all\\n";
    let build = format!("cd $(mktemp -d); mkdir -p p/DEBIAN; printf '{control}' >p/DEBIAN/control");
    sh(&format!("{build}; dpkg-deb --build p; dpkg --install p.deb"))
        .fails(1, "berth-slurm conflicts with slurm-client");
}

fn assert_no_units_or_cgroups() {
    let units = "systemctl list-units --all --plain --no-legend 'berth*'; systemctl list-unit-files --no-legend 'berth*' || true";
    let cgroups = "find /sys/fs/cgroup/{system,user}.slice -maxdepth 1 -name 'berth*'";
    assert_eq!(sh(&format!("{units}; {cgroups}")).succeeds(), "");
}

fn ROOT_TESTHOST_BerthWorksFromARootLogin(s: &Sandbox) {
    let _host = Host::take();
    sh(&format!("cp {}/berth /usr/local/bin/", s.bin.display())).succeeds();
    let probe = login(
        "root",
        "berth run --local --simulate-gpus 2 --gpus 1 --mem 64M -- berth gpus --probe",
    )
    .succeeds();
    assert_eq!(probe, "/dev/nvidia0  allowed  (simulated)\n/dev/nvidia1  denied   (simulated)\n");
    assert_no_units_or_cgroups();
    login("root", "berth up --state-dir /tmp/login --fence user.slice")
        .fails(1, "it holds this agent");

    let up = "berth up --state-dir /tmp/login --simulate-gpus 1";
    let mut session = Daemon::spawn(&mut login("root", up)).ready("registered with the master");
    sh("berth submit --gpus 1 --mem 64M -- sleep 605; berth wait 1 --state RUNNING").succeeds();
    sh("systemctl stop user-0.slice").succeeds();
    session.wait();
    sh(&format!("systemd-run --collect --unit again --service-type notify {up}")).succeeds();
    sh("berth run -- true; berth kill 1; berth wait 1 --state KILLED").succeeds();
    assert_eq!(sh("berth show --json 1").json()["tasks"][0]["signal"], 15);
    sh("systemctl stop again; rm -r /tmp/login").succeeds();
    assert_no_units_or_cgroups();
}

/// The sandbox hides systemd, so the agent is on its own, as it is in a container.
fn ROOT_TESTHOST_WithoutSystemdTheAgentNeedsACgroupThatCanDelegate(s: &Sandbox) {
    let (directory, path) = s.cgroups.in_v2("container");
    let inside = |script: &str| {
        s.shell(0, &format!("echo 0 >{}/cgroup.procs; {script}", directory.display()))
    };
    std::fs::create_dir(&directory).unwrap();
    expect_failure(
        &mut inside("berth doctor --json; exit $?"),
        "cgroups",
        "holds processes",
        "--cgroup-parent",
    );
    std::fs::create_dir(directory.join("bare")).unwrap();
    let mut bare = s.berth(&format!("doctor --json --cgroup-parent {path}/bare"));
    expect_failure(&mut bare, "cgroups", "no cpu cgroup controller", "cgroup.subtree_control");

    let alone = "exec berth up --state-dir state --socket master.sock";
    let up = Daemon::spawn(&mut inside(alone)).ready("registered with the master");
    s.berth("run --mem 64M -- true").succeeds();
    drop(up);
    s.cgroups.remove_tree(&directory);
}
