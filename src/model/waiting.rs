//! Why a job waits. [`Waiting`] holds the facts, [`WaitReason`] is the code that scripts match on,
//! and the `Display` implementations here are the only place where the facts become words.

use std::{fmt, time::Duration};

use super::{
    GpuKind, GpuRequest, Hold, JobId, Scalar, TASK_SLOTS, TaskId, Throttle, printable,
    units::{format_amount, format_duration},
};

/// The code for why a job waits. The names are public, as `waiting.reason` in a job's JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum WaitReason {
    /// Agents could run it, but too little is free on them now.
    Resources,
    /// It fits now, but other jobs come first.
    Priority,
    /// A queue's `max`.
    QueueLimit,
    /// A queue's `max_per_user`, or the job's own `--max-running`.
    UserLimit,
    /// A job that it comes after has not ended.
    Dependency,
    Held,
    /// Its `--begin` has yet to come.
    BeginTime,
    /// The room is reserved for others, or its own reservation has not begun or is gone.
    Reservation,
    /// It has run, and will run again after a pause, or once the rest of its gang has ended.
    RetryPause,
    /// Its image is being pulled.
    Image,
    /// The registered agents could not run it even if they were idle.
    NoAgentFits,
}

/// Why a job, or some of its tasks, are not running. It is worked out when asked, and never stored.
#[derive(Clone, Debug, PartialEq)]
pub enum Waiting {
    /// `pending` of its `total` tasks are ready, and the scheduler has not placed them.
    Unplaced {
        pending: usize,
        total: usize,
        why: Unschedulable,
        fault: Option<AgentFault>,
    },
    /// The first few of the jobs that it awaits, and how many more there are. `must_complete` is
    /// false if some other end will do for one of them.
    Dependencies {
        first: Vec<JobId>,
        more: usize,
        must_complete: bool,
    },
    Held(Hold),
    /// Its owner is in `deny_users`.
    Denied,
    Throttled(Throttle),
    BeginTime {
        left: Duration,
    },
    /// A task has failed, and its next attempt is queued after `left`.
    RetryPause {
        task: TaskId,
        left: Duration,
    },
    /// A gang starts again only when all its tasks have ended.
    GangRestart,
    /// A task is placed and starting. `progress` is its agent's report on what it waits for.
    Starting {
        task: TaskId,
        progress: String,
        has_image: bool,
    },
    /// A task is placed on an agent that the master has lost touch with.
    AgentUnreachable {
        agent: String,
    },
}

/// The scheduler's answer to why it has not placed a job's tasks.
#[derive(Clone, Debug, PartialEq)]
pub struct Unschedulable {
    pub obstacle: Obstacle,
    /// What is left of its queue's `preemption_delay`, if it may evict other tasks after that.
    pub may_preempt_in: Option<Duration>,
    /// Set if its image is not the obstacle.
    pub fetch_ahead: Option<Box<ImagePulls>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// There is no agent at all, or none with the `name` that `--on` gives.
    NoAgentRegistered { name: Option<String> },
    /// There are agents, and the job may use none of them.
    AllAgentsExcluded,
    /// No agent that the job may use has all of these.
    MissingFeatures(Vec<String>),
    /// The agents that would do otherwise are of a version that lacks something that the job needs.
    AgentsTooOld,
    /// No agent is large enough for one task. `other_kinds` are GPUs that the job does not accept.
    TaskTooLarge { need: Need, most_offered: Scalar, other_kinds: Vec<GpuKind> },
    /// All agents together could hold only `capacity` of a gang's tasks.
    GangTooLarge { tasks: u32, one_per_host: bool, capacity: u32 },
    /// Starting would exceed a queue's `max` or `max_per_user`.
    Quota(QuotaUse),
    /// Starting would exceed the job's `--max-running`.
    MaxRunning { limit: u32 },
    /// Each agent that is large enough is draining or disconnected.
    AgentsUnavailable,
    /// Too little is free. `agent` is the one on which the job is likeliest to start.
    Shortage { need: Need, agent: String, free: Scalar, total: Scalar },
    /// There is room for only some of a gang's tasks.
    GangShortage { tasks: u32, room_for: u32, needs_unavailable_agents: bool },
    /// It has room, and starts once its image is there.
    Image(ImagePulls),
    /// It has preempted, and its victims have not ended yet.
    VictimsStopping,
    /// It would fit, but the room is kept for another job, which has preempted.
    RoomPromised,
    /// It would fit, but would delay the earlier job `holder`. It could be backfilled if it were
    /// sure to end within `window`.
    BackfillHold { holder: JobId, window: Option<Duration> },
    /// It would fit, but for that reservation. It could start if it were sure to end within `window`.
    Reserved { name: String, window: Option<Duration> },
    /// Its own reservation begins later, or with `None` is not there for it any more.
    AwaitsReservation { name: String, begins_in: Option<Duration> },
    /// Its own reservation has no room for it now or, unless `could_fit`, ever.
    ReservationFull { name: String, could_fit: bool },
    /// It would fit, but its user has so many other jobs before it that no pass has reached it.
    OwnEarlierJobs,
}

/// How the fetches of a waiting job's image stand. Everyone can see this, so it has no error's text.
#[derive(Clone, Debug, PartialEq)]
pub enum ImagePulls {
    /// `progress` is empty until the agent has reported. That many `others` are pulling too.
    UnderWay {
        agent: String,
        progress: String,
        others: usize,
    },
    Failed {
        agent: String,
    },
}

/// What one task needs of one resource.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    pub resource: String,
    pub amount: Scalar,
    /// Which GPUs will do. It is the default unless the resource is `gpus`.
    pub gpu: GpuRequest,
}

impl Need {
    fn is_whole_host(&self) -> bool {
        self.resource == TASK_SLOTS && self.amount > Scalar::ONE
    }
}

/// One limit of a queue, and how a job stands to it.
#[derive(Clone, Debug, PartialEq)]
pub struct QuotaUse {
    pub queue: String,
    /// Whether the limit is the queue's `max_per_user`, rather than its `max`.
    pub is_per_user: bool,
    pub resource: String,
    pub limit: Scalar,
    pub used: Scalar,
    pub needed: Scalar,
}

/// A fault that may be the real reason why a job finds no room.
#[derive(Clone, Debug, PartialEq)]
pub enum AgentFault {
    /// The agent cannot launch tasks, or could not find or use its GPUs.
    Agent {
        agent: String,
        problem: String,
    },
    /// The job avoids this agent, and perhaps others.
    LaunchFailed {
        agent: String,
    },
    Excluded,
    /// Every GPU of every agent is withheld. This is the first of them.
    AllWithheld {
        agent: String,
        index: u32,
        cause: String,
    },
}

impl Waiting {
    /// The resource of which agents offer too little, or have too little free.
    pub fn lacking_resource(&self) -> Option<&str> {
        let Self::Unplaced { why, .. } = self else { return None };
        match &why.obstacle {
            Obstacle::TaskTooLarge { need, .. } | Obstacle::Shortage { need, .. } => {
                Some(&need.resource)
            }
            _ => None,
        }
    }

    /// `None` if nothing waits to start, as far as the master knows.
    pub fn reason(&self) -> Option<WaitReason> {
        match self {
            Self::Unplaced { why, .. } => Some(why.obstacle.reason()),
            Self::Dependencies { .. } => Some(WaitReason::Dependency),
            Self::Held(_) | Self::Denied => Some(WaitReason::Held),
            Self::Throttled(_) => Some(WaitReason::UserLimit),
            Self::BeginTime { .. } => Some(WaitReason::BeginTime),
            Self::RetryPause { .. } | Self::GangRestart => Some(WaitReason::RetryPause),
            Self::Starting { has_image, .. } => has_image.then_some(WaitReason::Image),
            Self::AgentUnreachable { .. } => None,
        }
    }

    /// The message for each of the job's pending tasks. `Display` gives the one for the job.
    pub fn task_message(&self) -> Option<String> {
        match self {
            Self::Unplaced { why, fault: None, .. } => Some(why.to_string()),
            Self::Unplaced { why, fault: Some(fault), .. } => Some(format!("{why}; {fault}")),
            _ => None,
        }
    }
}

impl Obstacle {
    pub fn reason(&self) -> WaitReason {
        match self {
            Self::NoAgentRegistered { .. }
            | Self::AllAgentsExcluded
            | Self::MissingFeatures(_)
            | Self::AgentsTooOld
            | Self::TaskTooLarge { .. }
            | Self::GangTooLarge { .. } => WaitReason::NoAgentFits,
            Self::Image(_) => WaitReason::Image,
            Self::Quota(QuotaUse { is_per_user: false, .. }) => WaitReason::QueueLimit,
            Self::Quota(QuotaUse { is_per_user: true, .. }) | Self::MaxRunning { .. } => {
                WaitReason::UserLimit
            }
            Self::AgentsUnavailable
            | Self::Shortage { .. }
            | Self::GangShortage { .. }
            | Self::VictimsStopping => WaitReason::Resources,
            Self::Reserved { .. }
            | Self::AwaitsReservation { .. }
            | Self::ReservationFull { .. } => WaitReason::Reservation,
            Self::RoomPromised | Self::BackfillHold { .. } | Self::OwnEarlierJobs => {
                WaitReason::Priority
            }
        }
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unplaced { pending, total, .. } => {
                if pending < total {
                    write!(f, "{pending} of {total} tasks wait: ")?;
                }
                f.write_str(&self.task_message().unwrap_or_default())
            }
            Self::Dependencies { first, more, must_complete } => {
                let ids: Vec<String> = first.iter().map(JobId::to_string).collect();
                write!(f, "waiting for job {}", ids.join(", "))?;
                if *more > 0 {
                    write!(f, " and {more} more")?;
                }
                f.write_str(if *must_complete { " to complete" } else { " to end" })
            }
            Self::Held(Hold::Owner) => f.write_str("it is held until `berth release`"),
            Self::Held(Hold::Root) => f.write_str("it is held until root releases it"),
            Self::Held(Hold::Admin) => f.write_str("it is held until root or an admin releases it"),
            Self::Denied => f.write_str("it is held while its owner is in its queue's deny_users"),
            Self::Throttled(Throttle { name, limit }) => {
                write!(f, "its throttle {name} lets only {limit} of its owner's jobs run at once")
            }
            Self::BeginTime { left } => write!(f, "it may begin in {}", format_duration(*left)),
            Self::RetryPause { task, left } => {
                write!(f, "task {task} is retried in {}", format_duration(*left))
            }
            Self::GangRestart => f.write_str("it starts again once all its tasks have ended"),
            Self::Starting { task, progress, .. } => write!(f, "task {task}: {progress}"),
            Self::AgentUnreachable { agent } => write!(f, "agent {agent} is unreachable"),
        }
    }
}

impl fmt::Display for ImagePulls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed { agent } => write!(f, "the pull of its image has failed on {agent}"),
            Self::UnderWay { agent, progress, others } => {
                match progress.is_empty() {
                    true => write!(f, "waiting for its image on {agent}")?,
                    false => write!(f, "on {agent}, {}", printable(progress))?,
                }
                if *others > 0 {
                    write!(f, " (and on {others} more)")?;
                }
                Ok(())
            }
        }
    }
}

impl fmt::Display for Unschedulable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.obstacle)?;
        if let Some(delay) = self.may_preempt_in {
            write!(f, "; it may preempt in {}", format_duration(delay))?;
        }
        if let Some(pulls) = &self.fetch_ahead {
            write!(f, "; {pulls}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoAgentRegistered { name: None } => f.write_str("no agent is registered"),
            Self::NoAgentRegistered { name: Some(name) } => {
                write!(f, "no agent is registered as {name}")
            }
            Self::AllAgentsExcluded => f.write_str("no agent is left for it"),
            Self::MissingFeatures(features) => {
                write!(f, "no agent can fit it: it needs the feature {}", features.join(" and "))
            }
            Self::AgentsTooOld => f.write_str(
                "no agent can fit it: one of its flags needs a newer version of Berth there",
            ),
            Self::Shortage { need, agent, .. } if need.is_whole_host() => {
                write!(f, "waiting for a whole host: {agent} runs other tasks")
            }
            Self::TaskTooLarge { need, most_offered, other_kinds } => {
                write!(f, "no agent can fit it: it needs {need}, ")?;
                write!(f, "and the most on offer is {most_offered}")?;
                if !other_kinds.is_empty() {
                    let kinds: Vec<String> = other_kinds.iter().map(describe_kind).collect();
                    write!(f, "; there is also {}", kinds.join(", "))?;
                }
                Ok(())
            }
            Self::GangTooLarge { tasks, one_per_host, capacity } => {
                let spread = if *one_per_host { ", one to a host" } else { "" };
                write!(f, "no agents can fit it: it has {tasks} tasks{spread}, ")?;
                write!(f, "and they could hold {capacity}")
            }
            Self::Reserved { name, window: None } => {
                write!(f, "the room is kept for the reservation {name}")
            }
            Self::Reserved { name, window: Some(window) } => write!(
                f,
                "the room is kept for the reservation {name}; it could start if its --time and --grace came to less than {}",
                format_duration(*window)
            ),
            Self::AwaitsReservation { name, begins_in: Some(wait) } => {
                write!(f, "its reservation {name} begins in {}", format_duration(*wait))
            }
            Self::AwaitsReservation { name, begins_in: None } => {
                write!(f, "its reservation {name} has ended, or was deleted")
            }
            Self::ReservationFull { name, could_fit: true } => {
                write!(f, "waiting for room in its reservation {name}")
            }
            Self::ReservationFull { name, could_fit: false } => write!(
                f,
                "it does not fit on the agents of its reservation {name} that are in service, even when they are idle"
            ),
            Self::Quota(quota) => write!(f, "{quota}"),
            Self::MaxRunning { limit } => write!(f, "it is at its --max-running of {limit}"),
            Self::AgentsUnavailable => {
                f.write_str("every agent that could fit it is draining or away")
            }
            Self::Shortage { need, agent, free, total } => {
                write!(f, "waiting for {need}: {agent} has {free} of {total} free")?;
                if need.gpu.is_share {
                    f.write_str(", and no two users share a GPU")?;
                }
                Ok(())
            }
            Self::GangShortage { tasks, room_for, needs_unavailable_agents } => {
                write!(f, "waiting for room for all {tasks} tasks at once: ")?;
                write!(f, "there is room for {room_for}")?;
                if *needs_unavailable_agents {
                    f.write_str(", and it needs agents that are draining or away")?;
                }
                Ok(())
            }
            Self::Image(pulls) => write!(f, "{pulls}"),
            Self::VictimsStopping => {
                f.write_str("waiting for the tasks that make room for it to end")
            }
            Self::RoomPromised => f.write_str("the free room is kept for a job that has preempted"),
            Self::BackfillHold { holder, window } => {
                write!(f, "waiting behind job {holder}, which has a backfill hold on the room")?;
                if let Some(window) = window {
                    let window = format_duration(*window);
                    write!(f, "; it could pass if its --time and --grace came to {window}")?;
                }
                Ok(())
            }
            Self::OwnEarlierJobs => f.write_str("waiting behind its user's earlier jobs"),
        }
    }
}

/// It gives the memory that the GPU reports, which is a little less than the size it is sold as.
fn describe_kind(kind: &GpuKind) -> String {
    let model = printable(&kind.model);
    match kind.memory_mib {
        Some(mib) => format!("`{model}` with {mib} MiB"),
        None => format!("`{model}`"),
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_amount(&self.resource, self.amount))?;
        if let Some(model) = &self.gpu.model {
            write!(f, " of model `{}`", printable(model))?;
        }
        if let Some(mib) = self.gpu.least_memory_mib {
            write!(f, " with {mib} MiB")?;
        }
        Ok(())
    }
}

impl fmt::Display for QuotaUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queue, is_per_user, resource, limit, used, needed } = self;
        let amount = format_amount(resource, *limit);
        let subject = if *is_per_user { "its user".to_owned() } else { format!("queue {queue}") };
        let limit_name = if *is_per_user {
            format!("the max_per_user of {amount} in queue {queue}")
        } else {
            format!("its max of {amount}")
        };
        if needed > limit {
            write!(f, "it cannot start: it needs {needed}, and {subject} is held to {limit_name}")
        } else if used >= limit {
            write!(f, "{subject} is at {limit_name}")
        } else {
            write!(f, "it needs {needed} more, and {subject} uses {used} of {limit_name}")
        }
    }
}

impl fmt::Display for AgentFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent { agent, problem } => write!(f, "on {agent}, {problem}"),
            Self::LaunchFailed { agent } => {
                write!(f, "its launch has failed on {agent}, and `berth show` says why")
            }
            Self::Excluded => f.write_str("that leaves out the agents that --exclude names"),
            Self::AllWithheld { agent, index, cause } => {
                write!(f, "on {agent}, GPU {index} is withheld: {cause}")
            }
        }
    }
}

/// `scheduler/tests/wait_reasons.rs` tests the obstacles, by bringing each one about.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_outside_the_scheduler_have_their_codes_and_words() {
        let task = TaskId { job: 7, index: 1 };
        for (waiting, code, message) in [
            (
                Waiting::Dependencies { first: vec![2, 3], more: 4, must_complete: true },
                Some("DEPENDENCY"),
                "waiting for job 2, 3 and 4 more to complete",
            ),
            (
                Waiting::RetryPause { task, left: Duration::from_secs(90) },
                Some("RETRY_PAUSE"),
                "task 7.1 is retried in 1m30s",
            ),
            (
                Waiting::GangRestart,
                Some("RETRY_PAUSE"),
                "it starts again once all its tasks have ended",
            ),
            (
                Waiting::Starting { task, progress: "pulling".into(), has_image: true },
                Some("IMAGE"),
                "task 7.1: pulling",
            ),
            (Waiting::AgentUnreachable { agent: "a".into() }, None, "agent a is unreachable"),
        ] {
            assert_eq!(waiting.reason().map(|reason| reason.to_string()).as_deref(), code);
            assert_eq!(waiting.to_string(), message);
            assert_eq!(waiting.task_message(), None);
        }
    }

    #[test]
    fn only_the_jobs_message_counts_its_pending_tasks() {
        let obstacle = Obstacle::NoAgentRegistered { name: None };
        let waiting = |pending| Waiting::Unplaced {
            pending,
            total: 3,
            why: Unschedulable {
                obstacle: obstacle.clone(),
                may_preempt_in: None,
                fetch_ahead: None,
            },
            fault: Some(AgentFault::Agent { agent: "a".into(), problem: "no driver".into() }),
        };
        let why = "no agent is registered; on a, no driver";
        assert_eq!(waiting(3).to_string(), why);
        assert_eq!(waiting(2).to_string(), format!("2 of 3 tasks wait: {why}"));
        assert_eq!(waiting(2).task_message().as_deref(), Some(why));
        assert_eq!(waiting(2).reason(), Some(WaitReason::NoAgentFits));
    }
}
