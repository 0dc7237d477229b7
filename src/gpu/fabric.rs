//! Whether NVIDIA's fabric manager runs, for the GPUs whose NVML does not say.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::cards;

/// As the kernel cuts `nv-fabricmanager`.
const NAME: &str = "nv-fabricmanage";
/// The kernel's PROC_PID_INIT_INO.
const HOSTS_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct FabricManager {
    /// Its folder in `/proc`, when it was last seen.
    process: Option<PathBuf>,
}

impl FabricManager {
    /// `None` on a host that uses no NVSwitch, and in a container that cannot see the host's processes.
    pub fn if_needed(driver_root: &Path) -> Option<Self> {
        let switches = fs::read_dir(driver_root.join("proc/driver/nvidia-nvswitch/devices"));
        let has_switches = switches.is_ok_and(|mut switches| switches.next().is_some());
        let is_nvlink_off = cards::parameter(driver_root, "NvLinkDisable") == Some(1);
        let sees_all =
            fs::metadata("/proc/self/ns/pid").is_ok_and(|ns| ns.ino() == HOSTS_PID_NAMESPACE);
        (has_switches && !is_nvlink_off && sees_all).then_some(Self { process: None })
    }

    pub fn is_running(&mut self) -> bool {
        let is_manager = |process: &PathBuf| {
            fs::read_to_string(process.join("comm")).is_ok_and(|name| name.trim_end() == NAME)
        };
        if !self.process.as_ref().is_some_and(is_manager) {
            let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
            self.process = processes.map(|entry| entry.path()).find(is_manager);
        }
        self.process.is_some()
    }
}
