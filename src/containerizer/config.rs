//! What the agent's flags say about containers.

use std::path::PathBuf;

/// How device access is restricted: by the v1 devices controller, or by BPF on v2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum DeviceControl {
    V1,
    Ebpf,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub device_control: Option<DeviceControl>,
    /// The cgroup beneath which to put tasks. The default is a systemd scope or the agent's own.
    pub cgroup_parent: Option<PathBuf>,
    /// The most processes and threads in one task. The default is a quarter of the host's limit.
    pub max_processes: Option<u64>,
    pub allows_nested: bool,
    /// Where tasks get their temporary folders.
    pub scratch_dir: PathBuf,
    /// Whether this process may move itself into a child of its cgroup for good, as a daemon may.
    pub may_move_to_leaf: bool,
}
