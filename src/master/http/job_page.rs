//! The web page of one job: its tasks, what they use, and its history.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use tonic::Status;

use super::{
    job_list,
    layout::{self, state, table, text},
    query::{PAGE_SIZE, Query},
};
use crate::{
    master::{
        access::Caller,
        services::{Master, job_views},
    },
    model::{JobAction, JobId, JobState, Subject, TaskState, units::format_duration},
    rpc::{WireEnum, decode_duration, pb},
};

const EVENTS_SHOWN: u32 = 500;

/// By a task's index and an attempt's number: the state in which that ended, and the message.
type Ends = BTreeMap<(u32, u32), (i32, String)>;

pub async fn render(master: &Master, id: JobId, query: &Query) -> Result<String, Status> {
    let pb::GetJobResponse { job, mut tasks, .. } =
        master.describe_job(id, &Caller::ANONYMOUS).await?;
    tasks.sort_by_key(|task| {
        (
            !matches!(task.state(), pb::TaskState::TaskFailed | pb::TaskState::TaskGone),
            task.attempt <= 1,
        )
    });
    let shown = || tasks.iter().skip(query.skipped(tasks.len())).take(PAGE_SIZE);
    let restarted = shown().filter(|task| task.attempt > 1).filter_map(|task| Some(task.id?.index));
    let ends = attempt_ends(master, id, restarted.collect()).await?;
    let events = master.read(move |store| store.last_events(id, EVENTS_SHOWN)).await?;
    let content = html! {
        h2 { "Job " (id) }
        (job_list::rows("job", job.as_slice()))
        h2 #tasks { "Tasks" @if tasks.len() > 1 { ", failures first" } }
        (table(
            "task-table",
            &["Task", "Attempt", "Agent", "State", "CPU time", "Peak memory", "GPU use", "Peak GPU memory", "Message"],
            html! { @for task in shown() { (task_rows(task, &ends)) } },
        ))
        (query.pager(tasks.len(), "tasks"))
        h2 { "History" @if events.len() == EVENTS_SHOWN as usize { " (the last " (EVENTS_SHOWN) ")" } }
        (table("history", &["Time", "Of", "State", "Message"], html! { @for event in &events { (event_row(&job_views::event(event, &Caller::ANONYMOUS))) } }))
    };
    Ok(layout::page(&format!("Job {id} - Berth"), content))
}

/// Only a job's events say how an earlier attempt has ended.
async fn attempt_ends(master: &Master, job: JobId, indexes: BTreeSet<u32>) -> Result<Ends, Status> {
    let mut ends = Ends::new();
    let mut after = (!indexes.is_empty()).then_some(0);
    while let Some(seq) = after {
        let page = master.read(move |store| store.events_after(seq, Some(job))).await?;
        after = page.events.last().filter(|_| !page.is_last).map(|event| event.seq);
        for event in &page.events {
            if let Subject::Task { index, attempt, state, .. } = event.subject
                && state.has_ended()
                && indexes.contains(&index)
            {
                ends.insert(
                    (index, attempt),
                    (state.to_wire(), job_views::event(event, &Caller::ANONYMOUS).message),
                );
            }
        }
    }
    Ok(ends)
}

/// One for each attempt, the latest first.
fn task_rows(task: &pb::Task, ends: &Ends) -> Markup {
    let id = task.id.unwrap_or_default();
    let row = |number: u32| {
        let attempt = task.attempts.iter().find(|attempt| attempt.number == number);
        let usage = attempt.and_then(|attempt| attempt.usage).unwrap_or_default();
        let (task_state, message) = match number == task.attempt {
            true => (task.state, task.message.clone()),
            false => ends.get(&(id.index, number)).cloned().unwrap_or_default(),
        };
        html! {
            tr id={ "task-" (id.index) "-" (number) } .earlier[number < task.attempt] {
                td { (id.job) "." (id.index) }
                td { (number) }
                td { @if let Some(attempt) = attempt { (attempt.agent) } }
                td { (state::<TaskState>(task_state)) }
                td { @if let Some(ms) = usage.cpu_ms { (format_duration(decode_duration(ms))) } }
                td { @if let Some(bytes) = usage.peak_memory_bytes { (bytes >> 20) " MiB" } }
                td { @if let Some(percent) = usage.mean_gpu_utilization { (percent) "%" } }
                td { @if let Some(mib) = usage.peak_gpu_memory_mib { (mib) " MiB" } }
                td .message { (text(&message)) }
            }
        }
    };
    html! { @for number in (1..=task.attempt).rev() { (row(number)) } }
}

fn event_row(event: &pb::Event) -> Markup {
    html! {
        tr {
            td { (layout::time(event.time_ms)) }
            @match event.change {
                Some(pb::event::Change::Task(change)) => {
                    td { (event.job) "." (change.index) }
                    td { (state::<TaskState>(change.state)) }
                },
                Some(pb::event::Change::JobState(number)) => { td { (event.job) } td { (state::<JobState>(number)) } },
                Some(pb::event::Change::Action(number)) => { td { (event.job) } td { (state::<JobAction>(number)) } },
                None => { td {} td {} },
            }
            td .message { (text(&event.message)) @if !event.by.is_empty() { " " small { "by " (text(&event.by)) } } }
        }
    }
}
