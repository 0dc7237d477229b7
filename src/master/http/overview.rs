//! The front web page: GPUs by host, queues, and jobs.

use maud::{Markup, html};
use strum::VariantArray;
use tonic::Status;

use super::layout::{self, amounts, table, text};
use crate::{
    master::{
        access::Caller,
        engine::Core,
        services::{
            Master,
            job_views::{self, LiveStatus},
            views,
        },
    },
    model::{GPUS, Job, Scalar},
    rpc::pb,
};

const LIVE_JOBS_SHOWN: usize = 200;
const ENDED_JOBS_SHOWN: u32 = 20;

struct Host {
    agent: pb::Agent,
    /// For each of its GPUs, the recent samples of utilization, oldest first.
    recent: Vec<Vec<Option<u32>>>,
}

/// What the page shows of the cluster's live state.
struct Snapshot {
    hosts: Vec<Host>,
    queues: Vec<pb::Queue>,
    jobs: Vec<pb::Job>,
    /// How many there are, of which `jobs` has the first.
    live_jobs: usize,
}

/// How a GPU is drawn. Its name in lower case is its class in `page.css`.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum GpuClass {
    Free,
    Granted,
    Idle,
    Busy,
    Quarantined,
}

pub async fn render(master: &Master) -> Result<String, Status> {
    let take_snapshot = |Core { cluster, .. }: &mut Core| {
        let hosts = cluster.agents().map(|agent| {
            let recent = |gpu: &crate::model::Gpu| {
                agent.observed.recent.get(&gpu.uuid).into_iter().flatten().copied().collect()
            };
            let recent = agent.record.info.gpus.iter().map(recent).collect();
            Host { agent: views::agent(cluster, agent), recent }
        });
        let jobs: Vec<&Job> = cluster.live_jobs().take(LIVE_JOBS_SHOWN).collect();
        let live = LiveStatus::of(cluster, &jobs.iter().map(|job| job.id).collect());
        let jobs = jobs
            .into_iter()
            .map(|job| job_views::job(job, live.get(&job.id), None, &Caller::ANONYMOUS));
        let queues = cluster.queue_use().map(views::queue);
        Ok(Snapshot {
            hosts: hosts.collect(),
            queues: queues.collect(),
            jobs: jobs.collect(),
            live_jobs: cluster.live_jobs().len(),
        })
    };
    let snapshot = master.engine.call(take_snapshot).await?;
    let ended = master.read(|store| store.last_ended(ENDED_JOBS_SHOWN)).await?;
    let ended: Vec<pb::Job> =
        ended.into_iter().map(|job| job_views::job(&job, None, None, &Caller::ANONYMOUS)).collect();
    // The page of a large fleet takes long enough to write that it would delay other connections.
    let page = tokio::task::spawn_blocking(move || page(snapshot, &ended));
    page.await.map_err(|error| Status::internal(error.to_string()))
}

fn page(Snapshot { hosts, queues, jobs, live_jobs }: Snapshot, ended: &[pb::Job]) -> String {
    let gpus = || hosts.iter().flat_map(|host| &host.agent.gpus);
    let count = |class: GpuClass| gpus().filter(|gpu| class_of(gpu) == class).count();
    let content = html! {
        nav {
            a href="#gpus" { b { (gpus().count()) } " GPUs on " (hosts.len()) @if hosts.len() == 1 { " host" } @else { " hosts" } }
            @for &class in GpuClass::VARIANTS {
                span class={ "key " (class) } { b { (count(class)) } " " @if class == GpuClass::Idle { "granted and " } (class) }
            }
            a href="#queues" { "Queues" }
            a href="#jobs" { b { (live_jobs) } " live jobs" }
        }
        h2 #gpus { "GPUs" @if gpus().any(|usage| usage.gpu.as_ref().is_some_and(|gpu| gpu.simulated)) { " (simulated)" } }
        @if hosts.is_empty() { p { "No agent is registered." } }
        div .hosts .many[hosts.len() > 12] { @for host in &hosts { (host_section(host)) } }
        h2 #queues { "Queues" }
        (table(&["Queue", "GPUs used of guaranteed", "Guaranteed", "Max", "Used", "Pending"], html! { @for queue in &queues { (queue_row(queue)) } }))
        h2 #jobs { "Live jobs" @if live_jobs > jobs.len() { " (the first " (jobs.len()) ")" } }
        (layout::job_rows(&jobs))
        h2 { "Lately ended" }
        (layout::job_rows(ended))
    };
    layout::page("Berth", content)
}

fn class_of(usage: &pb::GpuUse) -> GpuClass {
    match usage.state() {
        pb::GpuState::Granted if usage.idle => GpuClass::Idle,
        pb::GpuState::Granted => GpuClass::Granted,
        pb::GpuState::Busy => GpuClass::Busy,
        pb::GpuState::Quarantined => GpuClass::Quarantined,
        pb::GpuState::Free | pb::GpuState::Unspecified => GpuClass::Free,
    }
}

fn host_section(Host { agent, recent }: &Host) -> Markup {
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
            div .gpus { @for (usage, recent) in agent.gpus.iter().zip(recent) { (gpu_tile(usage, recent)) } }
        }
    }
}

fn gpu_tile(usage: &pb::GpuUse, recent: &[Option<u32>]) -> Markup {
    let class = class_of(usage);
    let gpu = usage.gpu.clone().unwrap_or_default();
    // An SVG path with a vertical bar for each known sample, the newest on the right.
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
                @match usage.task.filter(|_| class != GpuClass::Quarantined) {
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

fn queue_row(queue: &pb::Queue) -> Markup {
    let limits = |all: &std::collections::BTreeMap<String, u64>| {
        let each = all.iter().map(|(name, n)| {
            format!("{name}:{}", Scalar::from_thousandths(*n).unwrap_or(Scalar::MAX))
        });
        each.collect::<Vec<_>>().join(";")
    };
    let used = amounts(&queue.used).get(GPUS);
    let guaranteed = amounts(&queue.guaranteed).get(GPUS);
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
