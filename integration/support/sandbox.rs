//! The isolation of one test: a mount namespace, a scratch file system, cgroups and a stand-in
//! driver. Its methods build the commands that the test runs in there.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::{fs::MetadataExt, process::CommandExt as _},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::signal::{SigHandler, Signal, signal},
    unistd::{self, Gid, Uid},
};
use serde_json::Value;
use tempfile::TempDir;

use super::{
    CommandExt, Daemon, Process, Test,
    cgroups::{self, TestCgroups},
    driver, nvidia,
};

pub const ROOT: u32 = 0;
/// Two ordinary users, who need no account. Each one's gid equals their uid, and they are also in
/// the group whose gid is one higher.
pub const ANA: u32 = 61_000;
pub const BEN: u32 = 62_000;

/// A test that takes longer has hung, and its processes are killed so that it fails. This is the
/// only timeout on most waits in the suite. `BERTH_TEST_PATIENCE` overrides it, in seconds.
const TEST_TIMEOUT: Duration = Duration::from_secs(180);
const CLAIMS_DIR: &str = "/run/berth-claims";

pub struct Sandbox {
    dir: TempDir,
    /// The directory that has `berth`. It is first in each command's `PATH`.
    pub bin: PathBuf,
    pub cgroups: TestCgroups,
    pub device_control: Option<&'static str>,
    pub nvidia: Option<&'static str>,
    /// Dropping this ends the thread that enforces the test's timeout.
    _watchdog: mpsc::Sender<()>,
}

impl Sandbox {
    pub fn new(tools: &Path, test: &Test) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
            .unwrap();
        let dir = tempfile::Builder::new().prefix("berth-test-").tempdir().unwrap();
        let cgroups = TestCgroups::create();
        let (watchdog, ended) = mpsc::channel();
        let sandbox = Self {
            dir,
            bin: tools.join("bin"),
            cgroups: cgroups.clone(),
            device_control: test.device_control,
            nvidia: test.nvidia,
            _watchdog: watchdog,
        };
        thread::spawn(move || {
            let timeout = std::env::var("BERTH_TEST_PATIENCE")
                .map_or(TEST_TIMEOUT, |s| Duration::from_secs(s.parse().unwrap()));
            while ended.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                eprintln!("the test hangs; killing its processes");
                cgroups.kill_all();
            }
        });
        // The scratch directory gets its own tmpfs, because /tmp may be mounted nodev. It is a
        // shared mount, as mounts are on a host with systemd.
        sandbox.mount_tmpfs("", "mode=1777");
        mount(None::<&str>, sandbox.dir.path(), None::<&str>, MsFlags::MS_SHARED, None::<&str>)
            .unwrap();
        // Tasks get their temporary folders there, and agents remove old ones.
        sandbox.mount_tmpfs("/var/tmp", "mode=1777");
        // An agent would otherwise have systemd take its tasks out of this test's cgroup.
        if Path::new("/run/systemd/system").exists() {
            sandbox.mount_tmpfs("/run/systemd", "mode=755");
        }
        match test.nvidia {
            Some(series) => nvidia::install(&sandbox, tools, series),
            None => driver::install(tools, &sandbox.path("driver")),
        }
        sandbox
    }

    /// A path in the scratch directory, in which every command starts. An absolute one is
    /// unchanged.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn mount_tmpfs(&self, name: &str, options: &str) {
        fs::create_dir_all(self.path(name)).unwrap();
        mount(Some("tmpfs"), &self.path(name), Some("tmpfs"), MsFlags::empty(), Some(options))
            .unwrap();
    }

    /// Simulates a reboot: processes that the test starts from now on see this boot id.
    pub fn set_boot_id(&self, id: &str) {
        const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
        self.write(id, id);
        mount(Some(&self.path(id)), BOOT_ID, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    }

    /// The agent's directory for its one live attempt.
    pub fn live_attempt(&self) -> PathBuf {
        let mut dirs = fs::read_dir(self.path("state/agent/live")).unwrap();
        let dir = dirs.next().unwrap().unwrap().path();
        assert!(dirs.next().is_none());
        dir
    }

    /// Makes a FIFO that lets the test pause a task: `read x <NAME` blocks until `open_gate`.
    pub fn make_gate(&self, name: &str) {
        self.shell(ROOT, &format!("mkfifo -m 666 {name}")).succeeds();
    }

    /// Lets one `read x <NAME` go on. It blocks until a task has reached that point.
    pub fn open_gate(&self, name: &str) {
        self.shell(ROOT, &format!("echo >{name}")).succeeds();
    }

    /// A command that runs as `user`, in the test's cgroups and scratch directory, with a clean
    /// environment.
    #[allow(unsafe_code)]
    pub fn command(&self, user: u32, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        let path = format!("{}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", self.bin.display());
        command.env_clear().env("PATH", path).env("BERTH_MASTER", self.path("master.sock"));
        if self.nvidia.is_some() {
            command.envs(nvidia::environment(self));
        }
        command.current_dir(self.dir.path()).stdin(Stdio::null());
        let open = |path: &PathBuf| File::options().write(true).open(path).unwrap();
        let cgroup_files: Vec<File> = self.cgroups.join_files().iter().map(open).collect();
        let enter = move || {
            for mut file in &cgroup_files {
                file.write_all(b"0")?;
            }
            // A suite that is started with `&` or `nohup` ignores these, and children inherit that.
            for ignored in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP] {
                // SAFETY: the default action runs no code of ours.
                unsafe { signal(ignored, SigHandler::SigDfl) }?;
            }
            if user != ROOT {
                unistd::setgroups(&[Gid::from_raw(user + 1)])?;
                unistd::setgid(Gid::from_raw(user))?;
                unistd::setuid(Uid::from_raw(user))?;
            }
            Ok(())
        };
        // SAFETY: `enter` makes only system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
        command
    }

    pub fn shell(&self, user: u32, script: &str) -> Command {
        let mut command = self.command(user, "sh");
        command.args(["-c", script]);
        command
    }

    /// `berth WORDS` as that user. `words` is split at whitespace.
    pub fn berth_as(&self, user: u32, words: &str) -> Command {
        let mut command = self.command(user, self.bin.join("berth"));
        command.args(words.split_whitespace());
        command
    }

    /// `berth WORDS` as root.
    pub fn berth(&self, words: &str) -> Command {
        self.berth_as(ROOT, words)
    }

    /// `berth WORDS -- sh -c SCRIPT`.
    pub fn job(&self, user: u32, words: &str, script: &str) -> Command {
        let mut command = self.berth_as(user, words);
        command.args(["--", "sh", "-c", script]);
        command
    }

    /// Submits a shell script as root, and returns the job's id.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> u64 {
        self.job(ROOT, &format!("submit {flags}"), script).succeeds().trim().parse().unwrap()
    }

    /// Runs `berth wait WORDS`, which must succeed.
    #[track_caller]
    pub fn wait(&self, words: &str) {
        self.berth(&format!("wait {words}")).succeeds();
    }

    #[track_caller]
    pub fn show(&self, job: u64) -> Value {
        self.berth(&format!("show --json {job}")).json()
    }

    /// Repeats `berth WORDS --json` until `is_done` accepts its output, and returns that. Use it
    /// only for what has no event to wait on: samples, and the states of GPUs.
    #[track_caller]
    pub fn until(&self, words: &str, is_done: impl Fn(&Value) -> bool) -> Value {
        let mut last = Value::Null;
        loop {
            let ran = self.berth(&format!("{words} --json")).run();
            assert_eq!(ran.code, 0, "{}\nthe last answer was {last}", ran.stderr);
            last = serde_json::from_slice(&ran.bytes).unwrap();
            if is_done(&last) {
                return last;
            }
        }
    }

    /// `flags`, plus those that an agent needs in this sandbox: its device control, its parent
    /// cgroup, and the stand-in driver unless `flags` brings other GPUs.
    pub fn host_flags(&self, flags: &str) -> String {
        let home = self.path("driver");
        let stand_in = match self.nvidia {
            Some(_) => format!("--driver-root {}", home.display()),
            None => format!("--nvml-lib {0}/libnvidia-ml.so.1 --dev-root {0}/dev", home.display()),
        };
        let has_own_gpus = flags.contains("--simulate-gpus") || flags.contains("--dev-root");
        let control = self.device_control.map(|control| format!("--device-control {control}"));
        let needs_parent = cgroups::is_pure_v2() && !flags.contains("--cgroup-parent");
        let parent = needs_parent.then(|| format!("--cgroup-parent {}", self.cgroups.in_v2("").1));
        let control = control.unwrap_or_default();
        let parent = parent.unwrap_or_default();
        format!("{} {control} {parent} {flags}", if has_own_gpus { "" } else { &stand_in })
    }

    /// Unless `flags` says otherwise, the agent is named `node1` and offers 64 CPUs.
    fn agent_flags(&self, flags: &str) -> String {
        let default = |flag: &str, value: &str| {
            if flags.contains(flag) { String::new() } else { format!("{flag} {value}") }
        };
        let defaults = [
            default("--name", "node1"),
            default("--resources", "cpus:64"),
            default("--state-dir", "state"),
        ];
        format!("{} {}", defaults.join(" "), self.host_flags(flags))
    }

    pub fn master_command(&self, flags: &str) -> Command {
        self.berth(&format!("master --state-dir state --socket master.sock {flags}"))
    }

    pub fn agent_command(&self, flags: &str) -> Command {
        self.berth(&format!("agent --master master.sock {}", self.agent_flags(flags)))
    }

    /// Starts a master, and waits until it listens.
    #[track_caller]
    pub fn master(&self, flags: &str) -> Daemon {
        Daemon::spawn(&mut self.master_command(flags)).ready("master listening")
    }

    /// Starts an agent, and waits until it has registered.
    #[track_caller]
    pub fn agent(&self, flags: &str) -> Daemon {
        Daemon::spawn(&mut self.agent_command(flags)).ready("registered with the master")
    }

    /// Starts `berth up`, a master and an agent in one process, and waits until both are ready.
    #[track_caller]
    pub fn up(&self, flags: &str) -> Daemon {
        let mut up = self.berth(&format!("up --socket master.sock {}", self.agent_flags(flags)));
        Daemon::spawn(&mut up).ready("registered with the master")
    }

    /// The test's processes whose command line is exactly this.
    pub fn processes(&self, command_line: &str) -> Vec<Process> {
        self.cgroups.processes().into_iter().filter(|p| p.command_line() == command_line).collect()
    }

    pub fn executors(&self) -> Vec<Process> {
        self.cgroups.processes().into_iter().filter(|p| p.name() == "berth-executor").collect()
    }

    /// The files with which agents have claimed this test's GPUs.
    pub fn claims(&self) -> Vec<PathBuf> {
        let dev = self.path("driver/dev").metadata().unwrap();
        let suffix = format!("@{}.{}", dev.dev(), dev.ino());
        let claims =
            fs::read_dir(CLAIMS_DIR).into_iter().flatten().flatten().map(|entry| entry.path());
        // With NVIDIA's libraries, the test has a /run of its own.
        claims
            .filter(|path| self.nvidia.is_some() || path.to_string_lossy().ends_with(&suffix))
            .collect()
    }

    /// Fails if a process, cgroup, claim or mount has leaked. The harness calls it after each test.
    pub fn assert_nothing_is_left(&self) {
        for process in self.cgroups.processes() {
            assert!(process.exits(), "a process is left: {}", process.command_line());
        }
        assert_eq!(self.cgroups.descendants(), [] as [PathBuf; 0], "cgroups are left");
        assert_eq!(self.claims(), [] as [PathBuf; 0], "claims are left");
        let mounts = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
        assert!(
            !mounts.contains(self.path("state/agent").to_str().unwrap()),
            "a mount is left: {mounts}"
        );
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.cgroups.remove();
        if self.path("driver/dev").exists() && !self.claims().is_empty() {
            for claim in self.claims() {
                fs::remove_file(claim).ok();
            }
            fs::remove_dir(CLAIMS_DIR).ok();
        }
        umount2(self.dir.path(), MntFlags::MNT_DETACH).ok();
    }
}

/// The states in the history of a job or a task, separated by spaces.
pub fn states(of: &Value) -> String {
    let history = of["history"].as_array().unwrap();
    history.iter().map(|event| event["state"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}
