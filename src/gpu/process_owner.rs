//! Finds out who owns a process that uses a GPU, and whether it makes the GPU busy.

use std::os::unix::fs::MetadataExt;

use super::nvml::GpuProcess;
use crate::model::AttemptId;

/// Their names as `/proc/PID/comm` truncates them. Some keep a compute context, but none is a job.
const DISPLAY_SERVERS: [&str; 9] = [
    "X",
    "Xorg",
    "Xwayland",
    "gnome-shell",
    "gnome-remote-de",
    "kwin_wayland",
    "kwin_x11",
    "sway",
    "weston",
];

/// Browsers and editors have a graphics context and a small compute context. A graphical process
/// that uses more memory than this, such as a simulator, makes the GPU busy.
const MAX_DESKTOP_MIB: u64 = 2048;
/// The length to which `/proc/PID/comm` truncates a name.
const COMM_BYTES: usize = 15;

#[derive(Debug, PartialEq)]
pub enum Owner {
    Attempt(AttemptId),
    /// A process outside any Berth task.
    External {
        uid: u32,
    },
    /// The process has ended, or is outside our PID namespace.
    Unknown,
}

pub fn owner_of(pid: u32) -> Owner {
    let cgroups = read_proc(pid, "cgroup");
    let metadata = std::fs::metadata(format!("/proc/{pid}"));
    let Ok(cgroups) = cgroups else { return Owner::Unknown };
    let Ok(metadata) = metadata else { return Owner::Unknown };
    match cgroups.lines().find_map(attempt_in) {
        Some(attempt) => Owner::Attempt(attempt),
        None => Owner::External { uid: metadata.uid() },
    }
}

fn read_proc(pid: u32, file: &str) -> std::io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}"))?).into_owned())
}

/// Whether a GPU can be granted although this process from outside Berth uses it. `ignored` has the
/// names of more programs to tolerate.
pub fn is_harmless(process: &GpuProcess, ignored: &[String]) -> bool {
    if process.has_graphics_context && process.memory_mib.is_none_or(|mib| mib <= MAX_DESKTOP_MIB) {
        return true;
    }
    let name = read_proc(process.pid, "comm").unwrap_or_default();
    let program = std::fs::read_link(format!("/proc/{}/exe", process.pid)).unwrap_or_default();
    let is_named = |wanted: &str| {
        let truncated = &wanted[..wanted.floor_char_boundary(COMM_BYTES)];
        name.strip_suffix('\n').is_some_and(|name| name.eq_ignore_ascii_case(truncated))
            || program.ends_with(wanted)
    };
    DISPLAY_SERVERS.into_iter().chain(ignored.iter().map(String::as_str)).any(is_named)
}

/// Finds `berth-AGENT/UUID` in a line of `/proc/PID/cgroup`. A UUID alone is not enough, since
/// other programs name cgroups by UUIDs too.
fn attempt_in(cgroup: &str) -> Option<AttemptId> {
    let mut beneath_agents = cgroup.split("/berth-").skip(1);
    beneath_agents.find_map(|rest| rest.split('/').nth(1)?.parse().ok())
}

#[test]
fn only_a_uuid_beneath_an_agents_cgroup_is_an_attempt() {
    let id = "6fe37a31-0ade-4f90-b9fa-ceaba3028742";
    assert_eq!(attempt_in(&format!("0::/a/berth-0a1b2c3d/{id}/inner")), id.parse().ok());
    for cgroup in [format!("0::/{id}"), format!("3:cpu:/{id}/berth-test/x"), "0::/berth-1".into()] {
        assert_eq!(attempt_in(&cgroup), None, "{cgroup}");
    }
}
