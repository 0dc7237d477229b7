//! The driver's device nodes, and which of them a task may open.

use std::{
    io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde::{Deserialize, Serialize};

use super::{DetectedGpu, GpuError, Instance, cards};
use crate::os::if_present;

const NVIDIA_MAJOR: u32 = 195;
const UVM: &str = "nvidia-uvm";
/// Without the InfiniBand nodes, NCCL quietly falls back to TCP.
const IF_PRESENT: [&str; 3] = ["nvidia-uvm-tools", "nvidia-modeset", "infiniband/rdma_cm"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roots {
    /// Where the nodes are.
    pub dev: PathBuf,
    /// Where the driver's programs and `proc/driver` are.
    pub driver: PathBuf,
}

/// A character device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceNode {
    /// Its path beneath `/dev`.
    pub name: PathBuf,
    pub major: u32,
    pub minor: u32,
}

#[derive(Debug, Default)]
pub struct Nodes {
    pub allowed: Vec<DeviceNode>,
    /// Shown to the task all the same: it is the kernel that says no.
    pub denied: Vec<DeviceNode>,
}

impl DeviceNode {
    fn find(dev_root: &Path, name: impl Into<PathBuf>) -> Option<Self> {
        let name = name.into();
        let metadata = dev_root.join(&name).metadata().ok()?;
        let (major, minor) = (libc::major(metadata.rdev()), libc::minor(metadata.rdev()));
        metadata.file_type().is_char_device().then_some(Self { name, major, minor })
    }

    fn is_on_nvidia_card(&self) -> bool {
        let vendor = format!("/sys/dev/char/{}:{}/device/vendor", self.major, self.minor);
        std::fs::read_to_string(vendor).is_ok_and(|vendor| vendor.trim() == "0x10de")
    }

    /// Whether it is `nvidia<minor>`, and not one of the control nodes.
    pub fn is_gpu(&self) -> bool {
        let suffix = self.name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        suffix.is_some_and(|suffix| suffix.parse::<u32>().is_ok())
    }
}

/// The character devices in `dev_root/folder` whose names begin with `prefix`.
pub(super) fn scan(dev_root: &Path, folder: &str, prefix: &str) -> io::Result<Vec<DeviceNode>> {
    let names = names_in(&dev_root.join(folder))?;
    let matching = names.iter().filter(|name| name.starts_with(prefix));
    let find = |name| DeviceNode::find(dev_root, Path::new(folder).join(name));
    Ok(matching.filter_map(find).collect())
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let entries = if_present(fs_err::read_dir(folder))?.into_iter().flatten();
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn require(dev_root: &Path, name: &str) -> Result<DeviceNode, GpuError> {
    DeviceNode::find(dev_root, name).ok_or_else(|| GpuError::MissingNode(dev_root.join(name)))
}

fn usual_node(minor: u32) -> DeviceNode {
    DeviceNode { name: format!("nvidia{minor}").into(), major: NVIDIA_MAJOR, minor }
}

/// A node that is missing, as that of a lost GPU is after a boot, is given as the driver would make it.
pub(super) fn of_gpus(dev_root: &Path, gpus: &[&DetectedGpu]) -> Result<Vec<DeviceNode>, GpuError> {
    let mut nodes = Vec::new();
    for DetectedGpu { gpu, bus_id, instances } in gpus {
        let usual = usual_node(gpu.minor);
        nodes.push(DeviceNode::find(dev_root, &usual.name).unwrap_or(usual));
        // Those of a divided GPU would reach all its instances.
        if let Some(bus_id) = bus_id.as_ref().filter(|_| instances.is_none()) {
            let drm = names_in(&Path::new("/sys/bus/pci/devices").join(bus_id).join("drm"))?;
            nodes.extend(
                drm.iter().filter_map(|name| DeviceNode::find(dev_root, format!("dri/{name}"))),
            );
        }
    }
    Ok(nodes)
}

/// Those that exist, and those that a driver which is not up yet would make.
pub(super) fn of_any_gpu(dev_root: &Path) -> io::Result<Vec<DeviceNode>> {
    const MOST_GPUS: u32 = 32;
    let mut nodes = scan(dev_root, "", "nvidia")?;
    nodes.retain(DeviceNode::is_gpu);
    nodes.extend(scan(dev_root, "dri", "")?.into_iter().filter(DeviceNode::is_on_nvidia_card));
    Ok(nodes.into_iter().chain((0..MOST_GPUS).map(usual_node)).collect())
}

/// The node at `path`, or those in that folder, unless one has the number of any of `gpus`.
pub(super) fn extra(
    path: &Path,
    dev_root: &Path,
    gpus: &[DeviceNode],
) -> Result<Vec<DeviceNode>, GpuError> {
    let refuse = |why| GpuError::ExtraDevice { path: path.to_owned(), why };
    let beneath = |root| Some((root, path.strip_prefix(root).ok()?.to_str()?));
    let found = [dev_root, Path::new("/dev")]
        .into_iter()
        .find_map(beneath)
        .filter(|(_, name)| !name.contains(".."));
    let (root, name) = found.ok_or(refuse("it must be a path beneath /dev"))?;
    let nodes = if path.is_dir() {
        scan(root, name, "")?
    } else {
        Vec::from_iter(DeviceNode::find(root, name))
    };
    if nodes.is_empty() {
        Err(refuse("there is no character device there"))
    } else if nodes
        .iter()
        .any(|node| gpus.iter().any(|gpu| (gpu.major, gpu.minor) == (node.major, node.minor)))
    {
        Err(refuse("that would give every task a GPU"))
    } else if nodes
        .iter()
        .any(|node| node.is_on_nvidia_card() || node.name.starts_with("nvidia-caps"))
    {
        Err(refuse("that would give every task a GPU, or power over all of them"))
    } else {
        Ok(nodes)
    }
}

/// The driver's names for what opens an instance. They have the GPU's minor, and not its index.
fn capabilities(Instance { gpu, gpu_instance, compute_instance }: &Instance) -> [String; 2] {
    let above = format!("gpu{}/gi{gpu_instance}", gpu.minor);
    [format!("{above}/access"), format!("{above}/ci{compute_instance}/access")]
}

fn capability_node(roots: &Roots, capability: &str) -> Result<DeviceNode, GpuError> {
    let table = fs_err::read_to_string(roots.driver.join("proc/driver/nvidia-caps/mig-minors"))?;
    let minor =
        table.lines().find_map(|line| line.strip_prefix(capability)?.trim().parse::<u32>().ok());
    let minor = minor.ok_or_else(|| GpuError::MissingCapability(capability.to_owned()))?;
    require(&roots.dev, &format!("nvidia-caps/nvidia-cap{minor}"))
}

/// The nodes without which CUDA cannot use `unit`, which is `whole` or one of its instances.
pub(super) fn required(
    roots: &Roots,
    whole: &DetectedGpu,
    unit: &str,
) -> Result<Vec<DeviceNode>, GpuError> {
    let mut nodes = vec![require(&roots.dev, &format!("nvidia{}", whole.gpu.minor))?];
    let instance = whole.instances.iter().flatten().find(|instance| instance.gpu.uuid == unit);
    for capability in instance.into_iter().flat_map(capabilities) {
        nodes.push(capability_node(roots, &capability)?);
    }
    nodes.push(require(&roots.dev, "nvidiactl")?);
    nodes.push(uvm_node(roots)?);
    Ok(nodes)
}

/// Its major is given out when its module loads, so a node can outlive it.
fn uvm_node(roots: &Roots) -> Result<DeviceNode, GpuError> {
    let node = require(&roots.dev, UVM)?;
    let drivers = std::fs::read_to_string(roots.driver.join("proc/devices")).unwrap_or_default();
    let has = |major: u32, prefix: &str| {
        drivers.lines().any(|line| line.trim_start().starts_with(&format!("{major} {prefix}")))
    };
    if has(NVIDIA_MAJOR, "nvidia") && !has(node.major, UVM) {
        return Err(GpuError::StaleNode(roots.dev.join(UVM)));
    }
    Ok(node)
}

/// `wholes` are the GPUs that the units in `granted` are, or are part of.
pub(super) fn of_driver(
    roots: &Roots,
    wholes: &[&DetectedGpu],
    granted: &[String],
) -> Result<Nodes, GpuError> {
    let dev_root = &roots.dev;
    let mut allowed = of_gpus(dev_root, wholes)?;
    for whole in wholes {
        for unit in whole.units().filter(|unit| granted.contains(&unit.uuid)) {
            for node in required(roots, whole, &unit.uuid)? {
                if !allowed.contains(&node) {
                    allowed.push(node);
                }
            }
        }
    }
    if !wholes.is_empty() {
        allowed.extend(IF_PRESENT.iter().filter_map(|name| DeviceNode::find(dev_root, name)));
        allowed.extend(scan(dev_root, "infiniband", "uverbs")?);
    }
    let mut denied = scan(dev_root, "", "nvidia")?;
    denied.extend(scan(dev_root, "nvidia-caps", "nvidia-cap")?);
    denied.retain(|node| !allowed.contains(node));
    Ok(Nodes { allowed, denied })
}

/// After a boot, NVML would make it as it opens the GPU. It must be there before, to be denied to the
/// children of the other GPUs. NVML then gives it the owner and mode that the module asks for.
pub(super) fn make_gpu_node(roots: &Roots, minor: u32) {
    let node = usual_node(minor);
    let path = roots.dev.join(node.name);
    if path.exists() || cards::parameter(&roots.driver, "ModifyDeviceFiles") == Some(0) {
        return;
    }
    let number = makedev(node.major, node.minor);
    if mknodat(CWD, path, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, number).is_err() {
        // It is setuid, and so works for a `berth doctor` that is not root's.
        modprobe(roots, &["-c", &minor.to_string()]);
    }
}

/// After a boot, CUDA makes these on first use, which it cannot do from inside a task.
pub(super) fn make_uvm_nodes(roots: &Roots) {
    if uvm_node(roots).is_err() {
        modprobe(roots, &["-u", "-c", "0"]);
    }
}

pub(super) fn make_capability_nodes(roots: &Roots, gpu: &DetectedGpu) {
    for capability in gpu.instances.iter().flatten().flat_map(capabilities) {
        if matches!(capability_node(roots, &capability), Err(GpuError::MissingNode(_))) {
            let file = capability.replacen('/', "/mig/", 1);
            modprobe(roots, &["-f", &format!("/proc/driver/nvidia/capabilities/{file}")]);
        }
    }
}

/// If it fails, the node stays missing, and the GPUs that need it are withheld for that.
fn modprobe(roots: &Roots, arguments: &[&str]) {
    let program = match (roots.driver == Path::new("/"), roots.dev == Path::new("/dev")) {
        (true, true) => "nvidia-modprobe".into(),
        // The host's own would make them in /dev.
        (true, false) => return,
        (false, _) => roots.driver.join("usr/bin/nvidia-modprobe"),
    };
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).status().ok();
}
