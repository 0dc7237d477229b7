//! The table of tasks in `berth show`.

use anyhow::Result;

use super::failures::has_failed;
use crate::{
    cli::output::{
        json::{self, JobDetail},
        print::{cell, headline, print_line, print_sparse_table},
    },
    model::units::format_duration,
    rpc::decode_duration,
};

const MAX_TASKS_SHOWN: usize = 12;
const MAX_ITEM_CHARS: usize = 40;

/// Of many tasks, it shows those that need attention: the failed ones, and then the running ones.
pub fn print(detail: &JobDetail, shows_all: bool) -> Result<()> {
    let mut tasks: Vec<&json::Task> = detail.tasks.iter().collect();
    if !shows_all && tasks.len() > MAX_TASKS_SHOWN {
        tasks.sort_by_key(|task| (!has_failed(task), task.address.is_none()));
        tasks.truncate(MAX_TASKS_SHOWN);
    }
    let left_out = detail.tasks.len() - tasks.len();
    let header = [
        "TASK",
        "ATTEMPT",
        "AGENT",
        "STATE",
        "EXIT",
        "CPU",
        "PEAK MEM",
        "GPU USE",
        "PEAK GPU MEM",
        "GPUS",
        "ADDRESS",
        "PORTS",
        "INDEX",
        "ITEM",
        "MESSAGE",
    ];
    print_sparse_table(header, &["ADDRESS", "PORTS", "INDEX", "ITEM"], tasks.into_iter().map(row))?;
    if left_out > 0 {
        print_line(format_args!("... and {left_out} more tasks, which --all lists"))?;
    }
    Ok(())
}

fn row(task: &json::Task) -> [String; 15] {
    let signal = task.signal.map(|signal| format!("signal {signal}"));
    [
        task.id.clone(),
        task.attempt.to_string(),
        cell(task.agent.as_ref()),
        task.state.clone(),
        signal.unwrap_or_else(|| cell(task.exit_code)),
        cell(
            task.usage
                .cpu_seconds
                .map(|seconds| format_duration(decode_duration((seconds * 1000.0) as u64))),
        ),
        cell(task.usage.peak_memory_mib.map(|mib| format!("{mib}M"))),
        cell(task.usage.mean_gpu_utilization.map(|percent| format!("{percent}%"))),
        cell(task.usage.peak_gpu_memory_mib.map(|mib| format!("{mib}M"))),
        // Enough of the end of each UUID to find it in `berth gpus`.
        task.gpus
            .iter()
            .map(|uuid| uuid.rsplit('-').next().unwrap_or(uuid))
            .collect::<Vec<_>>()
            .join(","),
        cell(task.address.as_ref()),
        task.ports.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
        cell(Some(task.index).filter(|index| !task.id.ends_with(&format!(".{index}")))),
        task.item.iter().flat_map(|item| item.chars()).take(MAX_ITEM_CHARS).collect(),
        headline(task.message.as_deref()),
    ]
}
