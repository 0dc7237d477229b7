//! Queues, agents and credentials as clients see them.

use std::time::Duration;

use crate::{
    master::cluster::{Agent, Cluster, Holder},
    model::{Gpu, Limits, TaskId, Time, units::format_duration},
    rpc::{encode_quantities, pb, resource_list},
    scheduler::QueueUse,
};

pub fn queue(QueueUse { queue, takes_jobs, is_removed, used, pending }: QueueUse<'_>) -> pb::Queue {
    let limits = |limits: &Limits| {
        limits.iter().map(|(name, n)| (name.to_owned(), n.thousandths())).collect()
    };
    pb::Queue {
        name: queue.name.clone(),
        guaranteed: limits(&queue.guaranteed),
        max: limits(&queue.max),
        used: encode_quantities(used),
        pending: encode_quantities(&pending),
        weight: queue.weight.thousandths(),
        takes_jobs,
        removed: is_removed,
        max_time_ms: queue.rules.max_time.map(|time| time.as_millis() as u64),
        ..Default::default()
    }
}

pub fn grants(cluster: &Cluster) -> Vec<pb::Grant> {
    let credentials = cluster.credentials();
    let now = Time::now();
    let tokens =
        credentials.tokens.iter().filter(|(_, token)| token.uses_left > 0 && token.expires > now);
    let tokens = tokens.map(|(id, token)| pb::Grant {
        id: id.clone(),
        is_token: true,
        user: token.user.as_ref().map(|user| user.name.clone()).unwrap_or_default(),
        agent: String::new(),
        created_ms: token.created.0,
        expires_ms: Some(token.expires.0),
    });
    let in_force = credentials
        .certificates
        .iter()
        .filter(|(_, found)| !cluster.is_removed(&found.holder) && !found.has_expired(now));
    let certificates = in_force.map(|(id, found)| {
        let grant = pb::Grant {
            id: id.clone(),
            created_ms: found.created.0,
            expires_ms: found.expires.map(|time| time.0),
            ..Default::default()
        };
        match &found.holder {
            Holder::User(user) => pb::Grant { user: user.name.clone(), ..grant },
            Holder::Agent { name, .. } => pb::Grant { agent: name.clone(), ..grant },
        }
    });
    let mut grants: Vec<pb::Grant> = tokens.chain(certificates).collect();
    grants.sort_by_key(|grant| grant.created_ms);
    grants
}

pub fn agent(cluster: &Cluster, agent: &Agent) -> pb::Agent {
    let info = &agent.record.info;
    let state = match (agent.record.unreachable, agent.record.draining) {
        (true, _) => pb::AgentState::Unreachable,
        (false, true) => pb::AgentState::Draining,
        (false, false) => pb::AgentState::Active,
    };
    let maintenance =
        cluster.maintenance_of(&info.name).map(|name| format!("it is in the maintenance {name}"));
    let problems = agent
        .host_problem
        .iter()
        .chain(&maintenance)
        .chain(&agent.record.drain_reason)
        .chain(&info.gpu_problem);
    pb::Agent {
        name: info.name.clone(),
        state: state.into(),
        connected: agent.session.is_some(),
        version: info.version.clone(),
        device_control: info.device_control.clone(),
        resources: resource_list(&info.resources),
        used: encode_quantities(&agent.used),
        message: problems.map(String::as_str).collect::<Vec<_>>().join("\n"),
        has_host_fault: agent.host_problem.is_some(),
        gpu_problem: info.gpu_problem.clone().unwrap_or_default(),
        features: info.capabilities.features.iter().cloned().collect(),
        drain_reason: agent.record.drain_reason.clone().unwrap_or_default(),
        live_tasks: agent.attempts.len() as u32,
        gpus: info.gpus.iter().map(|gpu| gpu_use(cluster, agent, gpu)).collect(),
    }
}

/// Why none of the agent's GPUs can be granted.
fn why_closed(cluster: &Cluster, agent: &Agent) -> Option<String> {
    if agent.session.is_none() {
        Some("its agent is away".to_owned())
    } else if agent.host_problem.is_some() {
        Some("its host has a fault".to_owned())
    } else if agent.record.draining {
        let reason = agent.record.drain_reason.as_ref().map(|reason| format!(": {reason}"));
        Some(format!("its agent is draining{}", reason.unwrap_or_default()))
    } else {
        let name = cluster.maintenance_of(&agent.record.info.name)?;
        Some(format!("its host is in the maintenance {name}"))
    }
}

fn gpu_use(cluster: &Cluster, agent: &Agent, gpu: &Gpu) -> pb::GpuUse {
    let mut holders: Vec<TaskId> = cluster.holders_of(agent, &gpu.uuid).collect();
    holders.sort_unstable();
    let is_connected = agent.session.is_some();
    let withheld = agent.busy_gpus.get(&gpu.uuid);
    let sample = agent
        .observed
        .latest
        .gpus
        .get(&gpu.uuid)
        .filter(|_| is_connected)
        .cloned()
        .unwrap_or_default();
    let idle_for =
        holders.iter().map(|&task| cluster.idle_time_of_gpu(task, &gpu.uuid)).min().flatten();
    let is_idle = |idle: &Duration| {
        sample.utilization.is_some() && !idle.is_zero() && *idle >= cluster.settings.idle_after
    };
    let idle_for = idle_for.filter(is_idle).map(|idle| Duration::from_secs(idle.as_secs()));
    let closure = why_closed(cluster, agent).filter(|_| holders.is_empty());
    let state = match withheld {
        Some(withheld) if withheld.is_quarantined => pb::GpuState::Quarantined,
        _ if !holders.is_empty() => pb::GpuState::Granted,
        None if closure.is_none() => pb::GpuState::Free,
        _ => pb::GpuState::Busy,
    };
    let messages = [
        closure,
        withheld.map(|withheld| withheld.why.clone()),
        idle_for.map(|idle| format!("idle for {}", format_duration(idle))),
        sample.note,
    ];
    let job = holders.first().and_then(|task| cluster.job(task.job));
    pb::GpuUse {
        gpu: Some(gpu.clone().into()),
        state: state.into(),
        task: holders.first().copied().map(Into::into),
        tasks: holders.into_iter().map(Into::into).collect(),
        user: job.map(|job| job.user.name.clone()).unwrap_or_default(),
        message: messages.into_iter().flatten().collect::<Vec<_>>().join("; "),
        utilization: sample.utilization,
        memory_used_mib: sample.memory_used_mib,
        idle: idle_for.is_some(),
    }
}
