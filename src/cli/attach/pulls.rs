//! Tells how the pull of a job's image is going.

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

pub struct Pulls {
    client: Client,
    job: JobId,
    starting: BTreeSet<u32>,
    pause: Duration,
    due: Instant,
    told: String,
}

impl Pulls {
    pub fn new(client: Client, job: JobId) -> Self {
        Self {
            client,
            job,
            starting: BTreeSet::new(),
            pause: FIRST_PAUSE,
            due: Instant::now(),
            told: String::new(),
        }
    }

    pub fn follow(&mut self, index: u32, is_starting: bool) {
        if self.starting.is_empty() {
            self.due = Instant::now() + self.pause;
        }
        _ = if is_starting { self.starting.insert(index) } else { self.starting.remove(&index) };
    }

    /// Looks once, when that is due. Safe to cancel.
    pub async fn show(&mut self) {
        if self.starting.is_empty() {
            return std::future::pending().await;
        }
        sleep_until(self.due).await;
        self.due = Instant::now() + self.pause;
        let asked =
            timeout(LONGEST_PAUSE, self.client.get_job(pb::GetJobRequest { job: self.job }));
        let Ok(Ok(answer)) = asked.await else { return };
        let mut starting = answer
            .into_inner()
            .tasks
            .into_iter()
            .filter(|task| task.state() == pb::TaskState::TaskStarting);
        if let Some(task) =
            starting.find(|task| !task.message.is_empty()).filter(|task| task.message != self.told)
        {
            say(format_args!("berth: job {}: {}", self.job, task.message));
            (self.told, self.pause) = (task.message, LONGEST_PAUSE.min(self.pause * 3 / 2));
        }
    }
}
