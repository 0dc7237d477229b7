//! Whose a process on a GPU is.

use std::os::unix::fs::MetadataExt;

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

#[derive(Debug, PartialEq)]
pub enum Owner {
    Attempt(AttemptId),
    Display,
    Stranger {
        uid: u32,
    },
    /// It has ended, or is outside our PID namespace.
    Unseen,
}

pub fn owner_of(pid: u32) -> Owner {
    let read = |file: &str| {
        std::fs::read(format!("/proc/{pid}/{file}"))
            .map(|b| String::from_utf8_lossy(&b).into_owned())
    };
    let (Ok(cgroups), Ok(name), Ok(folder)) =
        (read("cgroup"), read("comm"), std::fs::metadata(format!("/proc/{pid}")))
    else {
        return Owner::Unseen;
    };
    match cgroups.lines().find_map(attempt_in) {
        Some(attempt) => Owner::Attempt(attempt),
        None if DISPLAY_SERVERS.contains(&name.trim_end()) => Owner::Display,
        None => Owner::Stranger { uid: folder.uid() },
    }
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
