//! A rule that allows a device, in a form that suits both cgroup versions.

use serde::{Deserialize, Serialize};

/// Allows reading and writing a character device. No rule allows a block device or `mknod`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceRule {
    pub major: u32,
    /// `None` matches every minor number.
    pub minor: Option<u32>,
}
