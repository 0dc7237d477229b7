//! Under systemd, executors and tasks live in a delegated scope of their own.
//!
//! In the agent's unit they would be killed with it, and a unit whose cgroup hands controllers to
//! children cannot be started again. In a login's they would end at logout. Anywhere else, systemd
//! takes itself for the only writer, and a `daemon-reload` may strip their limits.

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
/// On v2, a cgroup that hands controllers down cannot hold processes itself.
const LEAF: &str = "executors";
/// An old scope of the same name may be on its way out.
const TRIES: u32 = 8;

const PROPERTIES: [&str; 4] = [
    "Delegate=yes",
    "TasksMax=infinity",
    // At shutdown the daemons then stop first, and the tasks count as gone and not as failed.
    "Before=berth.service berth-agent.service systemd-user-sessions.service",
    // And a task that saves its work on SIGTERM still has its files and its GPUs.
    "After=network.target remote-fs.target autofs.service nvidia-fabricmanager.service",
];

pub fn is_systemd_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub struct Scope {
    /// As `/proc/self/cgroup` would show it.
    pub path: PathBuf,
    /// The directories that an executor joins, one in each hierarchy.
    pub homes: Vec<PathBuf>,
    unit: String,
    keeper: Keeper,
}

/// An empty scope vanishes, so a `cat` sits in it for as long as the agent holds its input open.
struct Keeper(Child);

impl Scope {
    /// Joins the scope `name` if tasks have kept it alive, and otherwise starts it.
    pub fn open(name: &str) -> Result<Self, Error> {
        let unit = format!("{name}.scope");
        let mut opened = Self::try_open(&unit);
        for tries in 1..TRIES {
            if opened.is_ok() {
                break;
            }
            thread::sleep(Duration::from_millis(5 << tries));
            opened = Self::try_open(&unit);
        }
        opened.map_err(|cause| Error::Scope { unit, cause })
    }

    fn try_open(unit: &str) -> io::Result<Self> {
        let keeper = match active_cgroup(unit)? {
            Some(_) => Keeper::start(Command::new("cat"))?,
            None => {
                let mut run = Command::new("systemd-run");
                run.args(["--quiet", "--collect", "--scope", "--slice", SLICE, "--unit", unit]);
                run.args(["--description", "Berth's tasks"]);
                run.args(PROPERTIES.map(|property| format!("--property={property}"))).arg("cat");
                Keeper::start(run)?
            }
        };
        let gone = || io::Error::other("it stopped");
        let path = active_cgroup(unit)?.ok_or_else(gone)?;
        let mut homes = Vec::new();
        for (directory, version) in cgroup::directories_at(&path)? {
            let home = if version == Version::V2 { directory.join(LEAF) } else { directory };
            if !home.exists() {
                fs_err::create_dir(&home)?;
            }
            fs_err::write(home.join("cgroup.procs"), keeper.0.id().to_string())?;
            homes.push(home);
        }
        // Now that it has a process of ours, a scope that is still active stays so.
        active_cgroup(unit)?.ok_or_else(gone)?;
        Ok(Self { path, homes, unit: unit.to_owned(), keeper })
    }

    /// False once someone has stopped the scope or killed its keeper.
    pub fn is_kept(&mut self) -> bool {
        matches!(self.keeper.0.try_wait(), Ok(None))
    }
}

impl Drop for Scope {
    /// systemd would remove an empty scope by itself, but only a moment after we have exited.
    fn drop(&mut self) {
        let was_kept = self.is_kept();
        self.keeper.0.wait().ok();
        let is_empty = |home: &PathBuf| {
            let events = fs::read_to_string(home.with_file_name("cgroup.events"));
            events.is_ok_and(|events| events.contains("populated 0"))
        };
        if was_kept && self.homes.iter().any(is_empty) {
            Command::new("systemctl")
                .args(["stop", &self.unit])
                .env_remove("NOTIFY_SOCKET")
                .output()
                .ok();
        }
    }
}

impl Keeper {
    /// Returns once `cat` itself is running.
    fn start(mut command: Command) -> io::Result<Self> {
        command.env_remove("NOTIFY_SOCKET").current_dir("/").process_group(0);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut keeper = Self(piped.spawn()?);
        let Child { stdin: Some(input), stdout: Some(echo), stderr: Some(errors), .. } =
            &mut keeper.0
        else {
            return Err(io::Error::other("it has no pipes"));
        };
        match input.write_all(b"\n").and_then(|()| echo.read_exact(&mut [0])) {
            Ok(()) => Ok(keeper),
            Err(_) => Err(io::Error::other(io::read_to_string(errors)?.trim())),
        }
    }
}

impl Drop for Keeper {
    /// `wait` closes its input first, which ends it.
    fn drop(&mut self) {
        self.0.wait().ok();
    }
}

/// Moves this process out of the agent's unit.
pub fn join(homes: &[PathBuf]) -> Result<(), Error> {
    homes.iter().try_for_each(|home| {
        fs::write(home.join("cgroup.procs"), "0").context(|| format!("join {}", home.display()))
    })
}

fn active_cgroup(unit: &str) -> io::Result<Option<PathBuf>> {
    let shown = show(unit, "ActiveState,ControlGroup")?;
    let path = shown.lines().find_map(|line| line.strip_prefix("ControlGroup="));
    Ok(path.filter(|_| shown.lines().any(|line| line == "ActiveState=active")).map(Into::into))
}

/// Whether systemd has a unit of that name, running or not.
pub fn is_unit(name: &str) -> bool {
    // A slice is "loaded" whatever its name, so it must also have a file.
    is_systemd_running() && show(name, "FragmentPath").is_ok_and(|shown| shown.contains('/'))
}

/// The cgroup that a unit has whenever it runs. `None` if there is no such unit.
pub fn cgroup_of(unit: &str) -> Option<PathBuf> {
    let is_users =
        |slice: &str| slice.strip_prefix("user-").is_some_and(|uid| uid.parse::<u32>().is_ok());
    match unit.strip_suffix(".slice") {
        Some(slice) => {
            (is_unit(unit) || is_systemd_running() && is_users(slice)).then(|| slice_path(slice))
        }
        None => {
            let shown = is_unit(unit).then(|| show(unit, "Slice"))?.ok()?;
            Some(
                slice_path(shown.trim().strip_prefix("Slice=")?.strip_suffix(".slice")?).join(unit),
            )
        }
    }
}

/// The slice `a-b` lives at `a.slice/a-b.slice`.
fn slice_path(slice: &str) -> PathBuf {
    let ends = slice.match_indices('-').map(|(at, _)| at).chain([slice.len()]);
    ends.map(|end| format!("{}.slice", &slice[..end])).collect()
}

fn show(unit: &str, properties: &str) -> io::Result<String> {
    let mut systemctl = Command::new("systemctl");
    let output = systemctl
        .args(["show", "--property", properties, "--", unit])
        .env_remove("NOTIFY_SOCKET")
        .output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim())),
    }
}
