//! The tables of jobs, and the form that searches them.

use std::time::Duration;

use maud::{Markup, html};
use strum::VariantNames;

use super::{
    layout::{amounts, state, table, text},
    query::Query,
};
use crate::{
    model::{JobState, Time, units::format_duration},
    rpc::{decode_duration, pb},
};

pub fn search_form(query: &Query) -> Markup {
    html! {
        form #search action=".#jobs" {
            input type="search" name="q" value=(query.q) placeholder="Name or id" aria-label="Name or id";
            input type="search" name="user" value=(query.user) placeholder="User" aria-label="User";
            input type="search" name="queue" value=(query.queue) placeholder="Queue" aria-label="Queue";
            select name="state" aria-label="State" {
                option value="" { "Any state" }
                @for name in JobState::VARIANTS { option selected[name.eq_ignore_ascii_case(&query.state)] { (name) } }
            }
            button { "Search" }
        }
    }
}

pub fn rows(id: &str, jobs: &[pb::Job]) -> Markup {
    let ran_for = |job: &pb::Job| {
        Some(seconds(job.ended_ms.map_or_else(Time::now, Time).since(Time(job.started_ms?))))
    };
    let rows = html! {
        @for job in jobs {
            tr id={ (id) "-" (job.id) } {
                td { a href={ "job-" (job.id) } { (job.id) } }
                td title=(text(&job.name)) { (text(&job.name)) }
                td { (text(&job.user)) }
                td { (job.queue) }
                td { (state::<JobState>(job.state)) }
                td { (job.task_count) " × " (amounts(&job.resources)) }
                td { (ran_for(job).or_else(|| start(job.waiting.as_ref()?)).unwrap_or_default()) }
                td .message {
                    @if let Some(ms) = job.idle_ms { span .warning { "GPUs idle for " (seconds(decode_duration(ms))) } " " }
                    (text(&job.message))
                    @if let Some(waiting) = job.waiting.as_ref().filter(|waiting| !waiting.no_estimate.is_empty()) {
                        " " small { "No estimate: " (text(&waiting.no_estimate)) }
                    }
                }
            }
        }
    };
    table(id, &["Job", "Name", "User", "Queue", "State", "Tasks", "Time", "Message"], rows)
}

fn seconds(duration: Duration) -> String {
    format_duration(Duration::from_secs(duration.as_secs()))
}

/// It is given as a wait, which reads the same in every time zone.
fn start(waiting: &pb::Waiting) -> Option<String> {
    let wait = waiting.expected_start_ms.map(|start| {
        let minutes = Time(start).since(Time::now()).as_secs().div_ceil(60).max(1);
        format!("starts in about {}", format_duration(Duration::from_mins(minutes)))
    });
    let place = waiting.position.map(|position| format!("no. {position} in line"));
    wait.into_iter().chain(place).reduce(|wait, place| format!("{wait}, {place}"))
}
