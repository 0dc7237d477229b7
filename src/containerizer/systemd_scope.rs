//! Under systemd, executors and tasks live in a delegated scope of their own.
//!
//! No other cgroup will do. In the agent's unit they would be killed with the agent, and systemd
//! cannot restart a unit whose cgroup has enabled controllers for children. In a login session they
//! would end at logout. In a cgroup that is not delegated, `daemon-reload` may reset their limits.

use std::{
    fs,
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use super::{
    Error,
    cgroup::{self, Version},
    error::Context,
};

const SLICE: &str = "system.slice";
/// The scope's child for executors. On v2, a cgroup that enables controllers for its children
/// cannot have processes itself.
const EXECUTORS_CGROUP: &str = "executors";
/// Opening is retried, because an old scope of the same name may still be stopping.
const MAX_OPEN_TRIES: u32 = 8;

const PROPERTIES: [&str; 4] = [
    "Delegate=yes",
    "TasksMax=infinity",
    // At shutdown the daemons then stop first, so the tasks count as gone and not as failed.
    "Before=berth.service berth-agent.service systemd-user-sessions.service",
    // At shutdown, a task that saves its work on SIGTERM still has its files and its GPUs.
    "After=network.target remote-fs.target autofs.service nvidia-fabricmanager.service",
];

pub fn is_systemd_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub struct Scope {
    /// The scope's cgroup, as `/proc/self/cgroup` would show it.
    pub path: PathBuf,
    /// The directories that an executor joins, one in each hierarchy.
    pub executor_cgroups: Vec<PathBuf>,
    unit: String,
    placeholder: Placeholder,
}

/// A `cat` process that keeps the scope from being empty, since systemd removes an empty scope. It
/// exits when the agent closes its standard input.
struct Placeholder(Child);

impl Scope {
    /// Joins the scope `name` if tasks have kept it alive, and otherwise starts it.
    pub fn open(name: &str) -> Result<Self, Error> {
        let unit = format!("{name}.scope");
        let mut opened = Self::try_open(&unit);
        for tries in 1..MAX_OPEN_TRIES {
            if opened.is_ok() {
                break;
            }
            thread::sleep(Duration::from_millis(5 << tries));
            opened = Self::try_open(&unit);
        }
        opened.map_err(|cause| Error::Scope { unit, cause })
    }

    fn try_open(unit: &str) -> io::Result<Self> {
        let placeholder = match active_cgroup(unit)? {
            Some(_) => Placeholder::start(Command::new("cat"))?,
            None => {
                let mut run = Command::new("systemd-run");
                run.args(["--quiet", "--collect", "--scope", "--slice", SLICE, "--unit", unit]);
                run.args(["--description", "Berth's tasks"]);
                run.args(PROPERTIES.map(|property| format!("--property={property}"))).arg("cat");
                Placeholder::start(run)?
            }
        };
        let stopped = || io::Error::other("it stopped");
        let path = active_cgroup(unit)?.ok_or_else(stopped)?;
        let mut executor_cgroups = Vec::new();
        for (directory, version) in cgroup::directories_at(&path)? {
            let cgroup =
                if version == Version::V2 { directory.join(EXECUTORS_CGROUP) } else { directory };
            if !cgroup.exists() {
                fs_err::create_dir(&cgroup)?;
            }
            fs_err::write(cgroup.join("cgroup.procs"), placeholder.0.id().to_string())?;
            executor_cgroups.push(cgroup);
        }
        // The scope may have emptied meanwhile. If it is active now, the placeholder keeps it so.
        active_cgroup(unit)?.ok_or_else(stopped)?;
        Ok(Self { path, executor_cgroups, unit: unit.to_owned(), placeholder })
    }

    /// False once someone has stopped the scope or killed its placeholder process.
    pub fn is_alive(&mut self) -> bool {
        matches!(self.placeholder.0.try_wait(), Ok(None))
    }
}

impl Drop for Scope {
    /// Stops the scope if it is empty. systemd would too, but only a moment after we have exited.
    fn drop(&mut self) {
        let was_alive = self.is_alive();
        self.placeholder.0.wait().ok();
        let is_empty = |cgroup: &PathBuf| {
            let events = fs::read_to_string(cgroup.with_file_name("cgroup.events"));
            events.is_ok_and(|events| events.contains("populated 0"))
        };
        if was_alive && self.executor_cgroups.iter().any(is_empty) {
            Command::new("systemctl")
                .args(["stop", &self.unit])
                .env_remove("NOTIFY_SOCKET")
                .output()
                .ok();
        }
    }
}

impl Placeholder {
    /// Returns once `cat` has echoed a byte, which shows that `systemd-run` has executed it.
    fn start(mut command: Command) -> io::Result<Self> {
        command.env_remove("NOTIFY_SOCKET").current_dir("/").process_group(0);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut placeholder = Self(piped.spawn()?);
        let Child { stdin: Some(input), stdout: Some(echo), stderr: Some(errors), .. } =
            &mut placeholder.0
        else {
            return Err(io::Error::other("it has no pipes"));
        };
        match input.write_all(b"\n").and_then(|()| echo.read_exact(&mut [0])) {
            Ok(()) => Ok(placeholder),
            Err(_) => Err(io::Error::other(io::read_to_string(errors)?.trim())),
        }
    }
}

impl Drop for Placeholder {
    /// `wait` first closes `cat`'s standard input, so it exits.
    fn drop(&mut self) {
        self.0.wait().ok();
    }
}

/// Moves this process out of the agent's unit, into the scope's `executor_cgroups`.
pub fn join(executor_cgroups: &[PathBuf]) -> Result<(), Error> {
    for cgroup in executor_cgroups {
        fs::write(cgroup.join("cgroup.procs"), "0")
            .context(|| format!("join {}", cgroup.display()))?;
    }
    Ok(())
}

/// The unit's cgroup. `None` unless the unit is active.
fn active_cgroup(unit: &str) -> io::Result<Option<PathBuf>> {
    let shown = show(unit, "ActiveState,ControlGroup")?;
    if !shown.lines().any(|line| line == "ActiveState=active") {
        return Ok(None);
    }
    Ok(shown.lines().find_map(|line| line.strip_prefix("ControlGroup=")).map(PathBuf::from))
}

/// Whether systemd has a unit of that name, running or not.
pub fn is_unit(name: &str) -> bool {
    // systemd calls a slice "loaded" whatever its name, so ask for the path of the unit's file.
    is_systemd_running() && show(name, "FragmentPath").is_ok_and(|shown| shown.contains('/'))
}

/// The cgroup that a unit has whenever it runs. `None` if there is no such unit.
pub fn cgroup_of(unit: &str) -> Option<PathBuf> {
    if let Some(slice) = unit.strip_suffix(".slice") {
        // logind makes `user-UID.slice` at each login, with no unit file.
        let is_user_slice =
            slice.strip_prefix("user-").is_some_and(|uid| uid.parse::<u32>().is_ok());
        let exists = is_unit(unit) || (is_systemd_running() && is_user_slice);
        return exists.then(|| slice_path(slice));
    }
    if !is_unit(unit) {
        return None;
    }
    let shown = show(unit, "Slice").ok()?;
    let slice = shown.trim().strip_prefix("Slice=")?.strip_suffix(".slice")?;
    Some(slice_path(slice).join(unit))
}

/// The slice `a-b` lives at `a.slice/a-b.slice`.
fn slice_path(slice: &str) -> PathBuf {
    let ends = slice.match_indices('-').map(|(at, _)| at).chain([slice.len()]);
    ends.map(|end| format!("{}.slice", &slice[..end])).collect()
}

/// Runs `systemctl show`, which prints a line `NAME=VALUE` for each of the properties.
fn show(unit: &str, properties: &str) -> io::Result<String> {
    let mut systemctl = Command::new("systemctl");
    let output = systemctl
        .args(["show", "--property", properties, "--", unit])
        .env_remove("NOTIFY_SOCKET")
        .output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
