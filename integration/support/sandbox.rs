//! One test's world: a mount namespace, a scratch file system, cgroups and a stand-in driver.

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
/// Ordinary users, who need no account. Each has a group of that number, and one of the next.
pub const ANA: u32 = 61_000;
pub const BEN: u32 = 62_000;

/// After this long, a test is taken to hang, and its processes are killed so that it fails.
const WATCHDOG: Duration = Duration::from_secs(180);
const CLAIMS: &str = "/run/berth-claims";

pub struct Sandbox {
    dir: TempDir,
    pub bin: PathBuf,
    pub cgroups: TestCgroups,
    pub device_control: Option<&'static str>,
    pub nvidia: Option<&'static str>,
    _watchdog: mpsc::Sender<()>,
}

impl Sandbox {
    pub fn new(tools: &Path, test: &Test) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
            .unwrap();
        let dir = tempfile::Builder::new().prefix("berth-test-").tempdir().unwrap();
        let (cgroups, (watchdog, ended)) = (TestCgroups::create(), mpsc::channel());
        let sandbox = Self {
            dir,
            bin: tools.join("bin"),
            cgroups: cgroups.clone(),
            device_control: test.device_control,
            nvidia: test.nvidia,
            _watchdog: watchdog,
        };
        thread::spawn(move || {
            let patience = std::env::var("BERTH_TEST_PATIENCE")
                .map_or(WATCHDOG, |s| Duration::from_secs(s.parse().unwrap()));
            while ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                eprintln!("the test hangs; killing its processes");
                cgroups.kill_all();
            }
        });
        // Our own, because /tmp may be mounted nodev. Shared, as systemd has a host's mounts.
        sandbox.mount_tmpfs("", "mode=1777");
        mount(None::<&str>, sandbox.dir.path(), None::<&str>, MsFlags::MS_SHARED, None::<&str>)
            .unwrap();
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

    /// From now on, what this test starts sees that boot id.
    pub fn set_boot_id(&self, id: &str) {
        const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
        self.write(id, id);
        mount(Some(&self.path(id)), BOOT_ID, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    }

    /// The directory of the one attempt that is live.
    pub fn live_attempt(&self) -> PathBuf {
        let mut dirs = fs::read_dir(self.path("state/agent/live")).unwrap();
        let dir = dirs.next().unwrap().unwrap().path();
        assert!(dirs.next().is_none());
        dir
    }

    /// A FIFO at which `read x <NAME` waits until `open_gate`.
    pub fn make_gate(&self, name: &str) {
        self.shell(ROOT, &format!("mkfifo -m 666 {name}")).succeeds();
    }

    pub fn open_gate(&self, name: &str) {
        self.shell(ROOT, &format!("echo >{name}")).succeeds();
    }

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
        let entrances: Vec<File> = self.cgroups.entrances().iter().map(open).collect();
        let enter = move || {
            entrances.iter().try_for_each(|mut entrance| entrance.write_all(b"0"))?;
            // A suite that was started with `&` or `nohup` ignores these, and so would its children.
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

    /// `words` is split at spaces.
    pub fn berth_as(&self, user: u32, words: &str) -> Command {
        let mut command = self.command(user, self.bin.join("berth"));
        command.args(words.split_whitespace());
        command
    }

    pub fn berth(&self, words: &str) -> Command {
        self.berth_as(ROOT, words)
    }

    /// `berth WORDS -- sh -c SCRIPT`.
    pub fn job(&self, user: u32, words: &str, script: &str) -> Command {
        let mut command = self.berth_as(user, words);
        command.args(["--", "sh", "-c", script]);
        command
    }

    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> u64 {
        self.job(ROOT, &format!("submit {flags}"), script).succeeds().trim().parse().unwrap()
    }

    #[track_caller]
    pub fn wait(&self, words: &str) {
        self.berth(&format!("wait {words}")).succeeds();
    }

    #[track_caller]
    pub fn show(&self, job: u64) -> Value {
        self.berth(&format!("show --json {job}")).json()
    }

    /// Asks until the answer will do, for what has no event: samples, and the states of GPUs.
    #[track_caller]
    pub fn until(&self, words: &str, will_do: impl Fn(&Value) -> bool) -> Value {
        let mut last = Value::Null;
        loop {
            let ran = self.berth(&format!("{words} --json")).run();
            assert_eq!(ran.code, 0, "{}\nthe last answer was {last}", ran.stderr);
            last = serde_json::from_slice(&ran.bytes).unwrap();
            if will_do(&last) {
                return last;
            }
        }
    }

    /// Those for the stand-in driver, unless `flags` simulates GPUs, and for the device control.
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
        let (control, parent) = (control.unwrap_or_default(), parent.unwrap_or_default());
        format!("{} {control} {parent} {flags}", if has_own_gpus { "" } else { &stand_in })
    }

    /// Unless `flags` says otherwise, it is `node1` and has CPUs to spare.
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

    #[track_caller]
    pub fn master(&self, flags: &str) -> Daemon {
        Daemon::spawn(&mut self.master_command(flags)).ready("master listening")
    }

    #[track_caller]
    pub fn agent(&self, flags: &str) -> Daemon {
        Daemon::spawn(&mut self.agent_command(flags)).ready("registered with the master")
    }

    #[track_caller]
    pub fn up(&self, flags: &str) -> Daemon {
        let mut up = self.berth(&format!("up --socket master.sock {}", self.agent_flags(flags)));
        Daemon::spawn(&mut up).ready("registered with the master")
    }

    /// Those whose command line is exactly this.
    pub fn processes(&self, command_line: &str) -> Vec<Process> {
        self.cgroups.processes().into_iter().filter(|p| p.command_line() == command_line).collect()
    }

    pub fn executors(&self) -> Vec<Process> {
        self.cgroups.processes().into_iter().filter(|p| p.name() == "berth-executor").collect()
    }

    pub fn claims(&self) -> Vec<PathBuf> {
        let dev = self.path("driver/dev").metadata().unwrap();
        let suffix = format!("@{}.{}", dev.dev(), dev.ino());
        let claims = fs::read_dir(CLAIMS).into_iter().flatten().flatten().map(|entry| entry.path());
        // With NVIDIA's libraries, the test has a /run of its own.
        claims
            .filter(|path| self.nvidia.is_some() || path.to_string_lossy().ends_with(&suffix))
            .collect()
    }

    /// Ends every test, once its daemons have stopped.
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
            self.claims().iter().for_each(|claim| drop(fs::remove_file(claim)));
            fs::remove_dir(CLAIMS).ok();
        }
        umount2(self.dir.path(), MntFlags::MNT_DETACH).ok();
    }
}

/// The states in the history of a job or a task, with spaces between.
pub fn states(of: &Value) -> String {
    let history = of["history"].as_array().unwrap();
    history.iter().map(|event| event["state"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}
