//! Prometheus metrics. Labels name only agents, GPUs, queues, resources, states and reasons, so the number
//! of series follows the cluster's size, and not its jobs or users.

use std::collections::BTreeMap;

use prometheus::{GaugeVec, IntCounter, IntCounterVec, Opts, Registry, TextEncoder, proto};
use strum::VariantNames;
use tonic::Status;

use super::layout::amounts;
use crate::{
    master::{
        cluster::{Counters, WAIT_BUCKETS},
        engine::Core,
        leader_state::Role,
        services::views,
    },
    model::{GPUS, JobState, MEM, Quantities, Reason, Resources, Scalar},
    rpc::pb,
};

const MIB: f64 = (1 << 20) as f64;
const GPU_STATES: [pb::GpuState; 4] =
    [pb::GpuState::Free, pb::GpuState::Granted, pb::GpuState::Busy, pb::GpuState::Quarantined];

/// A label's name and its value.
type Label<'a> = (&'a str, &'a str);

/// What the metrics are computed from, copied out of the engine's thread.
struct Snapshot {
    agents: Vec<pb::Agent>,
    queues: Vec<pb::Queue>,
    /// The sum of all agents' resources.
    offered: Quantities,
    /// The state of each live job.
    job_states: Vec<JobState>,
    last_seq: u64,
    counters: Counters,
    has_reload_failed: bool,
}

pub async fn render(role: Role) -> Result<String, Status> {
    let snapshot = match role {
        Role::Leading(leader) => {
            let has_reload_failed = leader.master.queue_file.reload_error().is_some();
            Some(
                leader
                    .master
                    .engine
                    .call(move |core| Ok(take_snapshot(core, has_reload_failed)))
                    .await?,
            )
        }
        Role::Standby(_) => None,
    };
    let encoded = tokio::task::spawn_blocking(move || encode(snapshot)).await;
    let encoded = encoded.map_err(|error| Status::internal(error.to_string()))?;
    encoded.map_err(|error| Status::internal(error.to_string()))
}

fn take_snapshot(Core { cluster, .. }: &Core, has_reload_failed: bool) -> Snapshot {
    let mut offered = Quantities::default();
    for agent in cluster.agents() {
        offered.add(&agent.record.info.resources.total());
    }
    Snapshot {
        agents: cluster.agents().map(|agent| views::agent(cluster, agent)).collect(),
        queues: cluster.queue_use().map(views::queue).collect(),
        offered,
        job_states: cluster.live_jobs().map(|job| job.status.state).collect(),
        last_seq: cluster.last_seq(),
        counters: cluster.counters().clone(),
        has_reload_failed,
    }
}

/// A standby has no snapshot, and reports only that it does not lead.
fn encode(snapshot: Option<Snapshot>) -> prometheus::Result<String> {
    let mut metrics = Metrics::default();
    metrics.set("leader", "Whether this master leads.", &[], flag(snapshot.is_some()))?;
    let waits = snapshot.as_ref().map(|snapshot| wait_histogram(&snapshot.counters));
    if let Some(Snapshot {
        agents,
        queues,
        offered,
        job_states,
        last_seq,
        counters,
        has_reload_failed,
    }) = snapshot
    {
        metrics.set(
            "queue_reload_failed",
            "Whether the last reload of the queue file has failed.",
            &[],
            flag(has_reload_failed),
        )?;
        metrics.add_wanted_idle_gpus(&agents, &queues)?;
        metrics.add_failures(&counters)?;
        for agent in &agents {
            metrics.add_agent(agent)?;
        }
        for queue in &queues {
            metrics.add_queue(queue, &offered)?;
        }
        metrics.add_jobs(&job_states)?;
        let events =
            IntCounter::new("berth_events_total", "Changes of state, since the cluster began.")?;
        events.inc_by(last_seq);
        metrics.registry.register(Box::new(events))?;
    }
    let mut families = metrics.registry.gather();
    families.extend(waits);
    TextEncoder::new().encode_to_string(&families)
}

fn wait_histogram(counters: &Counters) -> proto::MetricFamily {
    let bucket = |(bound, count)| {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(count);
        bucket
    };
    let mut histogram = proto::Histogram::default();
    histogram.set_bucket(WAIT_BUCKETS.into_iter().zip(counters.waits).map(bucket).collect());
    histogram.set_sample_count(counters.wait_count);
    histogram.set_sample_sum(counters.wait_seconds);
    let mut metric = proto::Metric::default();
    metric.set_histogram(histogram);
    let mut family = proto::MetricFamily::default();
    family.set_name("berth_task_wait_seconds".to_owned());
    family.set_help("How long tasks had waited in the queue when they were placed.".to_owned());
    family.set_field_type(proto::MetricType::HISTOGRAM);
    family.set_metric(vec![metric]);
    family
}

fn flag(is_set: bool) -> Option<f64> {
    Some(u8::from(is_set).into())
}

#[derive(Default)]
struct Metrics {
    registry: Registry,
    gauges: BTreeMap<&'static str, GaugeVec>,
}

impl Metrics {
    /// Sets one series of the gauge `berth_NAME`. The series is left out if `value` is unknown.
    fn set(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &[Label],
        value: Option<f64>,
    ) -> prometheus::Result<()> {
        let Some(value) = value else { return Ok(()) };
        let (label_names, label_values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        if !self.gauges.contains_key(name) {
            let gauge = GaugeVec::new(Opts::new(name, help).namespace("berth"), &label_names)?;
            self.registry.register(Box::new(gauge.clone()))?;
            self.gauges.insert(name, gauge);
        }
        self.gauges[name].get_metric_with_label_values(&label_values)?.set(value);
        Ok(())
    }

    /// Sets a series for each resource that `listed` names, to its amount in `amounts`.
    fn set_amounts(
        &mut self,
        name: &'static str,
        help: &str,
        owner: Label,
        amounts: &Quantities,
        listed: &Quantities,
    ) -> prometheus::Result<()> {
        let help = format!("{help}; mem is in bytes.");
        for (resource, _) in listed.iter() {
            let unit = if resource == MEM { MIB } else { 1.0 };
            let amount = amounts.get(resource).thousandths() as f64 / 1000.0 * unit;
            self.set(name, &help, &[owner, ("resource", resource)], Some(amount))?;
        }
        Ok(())
    }

    fn add_agent(&mut self, agent: &pb::Agent) -> prometheus::Result<()> {
        let label = ("agent", &*agent.name);
        let is_draining = agent.state() == pb::AgentState::Draining;
        let has_problem = !agent.gpu_problem.is_empty();
        for (name, help, value) in [
            ("agent_connected", "Whether the agent has a session.", flag(agent.connected)),
            ("agent_draining", "Whether it is draining.", flag(is_draining)),
            ("agent_gpu_problem", "Whether its driver or a GPU cannot be read.", flag(has_problem)),
            (
                "agent_host_fault",
                "Whether a fault of its host keeps tasks from starting.",
                flag(agent.has_host_fault),
            ),
            ("agent_tasks", "Its live tasks.", Some(agent.live_tasks.into())),
        ] {
            self.set(name, help, &[label], value)?;
        }
        let offered = Resources::try_from(agent.resources.as_slice()).unwrap_or_default().total();
        let used = amounts(&agent.used);
        self.set_amounts("agent_offered", "What it offers", label, &offered, &offered)?;
        self.set_amounts("agent_used", "What its tasks hold", label, &used, &offered)?;
        for usage in &agent.gpus {
            self.add_gpu(label, usage)?;
        }
        Ok(())
    }

    fn add_gpu(&mut self, agent: Label, usage: &pb::GpuUse) -> prometheus::Result<()> {
        let Some(gpu) = &usage.gpu else { return Ok(()) };
        let uuid = ("uuid", &*gpu.uuid);
        let info = [
            agent,
            uuid,
            ("index", &gpu.index.to_string()),
            ("minor", &gpu.minor.to_string()),
            ("model", &gpu.model),
            ("mig_profile", &gpu.mig_profile),
            ("simulated", &gpu.simulated.to_string()),
        ];
        self.set("gpu_info", "Names the GPU or MIG instance.", &info, Some(1.0))?;
        for state in GPU_STATES {
            let label = ("state", state.as_str_name().trim_start_matches("GPU_STATE_"));
            let value = flag(usage.state() == state);
            self.set("gpu_state", "1 for the state that it is in.", &[agent, uuid, label], value)?;
        }
        let bytes = |mib: Option<u64>| mib.map(|mib| mib as f64 * MIB);
        let utilization = usage.utilization.map(|percent| f64::from(percent) / 100.0);
        for (name, help, value) in [
            ("gpu_idle", "Whether it is granted and has long been unused.", flag(usage.idle)),
            ("gpu_utilization_ratio", "The part of the time in which a kernel ran.", utilization),
            ("gpu_memory_used_bytes", "Its memory that is in use.", bytes(usage.memory_used_mib)),
            ("gpu_memory_bytes", "All its memory.", bytes(gpu.memory_mib)),
        ] {
            self.set(name, help, &[agent, uuid], value)?;
        }
        Ok(())
    }

    fn add_queue(&mut self, queue: &pb::Queue, offered: &Quantities) -> prometheus::Result<()> {
        let label = ("queue", &*queue.name);
        for (name, help, limits) in [
            ("queue_guaranteed", "What it is guaranteed", &queue.guaranteed),
            ("queue_max", "Its max", &queue.max),
        ] {
            // Each limit that the queue file gives is listed, even one of zero.
            let listed = limits.keys().map(|name| (name.as_str(), Scalar::ONE)).collect();
            self.set_amounts(name, help, label, &amounts(limits), &listed)?;
        }
        // A job can ask for a resource of any name, so only those on offer are listed.
        for (name, help, totals) in [
            ("queue_used", "What its placed tasks hold", &queue.used),
            ("queue_pending", "What its waiting tasks ask for", &queue.pending),
        ] {
            self.set_amounts(name, help, label, &amounts(totals), offered)?;
        }
        Ok(())
    }

    fn add_wanted_idle_gpus(
        &mut self,
        agents: &[pb::Agent],
        queues: &[pb::Queue],
    ) -> prometheus::Result<()> {
        let idle =
            agents.iter().flat_map(|agent| &agent.gpus).filter(|gpu| gpu.idle).count() as u64;
        let wanted = queues
            .first()
            .and_then(|root| root.pending.get(GPUS))
            .map_or(0, |thousandths| thousandths.div_ceil(1000));
        self.set(
            "idle_gpus_wanted",
            "Idle GPUs, up to the number that waiting tasks ask for.",
            &[],
            Some(idle.min(wanted) as f64),
        )
    }

    /// Each reason is listed from the start, or Prometheus would miss its first increase.
    fn add_failures(&mut self, counters: &Counters) -> prometheus::Result<()> {
        let failures = IntCounterVec::new(
            Opts::new(
                "berth_task_failures_total",
                "Attempts that have ended other than by finishing.",
            ),
            &["reason"],
        )?;
        for &reason in Reason::VARIANTS {
            failures
                .get_metric_with_label_values(&[reason])?
                .inc_by(counters.failures.get(reason).copied().unwrap_or(0));
        }
        self.registry.register(Box::new(failures))
    }

    fn add_jobs(&mut self, job_states: &[JobState]) -> prometheus::Result<()> {
        for name in JobState::VARIANTS {
            if let Ok(state) = name.parse::<JobState>()
                && !state.has_ended()
            {
                let count = job_states.iter().filter(|&&other| other == state).count();
                self.set("jobs", "Live jobs.", &[("state", name)], Some(count as f64))?;
            }
        }
        Ok(())
    }
}
