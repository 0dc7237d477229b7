//! The flags for a host's GPUs, cgroups and images. The agent, `run --local` and `doctor` use them.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;

use super::values::{cgroup_path, device_control, folder, period};
use crate::{
    containerizer::{self, DeviceControl},
    gpu::{self, GpuList},
    image,
    model::units::parse_bytes,
    os::state_dir,
};

const DEFAULT_IMAGE_BYTES: u64 = 100 << 30;
const DEFAULT_CERT_DIRS: [&str; 2] = ["/etc/docker/certs.d", "/etc/containers/certs.d"];

#[derive(clap::Args, Default)]
#[group(id = "host", multiple = true)]
pub struct HostFlags {
    /// Manage only these GPUs, by NVML index or UUID; the others stay denied to tasks
    #[arg(long, value_name = "LIST")]
    gpu_devices: Option<GpuList>,
    /// Pretend to have N GPUs; their device nodes, and the fence, are real
    #[arg(long, value_name = "N", conflicts_with_all = ["nvml_lib", "dev_root", "driver_root"])]
    #[arg(value_parser = clap::value_parser!(u32).range(0..=i64::from(gpu::MAX_SIMULATED)))]
    simulate_gpus: Option<u32>,
    /// The NVML library [default: libnvidia-ml.so.1]
    #[arg(long, value_name = "PATH")]
    nvml_lib: Option<PathBuf>,
    /// Where the driver's device nodes are [default: /dev]
    #[arg(long, value_name = "DIR")]
    dev_root: Option<PathBuf>,
    /// Where the driver's programs and proc/driver are [default: /]
    #[arg(long, value_name = "DIR")]
    driver_root: Option<PathBuf>,
    /// How long a call to NVML may take before it is given up [default: 30s]
    #[arg(long, value_name = "DUR", value_parser = period)]
    nvml_timeout: Option<Duration>,
    /// A program outside Berth that does not make a GPU busy, by its name or path; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    ignore_gpu_process: Vec<String>,
    /// Let every task open this character device, or all in this folder; may be repeated
    #[arg(long, value_name = "PATH")]
    allow_device: Vec<PathBuf>,
    /// How devices are fenced [default: v1 if the host has that controller]
    #[arg(long, value_name = "v1|ebpf", value_parser = device_control)]
    device_control: Option<DeviceControl>,
    /// The cgroup to put tasks beneath: from each hierarchy's root or, if relative, from the
    /// agent's own cgroup
    #[arg(long, value_name = "PATH", value_parser = cgroup_path)]
    cgroup_parent: Option<PathBuf>,
    /// The most processes and threads that one task may have [default: a quarter of the host's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(2..))]
    max_processes: Option<u64>,
    /// Let tasks with --nested mount in user namespaces of their own, and use FUSE
    #[arg(long)]
    allow_nested: bool,
    /// Where each task gets a temporary folder [default: /var/tmp]
    #[arg(long, value_name = "DIR", value_parser = folder)]
    scratch_dir: Option<PathBuf>,
    /// How long a launch may wait for a directory, a volume or its program [default: 5m]
    #[arg(long, value_name = "DUR", value_parser = period)]
    launch_timeout: Option<Duration>,
    /// The most that a task may write to its image's files [default: 100G]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    max_writable: Option<u64>,
    /// Keep images in the folder `berth-images` there, on a local disk [default: with the agent's state]
    #[arg(long, value_name = "DIR")]
    image_dir: Option<PathBuf>,
    /// Past this size, the layers that have been unused longest are removed [default: 100G]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    image_cache: Option<u64>,
    /// The most that one image may take, unpacked [default: 100G]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    max_image: Option<u64>,
    /// How long a task may wait for its image [default: 2h]
    #[arg(long, value_name = "DUR", value_parser = period)]
    pull_timeout: Option<Duration>,
    /// A registry that may have any certificate, or no TLS; may be repeated
    #[arg(long, value_name = "HOST:PORT")]
    insecure_registry: Vec<String>,
    /// Let pulls reach only these hosts, token services and redirects included; may be repeated
    /// [default: any]
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    allow_registry: Vec<image::HostPattern>,
    /// Try this mirror first, for that registry or else for Docker Hub; may be repeated
    #[arg(long, value_name = "[REGISTRY=]URL")]
    registry_mirror: Vec<image::Mirror>,
    /// Trust DIR/REGISTRY/*.crt for that registry [default: /etc/docker/certs.d and
    /// /etc/containers/certs.d]
    #[arg(long, value_name = "DIR", value_parser = folder)]
    registry_certs: Option<PathBuf>,
}

impl HostFlags {
    pub fn dev_root(&self) -> PathBuf {
        self.dev_root.clone().unwrap_or_else(|| "/dev".into())
    }

    pub fn simulates(&self) -> bool {
        self.simulate_gpus.is_some()
    }

    pub fn with_simulated_gpus(self, count: u32) -> Self {
        Self { simulate_gpus: Some(count), gpu_devices: None, allow_device: Vec::new(), ..self }
    }

    /// `count` is the number of GPUs that `--resources` gives, if it does.
    pub fn gpu_config(&self, count: Option<usize>) -> gpu::Config {
        gpu::Config {
            roots: gpu::Roots {
                dev: self.dev_root(),
                driver: self.driver_root.clone().unwrap_or_else(|| "/".into()),
            },
            nvml_timeout: self.nvml_timeout.unwrap_or(Duration::from_secs(30)),
            simulate: self.simulate_gpus,
            nvml_lib: self.nvml_lib.clone(),
            devices: self.gpu_devices.clone(),
            count,
            extra_devices: self.allow_device.clone(),
            ignored_programs: self.ignore_gpu_process.clone(),
        }
    }

    pub fn image_config(&self, state_dir: &Path) -> Result<image::Config> {
        // The cache deletes files that it does not know, so it gets a subdirectory of its own.
        let dir = self.image_dir.as_ref().map_or_else(
            || state_dir.join(state_dir::AGENT).join("images"),
            |dir| dir.join("berth-images"),
        );
        let policy = image::Policy {
            insecure_registries: self.insecure_registry.clone(),
            allowed_hosts: self.allow_registry.clone(),
            mirrors: self.registry_mirror.clone(),
            cert_dirs: match &self.registry_certs {
                Some(dir) => vec![std::path::absolute(dir)?],
                None => DEFAULT_CERT_DIRS.map(PathBuf::from).into(),
            },
        };
        Ok(image::Config::new(
            std::path::absolute(dir)?,
            self.image_cache.unwrap_or(DEFAULT_IMAGE_BYTES),
            self.max_image.unwrap_or(DEFAULT_IMAGE_BYTES),
            self.pull_timeout.unwrap_or(Duration::from_hours(2)),
            policy,
        ))
    }

    pub fn launch_timeout(&self) -> Duration {
        self.launch_timeout.unwrap_or(Duration::from_mins(5))
    }

    pub fn max_writable_bytes(&self) -> u64 {
        self.max_writable.unwrap_or(DEFAULT_IMAGE_BYTES)
    }

    pub fn container_config(&self) -> containerizer::Config {
        let scratch_dir = self.scratch_dir.as_ref().and_then(|dir| std::path::absolute(dir).ok());
        containerizer::Config {
            allows_nested: self.allow_nested,
            scratch_dir: scratch_dir.unwrap_or_else(|| "/var/tmp".into()),
            device_control: self.device_control,
            cgroup_parent: self.cgroup_parent.clone(),
            max_processes: self.max_processes,
            may_move_to_leaf: false,
        }
    }
}
