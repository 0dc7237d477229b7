//! The front page: GPUs by host, queues, and jobs.

use maud::{Markup, html};
use tonic::Status;

use super::{
    VISITOR,
    layout::{self, amounts, table, text},
};
use crate::{
    master::{
        engine::Core,
        services::{Master, views},
    },
    model::{GPUS, Job, Scalar},
    rpc::pb,
};

const LIVE_JOBS_SHOWN: usize = 200;
const ENDED_JOBS_SHOWN: u32 = 20;

/// An agent, with the recent utilization of each of its GPUs.
type Host = (pb::Agent, Vec<Vec<Option<u32>>>);

pub async fn render(master: &Master) -> Result<String, Status> {
    let look = |Core { cluster, .. }: &mut Core| {
        let hosts = cluster.agents().map(|agent| {
            let recent = |gpu: &crate::model::Gpu| {
                agent.observed.recent.get(&gpu.uuid).into_iter().flatten().copied().collect()
            };
            (views::agent(cluster, agent), agent.record.info.gpus.iter().map(recent).collect())
        });
        let jobs: Vec<&Job> = cluster.live_jobs().take(LIVE_JOBS_SHOWN).collect();
        let waits = cluster.explain(&jobs.iter().map(|job| job.id).collect());
        let jobs = jobs.into_iter().map(|job| views::job(job, waits.get(&job.id), &VISITOR));
        let queues = cluster.queue_use().map(views::queue);
        Ok((
            hosts.collect::<Vec<Host>>(),
            queues.collect::<Vec<_>>(),
            jobs.collect::<Vec<_>>(),
            cluster.live_jobs().len(),
        ))
    };
    let (hosts, queues, jobs, live_jobs) = master.engine.call(look).await?;
    let ended = master.read(|store| store.last_ended(ENDED_JOBS_SHOWN)).await?;
    let ended: Vec<pb::Job> =
        ended.into_iter().map(|job| views::job(&job, None, &VISITOR)).collect();
    let gpus = || hosts.iter().flat_map(|(agent, _)| &agent.gpus);
    let count = |class: &str| gpus().filter(|gpu| class_of(gpu) == class).count();
    let content = html! {
        nav {
            a href="#gpus" { b { (gpus().count()) } " GPUs on " (hosts.len()) @if hosts.len() == 1 { " host" } @else { " hosts" } }
            @for class in ["free", "granted", "idle", "busy", "quarantined"] {
                span class={ "key " (class) } { b { (count(class)) } " " (if class == "idle" { "granted and idle" } else { class }) }
            }
            a href="#queues" { "Queues" }
            a href="#jobs" { b { (live_jobs) } " live jobs" }
        }
        h2 #gpus { "GPUs" @if gpus().any(|usage| usage.gpu.as_ref().is_some_and(|gpu| gpu.simulated)) { " (simulated)" } }
        @if hosts.is_empty() { p { "No agent is registered." } }
        div .hosts .many[hosts.len() > 12] { @for (agent, recent) in &hosts { (host(agent, recent)) } }
        h2 #queues { "Queues" }
        (table(&["Queue", "GPUs used of guaranteed", "Guaranteed", "Max", "Used", "Pending"], html! { @for one in &queues { (queue(one)) } }))
        h2 #jobs { "Live jobs" @if live_jobs > jobs.len() { " (the first " (jobs.len()) ")" } }
        (layout::job_rows(&jobs))
        h2 { "Lately ended" }
        (layout::job_rows(&ended))
    };
    Ok(layout::page("Berth", content))
}

fn class_of(usage: &pb::GpuUse) -> &'static str {
    match usage.state() {
        pb::GpuState::Granted if usage.idle => "idle",
        pb::GpuState::Granted => "granted",
        pb::GpuState::Busy => "busy",
        pb::GpuState::Quarantined => "quarantined",
        pb::GpuState::Free | pb::GpuState::Unspecified => "free",
    }
}

fn host(agent: &pb::Agent, recent: &[Vec<Option<u32>>]) -> Markup {
    let mut models: Vec<&str> =
        agent.gpus.iter().filter_map(|usage| Some(&*usage.gpu.as_ref()?.model)).collect();
    models.dedup();
    let state = match agent.state() {
        pb::AgentState::Unreachable => "unreachable",
        pb::AgentState::Draining => "draining",
        _ if !agent.connected => "disconnected",
        _ => "",
    };
    html! {
        section .host .away[!agent.connected] {
            h3 { (agent.name) " " span .warning { (state) } " " small { (text(&models.join(", "))) } }
            @if !agent.message.is_empty() { p .warning { (text(&agent.message)) } }
            div .gpus { @for (usage, recent) in agent.gpus.iter().zip(recent) { (gpu(usage, recent)) } }
        }
    }
}

fn gpu(usage: &pb::GpuUse, recent: &[Option<u32>]) -> Markup {
    let (class, gpu) = (class_of(usage), usage.gpu.clone().unwrap_or_default());
    let known =
        recent.iter().rev().enumerate().filter_map(|(age, percent)| Some((age, (*percent)?)));
    let bars: String =
        known.map(|(age, percent)| format!("M{} 100v-{percent}", 35 - age.min(35))).collect();
    let memory = usage
        .memory_used_mib
        .zip(gpu.memory_mib)
        .map(|(used, all)| format!("{} of {} GiB", used >> 10, all.div_ceil(1024)));
    html! {
        div class={ "gpu " (class) } title={ (text(&gpu.uuid)) " " (text(&usage.message)) } {
            svg viewBox="-0.5 0 36 100" preserveAspectRatio="none" aria-hidden="true" { path d=(bars) {} }
            div .line {
                b { (gpu.index) " " (text(&gpu.mig_profile)) }
                span { @if let Some(percent) = usage.utilization { (percent) "%" } }
            }
            div .who {
                @match usage.task.filter(|_| class != "quarantined") {
                    Some(task) => a href={ "job-" (task.job) } {
                        (text(&usage.user)) " " (task.job) "." (task.index)
                        @if usage.tasks.len() > 1 { " +" (usage.tasks.len() - 1) }
                    },
                    None => (class),
                }
            }
            div .detail { @if usage.message.is_empty() { (memory.unwrap_or_default()) } @else { (text(&usage.message)) } }
        }
    }
}

fn queue(queue: &pb::Queue) -> Markup {
    let limits = |all: &std::collections::BTreeMap<String, u64>| {
        let each = all.iter().map(|(name, n)| {
            format!("{name}:{}", Scalar::from_thousandths(*n).unwrap_or(Scalar::MAX))
        });
        each.collect::<Vec<_>>().join(";")
    };
    let (used, guaranteed) = (amounts(&queue.used).get(GPUS), amounts(&queue.guaranteed).get(GPUS));
    html! {
        tr {
            td { (queue.name) @if queue.removed { " (removed)" } }
            td {
                @if guaranteed > Scalar::ZERO {
                    progress value=(used) max=(guaranteed) {} " " (used) " of " (guaranteed)
                    @if used > guaranteed { span .warning { " borrowing" } }
                } @else { (used) }
            }
            td { (limits(&queue.guaranteed)) }
            td { (limits(&queue.max)) }
            td { (amounts(&queue.used)) }
            td { (amounts(&queue.pending)) }
        }
    }
}
