//! The master's state as clients see it, less what the caller may not.

use crate::{
    master::{
        access::Caller,
        cluster::{Agent, Cluster, Holder},
    },
    model::{
        Event, Gpu, Job, Limits, Outcome, PartialSpec, Reason, Subject, Task, TaskId, TaskSample,
        TaskState, Time, Waiting, units::format_duration, wire::encode_duration,
    },
    rpc::{WireEnum, decode_duration, encode_quantities, pb, resource_list},
    scheduler::QueueUse,
};

/// A failed launch's message quotes the command or its paths, so others are not shown it.
fn message(outcome: &Outcome, shows_details: bool) -> String {
    match outcome.reason {
        Some(Reason::LaunchFailed) if !shows_details => "the launch failed".to_owned(),
        _ => outcome.message.clone().unwrap_or_default(),
    }
}

fn reason(outcome: &Outcome) -> i32 {
    outcome.reason.map_or(0, Reason::to_wire)
}

pub fn waiting(waiting: &Waiting) -> Option<pb::Waiting> {
    let resource = waiting.lacking_resource().unwrap_or_default().to_owned();
    Some(pb::Waiting { reason: waiting.reason()?.to_wire(), resource })
}

pub fn job(job: &Job, waiting: Option<&Waiting>, caller: &Caller) -> pb::Job {
    let Job { spec, status, .. } = job;
    let shows_details = caller.may_see_details_of(job.user.uid);
    let waiting = waiting.filter(|_| !status.state.has_ended());
    let knows_grace = job.partial_spec != Some(PartialSpec::SummaryWithoutLimits);
    let mut view = pb::Job {
        id: job.id,
        name: spec.name.clone(),
        user: job.user.name.clone(),
        queue: spec.queue.clone(),
        state: status.state.to_wire(),
        submitted_ms: status.submitted.0,
        started_ms: status.started.map(|time| time.0),
        ended_ms: status.ended.map(|time| time.0),
        reason: reason(&status.outcome),
        waiting: waiting.and_then(self::waiting),
        message: waiting
            .map_or_else(|| message(&status.outcome, shows_details), Waiting::to_string),
        task_count: spec.task_count,
        resources: encode_quantities(&spec.task.resources),
        time_limit_ms: spec.task.time_limit.map(encode_duration),
        grace_ms: knows_grace.then(|| encode_duration(spec.task.grace)),
        placement: Some(spec.placement.clone().into()),
        ..pb::Job::default()
    };
    if shows_details {
        view.command = spec.task.command.iter().map(|argument| argument.0.clone()).collect();
        view.workdir = spec.task.workdir.0.clone();
        view.image = spec.task.image.as_ref().map(|i| i.source.to_string()).unwrap_or_default();
    }
    view
}

pub fn task(
    job: &Job,
    task: Task,
    live: Option<TaskSample>,
    waiting: Option<&Waiting>,
    shows_details: bool,
) -> pb::Task {
    let note = waiting.and_then(Waiting::task_message).filter(|_| task.state == TaskState::Pending);
    let ended = task
        .current_attempt()
        .filter(|attempt| attempt.ended.is_some())
        .map(|attempt| TaskSample { usage: attempt.usage, ..TaskSample::default() });
    let sample = ended.or(live);
    let note = note.or(sample.as_ref().and_then(|sample| sample.note.clone()));
    pb::Task {
        sample: sample.map(Into::into),
        id: Some(task.id.into()),
        attempt: task.attempt,
        ports: task
            .current_attempt()
            .iter()
            .flat_map(|attempt| job.ports_of(attempt))
            .map(|&p| p.into())
            .collect(),
        agent: task.current_attempt().map(|attempt| attempt.agent.clone()).unwrap_or_default(),
        state: task.state.to_wire(),
        reason: reason(&task.outcome),
        message: note.unwrap_or_else(|| message(&task.outcome, shows_details)),
        exit_code: task.outcome.exit_code,
        signal: task.outcome.signal,
        gpus: task.gpus,
    }
}

pub fn event(event: &Event, caller: &Caller) -> pb::Event {
    let change = match event.subject {
        Subject::Job(state) => pb::event::Change::JobState(state.to_wire()),
        Subject::Task { index, attempt, state, task_ended } => {
            pb::event::Change::Task(pb::TaskChange {
                index,
                attempt,
                state: state.to_wire(),
                attempt_ended: state.has_ended(),
                task_ended,
            })
        }
    };
    pb::Event {
        seq: event.seq,
        time_ms: event.time.0,
        job: event.job,
        change: Some(change),
        reason: reason(&event.outcome),
        message: message(&event.outcome, caller.may_see_details_of(event.owner)),
        exit_code: event.outcome.exit_code,
        signal: event.outcome.signal,
    }
}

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
    let problems = agent.host_problem.iter().chain(&info.gpu_problem);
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
        live_tasks: agent.attempts.len() as u32,
        gpus: info.gpus.iter().map(|gpu| gpu_use(cluster, agent, gpu)).collect(),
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
    let idle_for = sample.idle_ms.map(|ms| decode_duration(ms - ms % 1000));
    let idle_for =
        idle_for.filter(|idle| !holders.is_empty() && *idle >= cluster.settings.idle_after);
    let state = match withheld {
        Some(withheld) if withheld.is_quarantined => pb::GpuState::Quarantined,
        _ if !holders.is_empty() => pb::GpuState::Granted,
        Some(_) => pb::GpuState::Busy,
        None => pb::GpuState::Free,
    };
    let messages = [
        (!is_connected && holders.is_empty()).then(|| "its agent is away".to_owned()),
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
