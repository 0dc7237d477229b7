//! The front web page: GPUs by host, queues, reservations, the last week, and jobs.

use maud::{Markup, html};
use strum::VariantArray;
use tonic::Status;

use super::{
    hosts::{self, GpuClass, Host},
    job_list,
    layout::{self, amounts, table, text},
    query::{PAGE_SIZE, Query},
    week_chart,
};
use crate::{
    master::{
        access::Caller,
        engine::Core,
        services::{
            Master,
            job_views::{self, LiveStatus},
            reservations, usage, views,
        },
    },
    model::{GPUS, Job, Scalar, natural_order},
    rpc::pb,
};

const ENDED_JOBS_SEARCHED: u32 = 200;
const ENDED_JOBS_SHOWN: usize = 20;
/// With more hosts than this, their tiles are smaller.
const FEW_HOSTS: usize = 12;

/// What the page shows of the cluster's live state.
struct Snapshot {
    hosts: Vec<Host>,
    queues: Vec<pb::Queue>,
    reservations: Vec<pb::Reservation>,
    live_jobs: usize,
    /// How many of those the query matches.
    found_jobs: usize,
}

pub async fn render(master: &Master, query: Query) -> Result<String, Status> {
    let wanted = query.clone();
    let take_snapshot = move |Core { cluster, .. }: &mut Core| {
        let found: Vec<&Job> = cluster.live_jobs().filter(|job| wanted.matches(job)).collect();
        let shown = found.iter().rev().skip(wanted.skipped(found.len())).take(PAGE_SIZE);
        let jobs: Vec<Job> = shown.map(|&job| job.clone()).collect();
        let statuses = LiveStatus::of(cluster, &jobs.iter().map(|job| job.id).collect());
        let snapshot = Snapshot {
            hosts: hosts::of(cluster),
            queues: cluster.queue_use().map(views::queue).collect(),
            reservations: reservations::list(cluster),
            live_jobs: cluster.live_jobs().len(),
            found_jobs: found.len(),
        };
        Ok((snapshot, jobs, statuses))
    };
    let (snapshot, jobs, statuses) = master.engine.call(take_snapshot).await?;
    let forecast = master.forecast_for(statuses.values()).await;
    let view = |job: &Job| {
        job_views::job(job, statuses.get(&job.id), forecast.as_deref(), &Caller::ANONYMOUS)
    };
    let live: Vec<pb::Job> = jobs.iter().map(view).collect();
    let ended = master.read(|store| store.last_ended(ENDED_JOBS_SEARCHED)).await?;
    let ended: Vec<pb::Job> =
        ended.iter().filter(|job| query.matches(job)).take(ENDED_JOBS_SHOWN).map(view).collect();
    let week = week_chart::render(&usage::totals(master, week_chart::request()).await?);
    // The page of a large fleet takes long enough to write that it would delay other connections.
    let page = tokio::task::spawn_blocking(move || page(snapshot, &query, week, &live, &ended));
    page.await.map_err(|error| Status::internal(error.to_string()))
}

fn page(
    snapshot: Snapshot,
    query: &Query,
    week: Markup,
    live: &[pb::Job],
    ended: &[pb::Job],
) -> String {
    let Snapshot { mut hosts, queues, reservations, live_jobs, found_jobs } = snapshot;
    hosts.sort_by_cached_key(|host| natural_order(&host.agent.name));
    let gpus = || hosts.iter().flat_map(|host| &host.agent.gpus);
    let count = |class: GpuClass| gpus().filter(|gpu| hosts::class_of(gpu) == class).count();
    let has_guarantees = queues.iter().any(|queue| queue.guaranteed.contains_key(GPUS));
    let content = html! {
        nav #summary {
            a href="#gpus" { b { (gpus().count()) } " GPUs on " (hosts.len()) @if hosts.len() == 1 { " host" } @else { " hosts" } }
            @for &class in GpuClass::VARIANTS {
                span class={ "key " (class) } { b { (count(class)) } " " @if class == GpuClass::Idle { "granted and " } (class) }
            }
            a href="#queues" { "Queues" }
            a href="#jobs" { b { (live_jobs) } " live jobs" }
        }
        h2 #gpus { "GPUs" @if gpus().any(|usage| usage.gpu.as_ref().is_some_and(|gpu| gpu.simulated)) { " (simulated)" } }
        @if hosts.is_empty() { p #no-hosts { "No agent is registered." } }
        div #hosts .many[hosts.len() > FEW_HOSTS] { @for host in &hosts { (hosts::section(host)) } }
        @if !reservations.is_empty() {
            h2 #reservations { "Reservations" }
            (table("reserved", &["Name", "From", "Until", "GPUs", "For", "Hosts"], html! { @for one in &reservations { (reservation_row(one)) } }))
        }
        h2 #queues { "Queues" }
        (table("queue-table", &["Queue", "GPUs used of guaranteed", "Guaranteed", "Max", "Used", "Pending"], html! { @for queue in &queues { (queue_row(queue, has_guarantees)) } }))
        h2 #week { "GPU-hours in the last seven days" }
        (week)
        h2 #jobs { "Live jobs, newest first" @if found_jobs < live_jobs { " (" (found_jobs) " of " (live_jobs) " match)" } }
        (job_list::search_form(query))
        (job_list::rows("live", live))
        (query.pager(found_jobs, "jobs"))
        h2 #lately { "Lately ended" }
        (job_list::rows("ended", ended))
    };
    layout::page("Berth", content)
}

fn reservation_row(reservation: &pb::Reservation) -> Markup {
    let holders = [&reservation.users[..], &reservation.queues].concat().join(", ");
    html! {
        tr {
            td { (reservation.name) }
            td { (layout::time(reservation.from_ms)) }
            td { (layout::time(reservation.until_ms)) }
            td { (reservation.gpus) }
            td { @if holders.is_empty() { "maintenance" } @else { (text(&holders)) } }
            td .message { (reservation.agents.join(", ")) }
        }
    }
}

/// Where no queue has a guarantee, there is nobody to borrow from.
fn queue_row(queue: &pb::Queue, has_guarantees: bool) -> Markup {
    let limits = |all: &std::collections::BTreeMap<String, u64>| {
        let each = all.iter().map(|(name, n)| {
            format!("{name}:{}", Scalar::from_thousandths(*n).unwrap_or(Scalar::MAX))
        });
        each.collect::<Vec<_>>().join(";")
    };
    let used = amounts(&queue.used).get(GPUS);
    let guaranteed = amounts(&queue.guaranteed).get(GPUS);
    let is_borrowing =
        has_guarantees && used > guaranteed && (queue.takes_jobs || guaranteed > Scalar::ZERO);
    html! {
        tr {
            td { (queue.name) @if queue.removed { " (removed)" } }
            td {
                @if guaranteed > Scalar::ZERO {
                    progress value=(used) max=(guaranteed) {} " " (used) " of " (guaranteed)
                } @else { (used) }
                @if is_borrowing { span .warning { " borrowing" } }
            }
            td { (limits(&queue.guaranteed)) }
            td { (limits(&queue.max)) }
            td { (amounts(&queue.used)) }
            td { (amounts(&queue.pending)) }
        }
    }
}
