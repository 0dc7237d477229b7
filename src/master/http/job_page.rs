//! The web page of one job: its tasks, what they use, and its history.

use maud::{Markup, html};
use tonic::Status;

use super::layout::{self, state, table, text};
use crate::{
    master::{
        access::Caller,
        services::{Master, job_views},
    },
    model::{JobAction, JobId, JobState, TaskState, units::format_duration},
    rpc::{decode_duration, pb},
};

const TASKS_SHOWN: usize = 200;
const EVENTS_SHOWN: u32 = 500;

pub async fn render(master: &Master, id: JobId) -> Result<String, Status> {
    let pb::GetJobResponse { job, tasks, .. } = master.describe_job(id, &Caller::ANONYMOUS).await?;
    let events = master.read(move |store| store.last_events(id, EVENTS_SHOWN)).await?;
    let content = html! {
        h2 { "Job " (id) }
        (layout::job_rows(job.as_slice()))
        h2 { "Tasks" @if tasks.len() > TASKS_SHOWN { " (the first " (TASKS_SHOWN) ")" } }
        (table(
            &["Task", "Attempt", "Agent", "State", "CPU time", "Peak memory", "GPU use", "Peak GPU memory", "Message"],
            html! { @for task in tasks.iter().take(TASKS_SHOWN) { (task_row(task)) } },
        ))
        h2 { "History" @if events.len() == EVENTS_SHOWN as usize { " (the last " (EVENTS_SHOWN) ")" } }
        (table(&["Time", "Of", "State", "Message"], html! { @for event in &events { (event_row(&job_views::event(event, &Caller::ANONYMOUS))) } }))
    };
    Ok(layout::page(&format!("Job {id} - Berth"), content))
}

fn task_row(task: &pb::Task) -> Markup {
    let id = task.id.unwrap_or_default();
    let usage = task.sample.as_ref().and_then(|sample| sample.usage).unwrap_or_default();
    html! {
        tr {
            td { (id.job) "." (id.index) }
            td { (task.attempt) }
            td { (task.agent) }
            td { (state::<TaskState>(task.state)) }
            td { @if let Some(ms) = usage.cpu_ms { (format_duration(decode_duration(ms))) } }
            td { @if let Some(bytes) = usage.peak_memory_bytes { (bytes >> 20) " MiB" } }
            td { @if let Some(percent) = usage.mean_gpu_utilization { (percent) "%" } }
            td { @if let Some(mib) = usage.peak_gpu_memory_mib { (mib) " MiB" } }
            td .message { (text(&task.message)) }
        }
    }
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
            td .message { (text(&event.message)) }
        }
    }
}
