//! Finds and creates the driver's device nodes, and decides which of them a task may open.

use std::{
    io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde::{Deserialize, Serialize};

use super::{DetectedGpu, GpuError, Instance, Roots, procfs};
use crate::os::if_present;

const NVIDIA_MAJOR: u32 = 195;
const UVM: &str = "nvidia-uvm";
/// Less than it takes to unload the module and load it again.
const UVM_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A task with a GPU gets these too, if they exist. Without the InfiniBand nodes, NCCL silently
/// falls back to TCP.
const OPTIONAL_NODES: [&str; 3] = ["nvidia-uvm-tools", "nvidia-modeset", "infiniband/rdma_cm"];

/// A character device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceNode {
    /// Its path beneath `/dev`.
    pub name: PathBuf,
    pub major: u32,
    pub minor: u32,
}

/// The driver's nodes, divided by whether one task may open them.
#[derive(Debug, Default)]
pub struct Nodes {
    pub allowed: Vec<DeviceNode>,
    /// These are in the task's `/dev` too, but opening one fails with EPERM.
    pub denied: Vec<DeviceNode>,
}

impl DeviceNode {
    fn find(dev_root: &Path, name: impl Into<PathBuf>) -> Option<Self> {
        let name = name.into();
        let metadata = dev_root.join(&name).metadata().ok()?;
        let major = libc::major(metadata.rdev());
        let minor = libc::minor(metadata.rdev());
        metadata.file_type().is_char_device().then_some(Self { name, major, minor })
    }

    fn belongs_to_nvidia_pci_device(&self) -> bool {
        let vendor = format!("/sys/dev/char/{}:{}/device/vendor", self.major, self.minor);
        std::fs::read_to_string(vendor).is_ok_and(|vendor| vendor.trim() == "0x10de")
    }

    /// Whether it is `nvidia<minor>`, and not one of the control nodes.
    pub fn is_gpu(&self) -> bool {
        let suffix = self.name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        suffix.is_some_and(|suffix| suffix.parse::<u32>().is_ok())
    }
}

/// The character devices in `dev_root/dir` whose names begin with `prefix`.
pub(super) fn scan(dev_root: &Path, dir: &str, prefix: &str) -> io::Result<Vec<DeviceNode>> {
    let names = names_in(&dev_root.join(dir))?;
    let matching = names.iter().filter(|name| name.starts_with(prefix));
    let find = |name| DeviceNode::find(dev_root, Path::new(dir).join(name));
    Ok(matching.filter_map(find).collect())
}

fn names_in(dir: &Path) -> io::Result<Vec<String>> {
    let entries = if_present(fs_err::read_dir(dir))?.into_iter().flatten();
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn require(dev_root: &Path, name: &str) -> Result<DeviceNode, GpuError> {
    DeviceNode::find(dev_root, name).ok_or_else(|| GpuError::MissingNode(dev_root.join(name)))
}

/// The node that the driver makes for a GPU.
fn default_gpu_node(minor: u32) -> DeviceNode {
    DeviceNode { name: format!("nvidia{minor}").into(), major: NVIDIA_MAJOR, minor }
}

/// The `nvidia<minor>` and DRM nodes of `gpus`. A missing `nvidia<minor>`, such as a lost GPU's
/// after a boot, is listed with the numbers that the driver would give it.
pub(super) fn of_gpus(dev_root: &Path, gpus: &[&DetectedGpu]) -> Result<Vec<DeviceNode>, GpuError> {
    let mut nodes = Vec::new();
    for DetectedGpu { gpu, bus_id, instances } in gpus {
        let default = default_gpu_node(gpu.minor);
        nodes.push(DeviceNode::find(dev_root, &default.name).unwrap_or(default));
        // In MIG mode the DRM nodes are left out, since they would reach every instance.
        if let Some(bus_id) = bus_id.as_ref().filter(|_| instances.is_none()) {
            let drm = names_in(&Path::new("/sys/bus/pci/devices").join(bus_id).join("drm"))?;
            nodes.extend(
                drm.iter().filter_map(|name| DeviceNode::find(dev_root, format!("dri/{name}"))),
            );
        }
    }
    Ok(nodes)
}

/// The nodes of every GPU: those that exist, and those that the driver may make later.
pub(super) fn of_any_gpu(dev_root: &Path) -> io::Result<Vec<DeviceNode>> {
    const MAX_GPUS: u32 = 32;
    let mut nodes = scan(dev_root, "", "nvidia")?;
    nodes.retain(DeviceNode::is_gpu);
    nodes.extend(
        scan(dev_root, "dri", "")?.into_iter().filter(DeviceNode::belongs_to_nvidia_pci_device),
    );
    nodes.extend((0..MAX_GPUS).map(default_gpu_node));
    Ok(nodes)
}

/// The nodes for `--allow-device`: the one at `path`, or all in that directory. It refuses any that
/// would give access to a GPU, such as one with the same numbers as a node in `gpus`.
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
    let is_gpu = |node: &DeviceNode| {
        gpus.iter().any(|gpu| gpu.major == node.major && gpu.minor == node.minor)
    };
    let controls_gpus = |node: &DeviceNode| {
        node.belongs_to_nvidia_pci_device() || node.name.starts_with("nvidia-caps")
    };
    if nodes.is_empty() {
        Err(refuse("there is no character device there"))
    } else if nodes.iter().any(is_gpu) {
        Err(refuse("that would give every task a GPU"))
    } else if nodes.iter().any(controls_gpus) {
        Err(refuse("that would give every task a GPU, or power over all of them"))
    } else {
        Ok(nodes)
    }
}

/// The two capabilities that a process needs to use a MIG instance, as `mig-minors` names them. The
/// names have the GPU's minor number, not its index.
fn capabilities(Instance { gpu, gpu_instance, compute_instance }: &Instance) -> [String; 2] {
    let prefix = format!("gpu{}/gi{gpu_instance}", gpu.minor);
    [format!("{prefix}/access"), format!("{prefix}/ci{compute_instance}/access")]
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

/// Finds `nvidia-uvm`, and checks that it is current. Its major number is assigned each time the
/// module loads, so a node can be left with an old one.
fn uvm_node(roots: &Roots) -> Result<DeviceNode, GpuError> {
    let node = require(&roots.dev, UVM)?;
    // The kernel is slow to list its drivers, and each launch comes here several times.
    static LAST_GOOD: Mutex<Option<(u32, Instant)>> = Mutex::new(None);
    let last_good = || LAST_GOOD.lock().unwrap_or_else(PoisonError::into_inner);
    if last_good()
        .is_some_and(|(major, at)| major == node.major && at.elapsed() < UVM_CHECK_INTERVAL)
    {
        return Ok(node);
    }
    let drivers = std::fs::read_to_string(roots.driver.join("proc/devices")).unwrap_or_default();
    let has = |major: u32, prefix: &str| {
        drivers.lines().any(|line| line.trim_start().starts_with(&format!("{major} {prefix}")))
    };
    if has(NVIDIA_MAJOR, "nvidia") && !has(node.major, UVM) {
        return Err(GpuError::StaleNode(roots.dev.join(UVM)));
    }
    *last_good() = Some((node.major, Instant::now()));
    Ok(node)
}

/// The nodes for a task that holds the UUIDs in `granted`. `physical_gpus` are the GPUs that those
/// are, or are MIG instances of.
pub(super) fn for_task(
    roots: &Roots,
    physical_gpus: &[&DetectedGpu],
    granted: &[String],
) -> Result<Nodes, GpuError> {
    let dev_root = &roots.dev;
    let mut allowed = of_gpus(dev_root, physical_gpus)?;
    for whole in physical_gpus {
        for unit in whole.units().filter(|unit| granted.contains(&unit.uuid)) {
            for node in required(roots, whole, &unit.uuid)? {
                if !allowed.contains(&node) {
                    allowed.push(node);
                }
            }
        }
    }
    if !physical_gpus.is_empty() {
        allowed.extend(OPTIONAL_NODES.iter().filter_map(|name| DeviceNode::find(dev_root, name)));
        allowed.extend(scan(dev_root, "infiniband", "uverbs")?);
    }
    let mut denied = scan(dev_root, "", "nvidia")?;
    denied.extend(scan(dev_root, "nvidia-caps", "nvidia-cap")?);
    denied.retain(|node| !allowed.contains(node));
    Ok(Nodes { allowed, denied })
}

/// Creates `nvidia<minor>` if it is missing. After a boot NVML would do that as it opens the GPU,
/// but the node must exist earlier, so that the NVML children of other GPUs can be denied it. NVML
/// later sets the owner and mode that the module asks for.
pub(super) fn make_gpu_node(roots: &Roots, minor: u32) {
    let node = default_gpu_node(minor);
    let path = roots.dev.join(node.name);
    if path.exists() || procfs::parameter(&roots.driver, "ModifyDeviceFiles") == Some(0) {
        return;
    }
    let number = makedev(node.major, node.minor);
    if mknodat(CWD, path, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, number).is_err() {
        // `nvidia-modprobe` is setuid, so it also works when `berth doctor` runs without root.
        modprobe(roots, &["-c", &minor.to_string()]);
    }
}

/// Creates the UVM nodes. After a boot CUDA would do that on first use, but cannot inside a task.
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

/// Runs `nvidia-modprobe`. If that fails the node stays missing, which withholds the GPUs that need
/// it.
fn modprobe(roots: &Roots, arguments: &[&str]) {
    let program = match (roots.driver == Path::new("/"), roots.dev == Path::new("/dev")) {
        (true, true) => "nvidia-modprobe".into(),
        // The host's `nvidia-modprobe` would make the nodes in /dev, and not in `--dev-root`.
        (true, false) => return,
        (false, _) => roots.driver.join("usr/bin/nvidia-modprobe"),
    };
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).status().ok();
}
