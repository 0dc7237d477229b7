//! The HTML that the web pages share. Maud escapes all text that is put into them.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, html};

use crate::{
    model::{JobState, Quantities, Time, printable},
    rpc::{WireEnum, pb},
};

pub fn page(title: &str, content: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script src="page.js" defer {}
            }
            body {
                header { h1 { a href="." { "Berth" } } span #stale hidden { "The master does not answer; this is out of date." } }
                main { (content) }
            }
        }
    };
    page.into_string()
}

pub fn table(header: &[&str], rows: Markup) -> Markup {
    html! { div .scroll { table { thead { tr { @for name in header { th { (name) } } } } tbody { (rows) } } } }
}

/// The first line of a user's or a peer's text. Control characters, and those that change the
/// direction of writing, are escaped as they are for a terminal.
pub fn text(text: &str) -> String {
    printable(text.lines().next().unwrap_or_default()).into_owned()
}

/// A label for a job's or a task's state, from its number on the wire.
pub fn state<T: WireEnum + ToString>(number: i32) -> Markup {
    let name = T::from_wire(number).map(|state| state.to_string()).unwrap_or_default();
    html! { span class={ "state " (name.trim_start_matches("TASK_").to_lowercase()) } { (name) } }
}

pub fn time(millis: i64) -> String {
    jiff::Timestamp::from_millisecond(millis)
        .unwrap_or_default()
        .strftime("%Y-%m-%d %H:%M:%S UTC")
        .to_string()
}

pub fn amounts(wire: &BTreeMap<String, u64>) -> Quantities {
    wire.try_into().unwrap_or_default()
}

pub fn job_rows(jobs: &[pb::Job]) -> Markup {
    let ran_for = |job: &pb::Job| {
        let span = job.ended_ms.map_or_else(Time::now, Time).since(Time(job.started_ms?));
        Some(crate::model::units::format_duration(std::time::Duration::from_secs(span.as_secs())))
    };
    let rows = html! {
        @for job in jobs {
            tr {
                td { a href={ "job-" (job.id) } { (job.id) } }
                td { (text(&job.name)) }
                td { (text(&job.user)) }
                td { (job.queue) }
                td { (state::<JobState>(job.state)) }
                td { (job.task_count) " × " (amounts(&job.resources)) }
                td { (ran_for(job).unwrap_or_default()) }
                td .message { (text(&job.message)) }
            }
        }
    };
    table(&["Job", "Name", "User", "Queue", "State", "Tasks", "Time", "Message"], rows)
}
