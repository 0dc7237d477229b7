//! Whose a process on a GPU is.

use std::os::unix::fs::MetadataExt;

use super::nvml::GpuProcess;
use crate::model::AttemptId;

/// As the kernel cuts their names. They draw, and some also keep a compute context.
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

/// Browsers and editors draw, and keep a small compute context. A process that draws and takes more
/// than this, such as a simulator, is at work on the GPU.
const MOST_DESKTOP_MIB: u64 = 2048;
/// The kernel keeps this much of a process's name.
const NAME_BYTES: usize = 15;

#[derive(Debug, PartialEq)]
pub enum Owner {
    Attempt(AttemptId),
    Stranger {
        uid: u32,
    },
    /// It has ended, or is outside our PID namespace.
    Unseen,
}

pub fn owner_of(pid: u32) -> Owner {
    let (Ok(cgroups), Ok(folder)) =
        (read_proc(pid, "cgroup"), std::fs::metadata(format!("/proc/{pid}")))
    else {
        return Owner::Unseen;
    };
    match cgroups.lines().find_map(attempt_in) {
        Some(attempt) => Owner::Attempt(attempt),
        None => Owner::Stranger { uid: folder.uid() },
    }
}

fn read_proc(pid: u32, file: &str) -> std::io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}"))?).into_owned())
}

/// Whether a process outside Berth leaves its GPU fit to be granted. `ignored` are programs' names.
pub fn is_harmless(process: &GpuProcess, ignored: &[String]) -> bool {
    if process.draws && process.memory_mib.is_none_or(|mib| mib <= MOST_DESKTOP_MIB) {
        return true;
    }
    let name = read_proc(process.pid, "comm").unwrap_or_default();
    let program = std::fs::read_link(format!("/proc/{}/exe", process.pid)).unwrap_or_default();
    let is_named = |wanted: &str| {
        let cut = &wanted[..wanted.floor_char_boundary(NAME_BYTES)];
        name.strip_suffix('\n').is_some_and(|name| name.eq_ignore_ascii_case(cut))
            || program.ends_with(wanted)
    };
    DISPLAY_SERVERS.into_iter().chain(ignored.iter().map(String::as_str)).any(is_named)
}

/// Other programs name cgroups by UUIDs too, but not beneath an agent's.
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
