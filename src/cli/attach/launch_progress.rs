//! Prints what a job's launches wait for, such as the pull of its image, while any task is starting.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{Instant, sleep_until, timeout};

use crate::{
    cli::{client::Client, output::print::say},
    model::JobId,
    rpc::pb,
};

/// Each pause after a line is longer, so that a long pull does not fill the screen.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

pub struct LaunchProgress {
    client: Client,
    job: JobId,
    /// The indexes of the tasks in TASK_STARTING.
    starting: BTreeSet<u32>,
    pause: Duration,
    due: Instant,
    last_printed: String,
}

impl LaunchProgress {
    pub fn new(client: Client, job: JobId) -> Self {
        Self {
            client,
            job,
            starting: BTreeSet::new(),
            pause: FIRST_PAUSE,
            due: Instant::now(),
            last_printed: String::new(),
        }
    }

    pub fn on_task_state(&mut self, index: u32, is_starting: bool) {
        if self.starting.is_empty() {
            self.due = Instant::now() + self.pause;
        }
        if is_starting {
            self.starting.insert(index);
        } else {
            self.starting.remove(&index);
        }
    }

    /// Asks the master once, when that is due, and prints any news. Safe to cancel.
    pub async fn poll_and_print(&mut self) {
        if self.starting.is_empty() {
            return std::future::pending().await;
        }
        sleep_until(self.due).await;
        self.due = Instant::now() + self.pause;
        let asked =
            timeout(LONGEST_PAUSE, self.client.get_job(pb::GetJobRequest { job: self.job }));
        let Ok(Ok(answer)) = asked.await else { return };
        let is_waiting = |task: &pb::Task| {
            task.state() == pb::TaskState::TaskStarting && !task.message.is_empty()
        };
        if let Some(task) = answer.into_inner().tasks.into_iter().find(is_waiting)
            && task.message != self.last_printed
        {
            say(format_args!("berth: job {}: {}", self.job, task.message));
            self.last_printed = task.message;
            self.pause = LONGEST_PAUSE.min(self.pause * 3 / 2);
        }
    }
}
