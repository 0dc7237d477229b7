//! The flags of the master and the agent.

use std::{
    path::{Component, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use super::{client::DEFAULT_SOCKET, etcd_flags::EtcdFlags};
use crate::{
    agent,
    containerizer::{self, DeviceControl},
    gpu::{self, GpuList},
    image, master,
    model::{
        AgentInfo, GPUS, Resources,
        units::{parse_bytes, parse_duration},
    },
    rpc::{Address, Token, split_host_port},
    spool::MIN_OUTPUT_CAP,
    state_dir,
};

pub const DEFAULT_OUTPUT_CAP: u64 = 256 << 20;
const DEFAULT_IMAGE_BYTES: u64 = 100 << 30;

#[derive(clap::Args)]
pub struct StateFlag {
    /// Where everything is stored
    #[arg(long, value_name = "DIR", default_value = "/var/lib/berth")]
    pub state_dir: PathBuf,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Master")]
pub struct MasterFlags {
    /// Where local clients and agents connect
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Where agents and clients of other hosts connect, with mutual TLS
    #[arg(long, value_name = "HOST:PORT", value_parser = host_port)]
    listen: Option<String>,
    /// How long their certificates last; each is renewed after a third of that
    #[arg(long, value_name = "DUR", default_value = "90d", value_parser = certificate_lifetime)]
    certificate_lifetime: Duration,
    /// Serve a read-only page, /metrics and /healthz, to anyone who can connect; a bare port is on loopback
    #[arg(long, value_name = "HOST:PORT", value_parser = page_address)]
    http: Option<String>,
    /// How long a granted GPU may be unused before it is marked idle
    #[arg(long, value_name = "DUR", default_value = "30m", value_parser = parse_duration)]
    idle_after: Duration,
    /// Silence after which an agent is UNREACHABLE
    #[arg(long, value_name = "DUR", default_value = "60s", value_parser = period)]
    agent_timeout: Duration,
    /// A YAML file of queues, read again on SIGHUP [default: one queue, root.default]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// How long a gang's task may be unreachable before the rest are stopped
    #[arg(long, value_name = "DUR", default_value = "10m", value_parser = parse_duration)]
    gang_patience: Duration,
    /// How long ended jobs and their events are kept
    #[arg(long, value_name = "DUR", default_value = "365d", value_parser = retention)]
    keep_jobs: Duration,
    #[command(flatten)]
    etcd: EtcdFlags,
}

impl MasterFlags {
    pub fn config(self, state_dir: PathBuf) -> master::Config {
        master::Config {
            state_dir,
            socket: self.socket,
            listen: self.listen,
            http: self.http,
            idle_after: self.idle_after,
            certificate_lifetime: self.certificate_lifetime,
            etcd: self.etcd.config(),
            agent_timeout: self.agent_timeout,
            gang_patience: self.gang_patience,
            keep_jobs: self.keep_jobs,
            queue_file: self.queues,
            reloads_on_hangup: true,
        }
    }
}

/// Parses a token, and does not repeat it in an error as other parsers would.
#[derive(Clone)]
pub struct Secret;

impl clap::builder::TypedValueParser for Secret {
    type Value = Token;

    fn parse_ref(
        &self,
        command: &clap::Command,
        _: Option<&clap::Arg>,
        text: &std::ffi::OsStr,
    ) -> Result<Token, clap::Error> {
        let wrong = |error| command.clone().error(clap::error::ErrorKind::InvalidValue, error);
        text.to_string_lossy().parse().map_err(wrong)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Agent")]
pub struct AgentFlags {
    /// This agent's name [default: the host's]
    #[arg(long, value_parser = agent_name)]
    pub name: Option<String>,
    /// Override or add resources, as in `cpus:8;mem:31155;licences:4` [default: detected]
    #[arg(long, value_name = "TEXT")]
    pub resources: Option<Resources>,
    /// Besides root, who may be the master at the other end of the socket
    #[arg(long, value_name = "NAME", default_value = "0", hide_default_value = true, value_parser = uid)]
    pub master_user: u32,
    /// Where other hosts reach this one's tasks [default: its address toward the master]
    #[arg(long, value_name = "HOST", value_parser = address)]
    pub advertise: Option<String>,
    /// How much of each of a task's output streams is stored; past it, the middle is dropped
    /// [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = output_cap)]
    pub max_output: Option<u64>,
    /// How long the output of ended tasks is kept
    #[arg(long, value_name = "DUR", default_value = "90d", value_parser = retention)]
    pub keep_output: Duration,
    /// Change what an XID leads to: task, gpu (a note there), quarantine or ignore
    #[arg(long, value_name = "N=ACTION", value_delimiter = ',')]
    pub xid: Vec<gpu::XidRule>,
    /// How often GPUs and tasks are looked at
    #[arg(long, value_name = "DUR", default_value = "5s", value_parser = period)]
    pub sample_interval: Duration,
    /// Deny the managed GPUs to everything under this v2 cgroup, such as user.slice, until
    /// `berth unfence`; may be repeated
    #[arg(long, value_name = "CGROUP", value_parser = cgroup_path)]
    pub fence: Vec<PathBuf>,
    #[command(flatten)]
    pub host: HostFlags,
}

/// Those that `run --local` and `doctor` take too.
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
    /// A registry that may be reached without TLS, as those on loopback may; may be repeated
    #[arg(long, value_name = "HOST:PORT")]
    insecure_registry: Vec<String>,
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
        }
    }

    fn image_config(&self, state_dir: &Path) -> Result<image::Config> {
        // A folder of our own, since all that is unknown in it is deleted.
        let dir = self.image_dir.as_ref().map_or_else(
            || state_dir.join(state_dir::AGENT).join("images"),
            |dir| dir.join("berth-images"),
        );
        let [cache, most] =
            [self.image_cache, self.max_image].map(|size| size.unwrap_or(DEFAULT_IMAGE_BYTES));
        Ok(image::Config::new(
            std::path::absolute(dir)?,
            cache,
            most,
            self.pull_timeout.unwrap_or(Duration::from_hours(2)),
            self.insecure_registry.clone(),
        ))
    }

    pub fn container_config(&self) -> containerizer::Config {
        let &Self { device_control, max_processes, .. } = self;
        containerizer::Config {
            device_control,
            cgroup_parent: self.cgroup_parent.clone(),
            max_processes,
            may_step_aside: false,
        }
    }
}

impl AgentFlags {
    pub fn config(self, state_dir: PathBuf, master: Address) -> Result<agent::Config> {
        let resources = self.resources.unwrap_or_default();
        let gpus = self.host.gpu_config(resources.mentions(GPUS).then(|| resources.total().gpus()));
        Ok(agent::Config {
            name: self.name.map_or_else(host_name, Ok)?,
            images: self.host.image_config(&state_dir)?,
            state_dir,
            master,
            token: None,
            master_uid: self.master_user,
            advertise: self.advertise,
            resources,
            gpus,
            containers: containerizer::Config {
                may_step_aside: true,
                ..self.host.container_config()
            },
            xid_rules: self.xid,
            sample_interval: self.sample_interval,
            fences: self.fence,
            output_cap: self.max_output.unwrap_or(DEFAULT_OUTPUT_CAP),
            keep_output: self.keep_output,
            tasks_end_with_agent: false,
        })
    }
}

fn host_name() -> Result<String> {
    let name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    agent_name(&name)
        .with_context(|| format!("give --name, since the host's name `{name}` will not do"))
}

fn agent_name(text: &str) -> Result<String> {
    ensure!(AgentInfo::is_valid_name(text), "a name is made of letters, digits, `.`, `-` and `_`");
    Ok(text.to_owned())
}

fn address(text: &str) -> Result<String> {
    ensure!(
        AgentInfo::is_valid_address(text),
        "expected a host's name or an IP address, with no port"
    );
    Ok(text.to_owned())
}

fn uid(text: &str) -> Result<u32> {
    match text.parse() {
        Ok(uid) => Ok(uid),
        Err(_) => {
            Ok(nix::unistd::User::from_name(text)?.context("there is no such user")?.uid.as_raw())
        }
    }
}

fn device_control(text: &str) -> Result<DeviceControl> {
    text.parse().ok().context("expected v1 or ebpf")
}

pub fn cgroup_path(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    if path.components().any(|part| part == Component::ParentDir) {
        bail!("a cgroup's path cannot contain `..`");
    } else if path.starts_with("/sys/fs/cgroup") {
        bail!("give the path within the hierarchy, as /proc/self/cgroup shows it");
    }
    Ok(path)
}

fn at_least(least: Duration, text: &str) -> Result<Duration> {
    let duration = parse_duration(text)?;
    ensure!(duration >= least, "the least is {least:?}");
    Ok(duration)
}

fn period(text: &str) -> Result<Duration> {
    at_least(Duration::from_millis(100), text)
}

fn certificate_lifetime(text: &str) -> Result<Duration> {
    at_least(Duration::from_secs(5), text)
}

fn host_port(text: &str) -> Result<String> {
    ensure!(split_host_port(text).is_ok(), "expected HOST:PORT, such as 0.0.0.0:7070 or [::]:7070");
    Ok(text.to_owned())
}

fn page_address(text: &str) -> Result<String> {
    match text.trim_start_matches(':').parse::<u16>() {
        Ok(port) => Ok(format!("127.0.0.1:{port}")),
        Err(_) => host_port(text),
    }
}

fn retention(text: &str) -> Result<Duration> {
    at_least(Duration::from_secs(1), text)
}

fn output_cap(text: &str) -> Result<u64> {
    let bytes = parse_bytes(text)?;
    ensure!(bytes >= MIN_OUTPUT_CAP, "the least is {}K", MIN_OUTPUT_CAP >> 10);
    Ok(bytes)
}
