//! Points `berth show` at the failure to look at first.

use anyhow::Result;

use crate::{
    cli::output::{
        json::{Event, JobDetail, Task},
        print::{headline, print_line},
    },
    model::{TaskState, printable},
};

/// Of each stream. `berth logs` has the rest.
const MAX_LINES_SHOWN: usize = 8;

pub fn has_failed(task: &Task) -> bool {
    is_failure(&task.state)
}

fn is_failure(state: &str) -> bool {
    [TaskState::Failed, TaskState::Gone].iter().any(|failure| failure.to_string() == state)
}

/// The end of the task that failed first, of those that have not run again since.
fn first_failure(detail: &JobDetail) -> Option<&Event> {
    let ends = detail.tasks.iter().filter_map(|task| task.history.last());
    ends.filter(|event| is_failure(&event.state)).min_by_key(|event| event.seq)
}

/// The other tasks of a gang mostly fail or are stopped because of this one.
pub fn first_of_gang(detail: &JobDetail) -> Option<String> {
    let event =
        first_failure(detail).filter(|_| detail.job.gang.is_some() && detail.tasks.len() > 1)?;
    let task = detail.tasks.iter().find(|task| Some(&task.id) == event.task.as_ref())?;
    let id = &task.id;
    let what = headline(event.message.as_deref());
    Some(format!(
        "task {id} on {} failed first: {what}; see `berth logs {id}`",
        task.agent.as_ref()?
    ))
}

pub fn print_last_lines(detail: &JobDetail) -> Result<()> {
    let Some(Event { task: Some(task), last_lines: Some(output), .. }) = first_failure(detail)
    else {
        return Ok(());
    };
    print_line(format_args!("\nlast lines of task {task}:"))?;
    for text in [&output.stdout, &output.stderr] {
        for line in text.lines().skip(text.lines().count().saturating_sub(MAX_LINES_SHOWN)) {
            print_line(format_args!("  {}", printable(&line.replace('\t', "    "))))?;
        }
    }
    Ok(())
}
