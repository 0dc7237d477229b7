//! What masters, agents and executors tell each other, once it has been checked.
//! The protocol files document each field.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    AttemptId, BusyGpus, CachedImage, Capabilities, FetchId, FetchImage, FetchState, Gpu, GpuGrant,
    Outcome, Quantities, Reason, Rendezvous, Resources, Samples, TaskId, TaskSpec, TaskState, Time,
    Usage, User, text::is_identifier,
};

#[derive(Clone, Debug, PartialEq)]
pub enum AgentMessage {
    Register(Box<Registration>),
    Update(Update),
    /// An update that cannot be understood, and is acknowledged so that the next can follow.
    UnknownUpdate {
        attempt: AttemptId,
        uuid: Uuid,
    },
    Heartbeat,
    BusyGpus(BusyGpus),
    Samples(Samples),
    /// Why the host cannot launch tasks, or `None` once it can again.
    HostProblem(Option<String>),
    CachedImages(Vec<CachedImage>),
    FetchReport(FetchId, FetchState),
}

#[derive(Clone, Debug, PartialEq)]
pub enum MasterMessage {
    Registered {
        term: Term,
        timeout: Option<Duration>,
        requeues_host_faults: bool,
        fetches_images: bool,
    },
    Refused {
        message: String,
        removed: bool,
    },
    Launch(Box<Launch>),
    /// A launch that names its attempt and is otherwise unusable, so that attempt fails.
    BadLaunch {
        attempt: AttemptId,
        problem: String,
    },
    Kill(AttemptId, Kill),
    SetTimeLimit(AttemptId, Duration),
    Acknowledge {
        attempt: AttemptId,
        uuid: Uuid,
    },
    Recall(AttemptId),
    Heartbeat,
    OpenTunnel(OpenTunnel),
    /// By its id.
    CloseTunnel(String),
    Drain(bool),
    ResumeGpu(String),
    FetchImage(Box<FetchImage>),
    CancelFetch(FetchId),
    /// A fetch that is unusable but for its id, and so fails.
    BadFetch {
        id: FetchId,
        problem: String,
    },
    QuarantineGpu {
        uuid: String,
        reason: String,
    },
}

/// The time for which one master leads one cluster, as in Raft.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Term {
    pub cluster_id: String,
    pub epoch: u64,
}

impl Term {
    pub fn is_before(&self, other: &Self) -> bool {
        self.cluster_id == other.cluster_id && self.epoch < other.epoch
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentInfo {
    pub name: String,
    pub id: String,
    pub boot_id: String,
    pub version: String,
    pub device_control: String,
    pub resources: Resources,
    pub gpus: Vec<Gpu>,
    /// What is wrong with its driver, or with a GPU that is missing from `gpus`.
    pub gpu_problem: Option<String>,
    /// Where other hosts reach its tasks. `None` if it is on the master's host.
    pub address: Option<String>,
    /// It can pass standard input to an attempt other than the first.
    #[serde(default)]
    pub passes_late_input: bool,
    #[serde(default)]
    pub capabilities: Capabilities,
}

impl AgentInfo {
    pub fn is_valid_name(name: &str) -> bool {
        is_identifier(name)
    }

    pub fn is_valid_address(host: &str) -> bool {
        is_identifier(host) || host.parse::<std::net::IpAddr>().is_ok()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Registration {
    pub info: AgentInfo,
    pub cluster_id: Option<String>,
    pub busy_gpus: BusyGpus,
    pub attempts: Vec<AttemptReport>,
    /// Where it reaches the master, if it is on another host. The master fills this in.
    pub master_address: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptReport {
    pub id: AttemptId,
    #[serde(skip)]
    pub ended: bool,
    pub task: TaskId,
    pub user: User,
    pub queue: String,
    pub resources: Quantities,
    pub gpus: Vec<String>,
    pub share_group: Option<u64>,
    #[serde(default)]
    pub ports: Vec<u16>,
}

impl AttemptReport {
    /// For an attempt of which only the id is known.
    pub fn bare(id: AttemptId) -> Self {
        Self {
            id,
            ended: false,
            task: TaskId::default(),
            user: User::root(),
            queue: super::DEFAULT_QUEUE.to_owned(),
            resources: Quantities::default(),
            gpus: Vec::new(),
            share_group: None,
            ports: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub id: AttemptId,
    pub term: Term,
    pub boot_id: String,
    pub agent_id: Option<String>,
    pub task: TaskId,
    pub attempt: u32,
    /// For `BERTH_TASK_INDEX`. It differs from the task's own in a job from `berth retry`.
    pub reported_index: u32,
    pub task_count: u32,
    pub user: User,
    pub queue: String,
    pub spec: Arc<TaskSpec>,
    pub checks_user: bool,
    pub grant: GpuGrant,
    pub may_be_handed_back: bool,
    pub ports: Vec<u16>,
    pub rendezvous: Option<Rendezvous>,
    pub fetch_failure: Option<String>,
}

impl Launch {
    pub fn report(&self, gpus: Vec<String>) -> AttemptReport {
        AttemptReport {
            id: self.id,
            ended: false,
            task: self.task,
            // A user may have thousands of groups, and a registration a thousand reports.
            user: User { groups: Vec::new(), ..self.user.clone() },
            queue: self.queue.clone(),
            resources: self.spec.resources.clone(),
            gpus,
            share_group: self.grant.share_group.filter(|_| self.spec.gpu.is_share),
            ports: self.ports.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kill {
    pub reason: Reason,
    /// `None` means the grace period in the task's spec.
    pub grace: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    pub uuid: Uuid,
    pub attempt: AttemptId,
    pub state: TaskState,
    pub time: Time,
    pub outcome: Outcome,
    pub gpus: Vec<String>,
    /// Set in an attempt's last update.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

/// Asks an agent to dial back, and to serve one call that the master has authorized.
#[derive(Clone, Debug, PartialEq)]
pub struct OpenTunnel {
    pub id: String,
    pub attempt: Option<AttemptId>,
    pub method: String,
    pub caller_uid: Option<u32>,
    pub only_request: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OutputRange {
    pub from: Offsets,
    pub tail_lines: Option<u64>,
    pub follow: bool,
    pub hold: bool,
    pub with_times: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

/// A position in each output stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offsets(pub [u64; 2]);

impl Offsets {
    pub const END: Self = Self([u64::MAX; 2]);
}

impl Index<Stream> for Offsets {
    type Output = u64;

    fn index(&self, stream: Stream) -> &u64 {
        &self.0[stream as usize]
    }
}

impl IndexMut<Stream> for Offsets {
    fn index_mut(&mut self, stream: Stream) -> &mut u64 {
        &mut self.0[stream as usize]
    }
}
