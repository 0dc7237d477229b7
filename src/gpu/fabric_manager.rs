//! Looks for the process of NVIDIA's fabric manager. This is for GPUs whose NVML does not report
//! their fabric state.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::procfs;

/// `nv-fabricmanager`, truncated to the 15 bytes that `/proc/PID/comm` has.
const PROCESS_NAME: &str = "nv-fabricmanage";
/// The inode of the host's PID namespace: the kernel's `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct FabricManager {
    /// The process's directory in `/proc`, as of the last look.
    process: Option<PathBuf>,
}

impl FabricManager {
    /// `None` on a host that uses no NVSwitch, and in a container that cannot see the host's
    /// processes.
    pub fn if_needed(driver_root: &Path) -> Option<Self> {
        let switches = fs::read_dir(driver_root.join("proc/driver/nvidia-nvswitch/devices"));
        let has_switches = switches.is_ok_and(|mut switches| switches.next().is_some());
        let is_nvlink_off = procfs::parameter(driver_root, "NvLinkDisable") == Some(1);
        let sees_host_processes =
            fs::metadata("/proc/self/ns/pid").is_ok_and(|ns| ns.ino() == HOST_PID_NAMESPACE);
        (has_switches && !is_nvlink_off && sees_host_processes).then_some(Self { process: None })
    }

    pub fn is_running(&mut self) -> bool {
        let is_manager = |process: &PathBuf| {
            fs::read_to_string(process.join("comm"))
                .is_ok_and(|name| name.trim_end() == PROCESS_NAME)
        };
        if !self.process.as_ref().is_some_and(is_manager) {
            let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
            self.process = processes.map(|entry| entry.path()).find(is_manager);
        }
        self.process.is_some()
    }
}
