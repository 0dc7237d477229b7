//! The tree of queues as an operator describes it, and which jobs it admits.

use std::{collections::BTreeMap, time::Duration};

use super::units::{format_amount, format_duration};
use super::{CPUS, DEFAULT_QUEUE, GPUS, JobSpec, Quantities, Scalar, User, printable};

pub const ROOT_QUEUE: &str = "root";

/// Upper bounds by resource. Unlike in [`Quantities`], a bound of 0 differs from no bound.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits(pub BTreeMap<String, Scalar>);

impl Limits {
    pub fn iter(&self) -> impl Iterator<Item = (&str, Scalar)> {
        self.0.iter().map(|(name, limit)| (name.as_str(), *limit))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A limit that adding `wanted` would exceed. Only resources that `wanted` asks for count.
    pub fn exceeded_by(&self, used: &Quantities, wanted: &Quantities) -> Option<(&str, Scalar)> {
        self.iter().find(|&(name, limit)| {
            wanted.get(name) > Scalar::ZERO && used.get(name).plus(wanted.get(name)) > limit
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Queue {
    /// The full name, as in `root.research.vision`.
    pub name: String,
    /// An index in [`Queues`].
    pub parent: Option<usize>,
    pub guaranteed: Limits,
    pub max: Limits,
    pub weight: Scalar,
    /// Who may submit. `None` means everyone.
    pub members: Option<Members>,
    /// Counted over this queue and all beneath it. A deeper queue's own limit replaces it.
    pub max_per_user: Option<Limits>,
    /// Of tasks in live jobs, counted in the same way.
    pub max_tasks_per_user: Option<usize>,
    /// These two hold for the queues beneath it too.
    pub admins: Members,
    pub denied: Members,
    pub rules: Rules,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Members {
    /// Names, or uids in decimal.
    pub users: Vec<String>,
    pub groups: Vec<u32>,
    /// A warning for each name that this host does not know.
    pub unknown: Vec<String>,
}

impl Members {
    fn has(&self, user: &User) -> bool {
        self.users.iter().any(|name| user.is_called(name))
            || self.groups.iter().any(|gid| *gid == user.gid || user.groups.contains(gid))
    }
}

/// Settings that a queue inherits from its parent, unless it has its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub preemption_delay: Duration,
    pub default_per_gpu: Quantities,
    pub default_time: Option<Duration>,
    pub max_time: Option<Duration>,
    pub max_grace: Duration,
    pub max_priority: i32,
    pub pins_cpus: bool,
    /// Zero if fair share counts only what runs now.
    pub usage_half_life: Duration,
    pub idle_limit: Option<Duration>,
    pub preempts_by_priority: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            preemption_delay: Duration::from_secs(30),
            default_per_gpu: Quantities::default(),
            default_time: None,
            max_time: None,
            max_grace: Duration::from_secs(300),
            max_priority: 0,
            pins_cpus: false,
            usage_half_life: Duration::from_hours(7 * 24),
            idle_limit: None,
            preempts_by_priority: false,
        }
    }
}

impl Rules {
    pub fn check_priority(&self, queue: &str, user: &User, priority: i32) -> Result<(), Refusal> {
        let is_allowed = priority <= self.max_priority || user.uid == 0;
        if is_allowed { Ok(()) } else { Err(Refusal::Priority(queue.into(), self.max_priority)) }
    }

    pub fn check_time(&self, queue: &str, limit: Option<Duration>) -> Result<(), Refusal> {
        match self.max_time.filter(|&most| limit > Some(most)) {
            Some(most) => Err(Refusal::Time(queue.into(), most)),
            None => Ok(()),
        }
    }
}

impl Queue {
    pub fn new(name: &str, parent: Option<usize>, rules: Rules) -> Self {
        Self {
            name: name.to_owned(),
            parent,
            guaranteed: Limits::default(),
            max: Limits::default(),
            weight: Scalar::ONE,
            members: None,
            max_per_user: None,
            max_tasks_per_user: None,
            admins: Members::default(),
            denied: Members::default(),
            rules,
        }
    }

    fn admits(&self, user: &User) -> bool {
        user.uid == 0 || self.members.as_ref().is_none_or(|members| members.has(user))
    }
}

/// The root comes first, and each queue is followed by those beneath it.
#[derive(Clone, Debug, PartialEq)]
pub struct Queues(pub Vec<Queue>);

impl Default for Queues {
    fn default() -> Self {
        let queue = |name, parent| Queue::new(name, parent, Rules::default());
        Self(vec![queue(ROOT_QUEUE, None), queue(DEFAULT_QUEUE, Some(0))])
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("there is no queue {}\n  help: give --queue one that `berth queues` lists", printable(.0))]
    Unknown(String),
    #[error(
        "queue {0} holds other queues, and no jobs\n  help: give --queue one of those, such as {1}"
    )]
    NotALeaf(String, String),
    #[error("{user} may not submit to queue {queue}\n  help: choose another with --queue")]
    NotAMember { user: String, queue: String },
    #[error("queue {0} allows a priority of {1} at most\n  help: lower --priority, or ask root")]
    Priority(String, i32),
    #[error("queue {0} allows a time of {most} at most\n  help: lower --time", most = format_duration(*.1))]
    Time(String, Duration),
    #[error(
        "the job needs {needed} at once, and queue {queue} has a {kind} of {limit}\n  \
         help: ask for less, or choose another queue"
    )]
    TooLarge { queue: String, kind: &'static str, needed: String, limit: String },
    #[error(
        "--exclusive takes the size of a host, and no registered agent could run this job\n  \
         help: see `berth agents`"
    )]
    NoWholeHost,
    #[error("there is no queue {DEFAULT_QUEUE}\n  help: {}", match .0.is_empty() {
        true => "you may use no other either, so ask an admin".to_owned(),
        false => format!("give --queue with one of {}", .0.join(", ")),
    })]
    NoDefault(Vec<String>),
    #[error("{user} is in the deny_users of queue {queue}\n  help: ask its admins")]
    Denied { user: String, queue: String },
    #[error(
        "queue {queue} allows one user {limit} tasks in live jobs, and this would make {total}\n  \
         help: wait for some to end, or kill them"
    )]
    TooManyTasks { queue: String, limit: usize, total: usize },
    #[error("there is no reservation {0}\n  help: see `berth reserve list`")]
    NoReservation(String),
    #[error("the reservation {0} is not for this user or queue\n  help: see `berth reserve list`")]
    NotReserved(String),
}

pub fn short_queue_name(name: &str) -> &str {
    name.strip_prefix("root.").unwrap_or(name)
}

pub fn full_queue_name(name: &str) -> String {
    match name.split('.').next() {
        Some(first) if first.eq_ignore_ascii_case(ROOT_QUEUE) => {
            format!("{ROOT_QUEUE}{}", &name[first.len()..])
        }
        _ => format!("{ROOT_QUEUE}.{name}"),
    }
}

impl Queues {
    pub fn find(&self, name: &str) -> Option<usize> {
        self.0.iter().position(|queue| queue.name.eq_ignore_ascii_case(name))
    }

    pub fn is_leaf(&self, index: usize) -> bool {
        self.0.get(index + 1).is_none_or(|next| next.parent != Some(index))
    }

    /// The queues from that one up to the root.
    pub fn path(&self, index: usize) -> impl Iterator<Item = &Queue> {
        std::iter::successors(self.0.get(index), |queue| self.0.get(queue.parent?))
    }

    /// That queue and those above it. For one that has been removed, the nearest that is left.
    pub fn path_of(&self, name: &str) -> impl Iterator<Item = &Queue> + use<'_> {
        let mut names = std::iter::successors(Some(name), |name| Some(name.rsplit_once('.')?.0));
        self.path(names.find_map(|name| self.find(name)).unwrap_or(0))
    }

    /// The queue, at or above that one, whose `deny_users` has the user.
    pub fn denial(&self, user: &User, queue: &str) -> Option<&Queue> {
        self.path_of(queue).find(|queue| user.uid != 0 && queue.denied.has(user))
    }

    pub fn is_admin(&self, user: &User, queue: &str) -> bool {
        let is_listed = self.path_of(queue).any(|queue| queue.admins.has(user));
        user.uid == 0 || (is_listed && self.denial(user, queue).is_none())
    }

    /// The full name of the queue that a job of that user goes to, if it asks for `name`.
    pub fn resolve(&self, user: &User, name: &str) -> String {
        let name = full_queue_name(name);
        if let Some(index) = self.find(&name) {
            return self.0[index].name.clone();
        }
        match &self.usable_by(user).take(2).collect::<Vec<_>>()[..] {
            [only] if name == DEFAULT_QUEUE => only.clone(),
            _ => name,
        }
    }

    /// The names of the queues to which the user may submit.
    fn usable_by(&self, user: &User) -> impl Iterator<Item = String> {
        let may_use = move |&index: &usize| {
            self.is_leaf(index)
                && self.path(index).all(|queue| queue.admits(user) && !queue.denied.has(user))
        };
        (0..self.0.len()).filter(may_use).map(|index| self.0[index].name.clone())
    }

    /// Checks a new job against its queue, and gives it the queue's defaults.
    pub fn admit(&self, user: &User, mut spec: JobSpec) -> Result<JobSpec, Refusal> {
        let name = self.resolve(user, &spec.queue);
        if let Some(queue) = self.denial(user, &name) {
            return Err(Refusal::Denied { user: user.name.clone(), queue: queue.name.clone() });
        }
        let missing = || match name == DEFAULT_QUEUE {
            true => Refusal::NoDefault(self.usable_by(user).take(10).collect()),
            false => Refusal::Unknown(name.clone()),
        };
        let index = self.find(&name).ok_or_else(missing)?;
        let Queue { name, rules, .. } = &self.0[index];
        let task = &mut spec.task;
        let priority = spec.placement.priority;
        // A queue's descendants follow it in the list, so this is the queue or a leaf beneath it.
        let leaf = (index..).find(|&i| self.is_leaf(i)).unwrap_or(index);
        if leaf != index {
            return Err(Refusal::NotALeaf(name.clone(), self.0[leaf].name.clone()));
        } else if let Some(queue) = self.path(index).find(|queue| !queue.admits(user)) {
            return Err(Refusal::NotAMember { user: user.name.clone(), queue: queue.name.clone() });
        } else if priority != 0 {
            rules.check_priority(name, user, priority)?;
        }
        rules.check_time(name, task.time_limit)?;

        let default_time = rules.default_time.into_iter().chain(rules.max_time).min();
        task.time_limit = task.time_limit.or(default_time);
        task.grace = task.grace.min(rules.max_grace);
        let gpus = u128::from(task.resources.get(GPUS).thousandths());
        for (resource, each) in rules.default_per_gpu.iter().filter(|_| gpus > 0) {
            let amount = (u128::from(each.thousandths()) * gpus)
                .div_ceil(1000)
                .try_into()
                .unwrap_or(u64::MAX);
            let is_given = task.resources.get(resource) > Scalar::ZERO;
            if !is_given {
                spec.default_resources.insert(resource.to_owned());
            }
            if !is_given || (resource == CPUS && spec.has_default_cpus) {
                task.resources
                    .set(resource, Scalar::from_thousandths(amount).unwrap_or(Scalar::MAX));
            }
        }
        task.pins_cpus |= rules.pins_cpus;
        if task.pins_cpus {
            let whole_cpus = task.resources.get(CPUS).ceil();
            task.resources.set(CPUS, Scalar::whole(whole_cpus.max(1)));
        }
        // 0 means that none was given. A negative maximum then becomes the default.
        if priority == 0 {
            spec.placement.priority = rules.max_priority.min(0);
        }
        spec.queue = name.clone();
        self.check_size(index, &spec).map(|()| spec)
    }

    fn check_size(&self, index: usize, spec: &JobSpec) -> Result<(), Refusal> {
        let is_whole =
            spec.placement.gang.is_some_and(|gang| gang.is_hard || gang.timeout.is_none());
        let needed = spec.task.resources.times(if is_whole { spec.task_count } else { 1 });
        let maxima = self.path(index).map(|queue| (queue, "max", &queue.max));
        let per_user = self
            .path(index)
            .find_map(|queue| Some((queue, "max_per_user", queue.max_per_user.as_ref()?)));
        for (queue, kind, limits) in maxima.chain(per_user) {
            if let Some((resource, limit)) = limits.exceeded_by(&Quantities::default(), &needed) {
                return Err(Refusal::TooLarge {
                    queue: queue.name.clone(),
                    kind,
                    needed: format_amount(resource, needed.get(resource)),
                    limit: format_amount(resource, limit),
                });
            }
        }
        Ok(())
    }
}
