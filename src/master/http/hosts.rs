//! The front page's tiles: each host's GPUs, who holds them, and how busy they have been.

use maud::{Markup, html};

use super::layout::text;
use crate::{
    master::{cluster::Cluster, services::views},
    model::Gpu,
    rpc::pb,
};

pub struct Host {
    pub agent: pb::Agent,
    /// For each of its GPUs, the recent samples of utilization, oldest first.
    recent: Vec<Vec<Option<u32>>>,
}

/// How a GPU is drawn. Its name in lower case is its class in `page.css`.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum GpuClass {
    Free,
    Granted,
    Idle,
    /// `BUSY` in `berth gpus`.
    Unavailable,
    Quarantined,
}

pub fn of(cluster: &Cluster) -> Vec<Host> {
    let hosts = cluster.agents().map(|agent| {
        let recent = |gpu: &Gpu| {
            agent.observed.recent.get(&gpu.uuid).into_iter().flatten().copied().collect()
        };
        Host {
            agent: views::agent(cluster, agent),
            recent: agent.record.info.gpus.iter().map(recent).collect(),
        }
    });
    hosts.collect()
}

pub fn class_of(usage: &pb::GpuUse) -> GpuClass {
    match usage.state() {
        pb::GpuState::Granted if usage.idle => GpuClass::Idle,
        pb::GpuState::Granted => GpuClass::Granted,
        pb::GpuState::Busy => GpuClass::Unavailable,
        pb::GpuState::Quarantined => GpuClass::Quarantined,
        pb::GpuState::Free | pb::GpuState::Unspecified => GpuClass::Free,
    }
}

pub fn section(Host { agent, recent }: &Host) -> Markup {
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
        section id={ "host-" (agent.name) } .host .away[!agent.connected] {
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
    let memory =
        usage.memory_used_mib.zip(gpu.memory_mib).map(|(used, all)| format!("{used}/{all} MiB"));
    html! {
        div class={ "gpu " (class) } title=(text(&gpu.uuid)) {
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
            div .detail { (memory.unwrap_or_default()) }
            @if !usage.message.is_empty() { div .detail .note { (text(&usage.message)) } }
        }
    }
}
