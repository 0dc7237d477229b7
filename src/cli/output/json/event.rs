//! An event, as `events --json` and the histories have it.

use super::values::{Time, UNKNOWN, name_of, reason};

use serde::Serialize;

use crate::{
    model::{JobAction, JobState, LastLines, TaskId, TaskState},
    rpc::{non_empty, pb},
};

#[derive(Serialize)]
pub struct Event {
    pub seq: u64,
    pub time: Time,
    pub job: u64,
    pub task: Option<String>,
    pub attempt: Option<u32>,
    pub state: String,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_lines: Option<LastLines>,
}

impl From<&pb::Event> for Event {
    fn from(event: &pb::Event) -> Self {
        let (task, attempt, state) = match event.change {
            Some(pb::event::Change::JobState(state)) => (None, None, name_of::<JobState>(state)),
            Some(pb::event::Change::Task(pb::TaskChange { index, attempt, state, .. })) => {
                let task = TaskId { job: event.job, index };
                (Some(task.to_string()), Some(attempt), name_of::<TaskState>(state))
            }
            Some(pb::event::Change::Action(action)) => (None, None, name_of::<JobAction>(action)),
            None => (None, None, UNKNOWN.to_owned()),
        };
        let time = Time::new(event.time_ms);
        let message = non_empty(event.message.clone());
        Self {
            seq: event.seq,
            time,
            job: event.job,
            task,
            attempt,
            state,
            reason: reason(event.reason),
            message,
            by: non_empty(event.by.clone()),
            last_lines: event
                .last_lines
                .clone()
                .map(|pb::LastLines { stdout, stderr }| LastLines { stdout, stderr }),
        }
    }
}
