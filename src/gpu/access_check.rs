//! Finds out which NVIDIA device nodes this process may open, for `berth gpus` and `berth doctor`.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Access, access},
    io::Errno,
};
use serde::Serialize;

use super::{nodes, simulated};

/// The result of trying to open one node.
#[derive(Debug, Serialize)]
pub struct NodeAccess {
    pub node: PathBuf,
    /// `allowed` or `denied`.
    pub access: &'static str,
    pub simulated: bool,
    /// Why the node did not open, although the cgroup allows it.
    pub message: Option<String>,
}

/// Whether a cgroup denies this process any NVIDIA node. It opens none, since that could hang.
pub fn is_fenced(dev_root: &Path) -> bool {
    let is_denied = |node: &nodes::DeviceNode| {
        access(dev_root.join(&node.name), Access::READ_OK | Access::WRITE_OK) == Err(Errno::PERM)
    };
    nodes::scan(dev_root, "", "nvidia").is_ok_and(|nodes| nodes.iter().any(is_denied))
}

/// Tries to open each NVIDIA node. Only EPERM means that a cgroup denies it.
pub fn check_access(dev_root: &Path) -> io::Result<Vec<NodeAccess>> {
    let mut nodes = nodes::scan(dev_root, "", "nvidia")?;
    nodes.sort_by_key(|node| (!node.is_gpu(), node.minor, node.name.clone()));
    let mut capabilities = nodes::scan(dev_root, "nvidia-caps", "nvidia-cap")?;
    capabilities.sort_by_key(|node| node.minor);
    nodes.extend(capabilities);
    let try_node = |node: nodes::DeviceNode| {
        let path = dev_root.join(node.name);
        let simulated = node.major == simulated::MAJOR;
        let (access, message) = match File::options().read(true).write(true).open(&path) {
            Ok(_) => ("allowed", None),
            Err(error) => match error.raw_os_error() {
                Some(libc::EPERM) => ("denied", None),
                Some(libc::ENXIO) if simulated => ("allowed", None),
                Some(libc::ENXIO) => ("allowed", Some("no driver answers".to_owned())),
                Some(libc::EACCES) => {
                    ("allowed", Some("its file mode or mount keeps this user out".to_owned()))
                }
                _ => ("allowed", Some(error.to_string())),
            },
        };
        NodeAccess { node: path, access, simulated, message }
    };
    Ok(nodes.into_iter().map(try_node).collect())
}
