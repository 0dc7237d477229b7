//! Prometheus metrics. Labels name only agents, GPUs, queues, resources and states, so the number of
//! series follows the cluster's size, and not its jobs or users.

use std::collections::BTreeMap;

use prometheus::{GaugeVec, IntCounter, Opts, Registry, TextEncoder};
use strum::VariantNames;
use tonic::Status;

use crate::{
    master::{engine::Core, listener::Role, services::views},
    model::{JobState, MEM, Quantities, Resources},
    rpc::pb,
};

const MIB: f64 = (1 << 20) as f64;

#[derive(Default)]
struct Page {
    registry: Registry,
    gauges: BTreeMap<&'static str, GaugeVec>,
}

impl Page {
    /// What is unknown is left out.
    fn set(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &[(&str, &str)],
        value: Option<f64>,
    ) -> prometheus::Result<()> {
        let (Some(value), (names, values)) =
            (value, labels.iter().copied().unzip::<_, _, Vec<_>, Vec<_>>())
        else {
            return Ok(());
        };
        if !self.gauges.contains_key(name) {
            let gauge = GaugeVec::new(Opts::new(name, help).namespace("berth"), &names)?;
            self.registry.register(Box::new(gauge.clone()))?;
            self.gauges.insert(name, gauge);
        }
        self.gauges[name].get_metric_with_label_values(&values).map(|gauge| gauge.set(value))
    }

    fn amounts(
        &mut self,
        name: &'static str,
        what: &str,
        of: (&str, &str),
        amounts: &Quantities,
        listed: &Quantities,
    ) -> prometheus::Result<()> {
        listed.iter().try_for_each(|(resource, _)| {
            let amount = amounts.get(resource).thousandths() as f64 / 1000.0
                * if resource == MEM { MIB } else { 1.0 };
            self.set(
                name,
                &format!("{what}; mem is in bytes."),
                &[of, ("resource", resource)],
                Some(amount),
            )
        })
    }

    fn agent(&mut self, agent: &pb::Agent) -> prometheus::Result<()> {
        let (of, flag) = (("agent", &*agent.name), |is_so: bool| Some(u8::from(is_so).into()));
        let offered = Resources::try_from(agent.resources.as_slice()).unwrap_or_default().total();
        self.set(
            "agent_connected",
            "Whether the agent has a session.",
            &[of],
            flag(agent.connected),
        )?;
        self.set(
            "agent_draining",
            "Whether it is draining.",
            &[of],
            flag(agent.state() == pb::AgentState::Draining),
        )?;
        self.set(
            "agent_gpu_problem",
            "Whether its driver or a GPU cannot be read.",
            &[of],
            flag(!agent.message.is_empty()),
        )?;
        self.set("agent_tasks", "Its live tasks.", &[of], Some(agent.live_tasks.into()))?;
        self.amounts("agent_offered", "What it offers", of, &offered, &offered)?;
        self.amounts(
            "agent_used",
            "What its tasks hold",
            of,
            &super::layout::amounts(&agent.used),
            &offered,
        )?;
        for (usage, gpu) in agent.gpus.iter().filter_map(|usage| Some((usage, usage.gpu.as_ref()?)))
        {
            let (of, index, minor) =
                ([of, ("uuid", &*gpu.uuid)], gpu.index.to_string(), gpu.minor.to_string());
            let simulated = gpu.simulated.to_string();
            let about = [
                ("index", &*index),
                ("minor", &minor),
                ("model", &gpu.model),
                ("mig_profile", &gpu.mig_profile),
                ("simulated", &simulated),
            ];
            self.set(
                "gpu_info",
                "Names the GPU or MIG instance.",
                &[&of[..], &about].concat(),
                Some(1.0),
            )?;
            for state in [
                pb::GpuState::Free,
                pb::GpuState::Granted,
                pb::GpuState::Busy,
                pb::GpuState::Quarantined,
            ] {
                let label = ("state", state.as_str_name().trim_start_matches("GPU_STATE_"));
                self.set(
                    "gpu_state",
                    "1 for the state that it is in.",
                    &[of[0], of[1], label],
                    flag(usage.state() == state),
                )?;
            }
            let bytes = |mib: Option<u64>| mib.map(|mib| mib as f64 * MIB);
            self.set(
                "gpu_idle",
                "Whether it is granted and has long been unused.",
                &of,
                flag(usage.idle),
            )?;
            self.set(
                "gpu_utilization_ratio",
                "The part of the time in which a kernel ran.",
                &of,
                usage.utilization.map(|n| f64::from(n) / 100.0),
            )?;
            self.set(
                "gpu_memory_used_bytes",
                "Its memory that is in use.",
                &of,
                bytes(usage.memory_used_mib),
            )?;
            self.set("gpu_memory_bytes", "All its memory.", &of, bytes(gpu.memory_mib))?;
        }
        Ok(())
    }

    fn queue(&mut self, queue: &pb::Queue, offered: &Quantities) -> prometheus::Result<()> {
        let (of, amounts) = (("queue", &*queue.name), super::layout::amounts);
        for (name, what, limits) in [
            ("queue_guaranteed", "What it is guaranteed", &queue.guaranteed),
            ("queue_max", "Its max", &queue.max),
        ] {
            let named =
                limits.keys().map(|name| (name.as_str(), crate::model::Scalar::ONE)).collect();
            self.amounts(name, what, of, &amounts(limits), &named)?;
        }
        // A job can ask for a resource of any name, so only those on offer are listed.
        self.amounts(
            "queue_used",
            "What its placed tasks hold",
            of,
            &amounts(&queue.used),
            offered,
        )?;
        self.amounts(
            "queue_pending",
            "What its waiting tasks ask for",
            of,
            &amounts(&queue.pending),
            offered,
        )
    }
}

pub async fn render(role: Role) -> Result<String, Status> {
    let look = |Core { cluster, .. }: &mut Core| {
        let agents: Vec<pb::Agent> =
            cluster.agents().map(|agent| views::agent(cluster, agent)).collect();
        let mut offered = Quantities::default();
        cluster.agents().for_each(|agent| offered.add(&agent.record.info.resources.total()));
        let states: Vec<JobState> = cluster.live_jobs().map(|job| job.status.state).collect();
        Ok((
            agents,
            cluster.queue_use().map(views::queue).collect::<Vec<_>>(),
            offered,
            states,
            cluster.last_seq(),
        ))
    };
    let seen = match role {
        Role::Leading(door) => Some(door.master.engine.call(look).await?),
        Role::Standby(_) => None,
    };
    let write = move || {
        let mut page = Page::default();
        page.set(
            "leader",
            "Whether this master leads.",
            &[],
            Some(u8::from(seen.is_some()).into()),
        )?;
        if let Some((agents, queues, offered, states, last_seq)) = seen {
            agents.iter().try_for_each(|agent| page.agent(agent))?;
            queues.iter().try_for_each(|queue| page.queue(queue, &offered))?;
            for (name, state) in JobState::VARIANTS
                .iter()
                .filter_map(|name| Some((name, name.parse::<JobState>().ok()?)))
            {
                let count = (!state.has_ended())
                    .then(|| states.iter().filter(|&&other| other == state).count() as f64);
                page.set("jobs", "Live jobs.", &[("state", name)], count)?;
            }
            let events = IntCounter::new(
                "berth_events_total",
                "Changes of state, since the cluster began.",
            )?;
            events.inc_by(last_seq);
            page.registry.register(Box::new(events))?;
        }
        TextEncoder::new().encode_to_string(&page.registry.gather())
    };
    let written = tokio::task::spawn_blocking(write)
        .await
        .map_err(|error| Status::internal(error.to_string()))?;
    written.map_err(|error| Status::internal(error.to_string()))
}
