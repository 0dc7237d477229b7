//! Prints what a job's launches wait for, such as the pull of its image, until its tasks run.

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
    has_image: bool,
    /// The indexes of the tasks in TASK_STARTING and, if they have an image, in TASK_PENDING.
    starting: BTreeSet<u32>,
    pause: Duration,
    due: Instant,
    last_printed: String,
}

impl LaunchProgress {
    /// `image_wait` is as in `Follower`.
    pub fn new(client: Client, job: JobId, image_wait: Option<String>) -> Self {
        Self {
            client,
            job,
            has_image: image_wait.is_some(),
            starting: BTreeSet::new(),
            pause: FIRST_PAUSE,
            due: Instant::now(),
            last_printed: image_wait.unwrap_or_default(),
        }
    }

    pub fn on_task_state(&mut self, index: u32, state: pb::TaskState) {
        if self.starting.is_empty() {
            self.due = Instant::now() + self.pause;
        }
        if state == pb::TaskState::TaskStarting
            || (self.has_image && state == pb::TaskState::TaskPending)
        {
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
        let pb::GetJobResponse { job, tasks, .. } = answer.into_inner();
        let job = job.unwrap_or_default();
        let awaits_image = job.waiting.is_some_and(|why| why.reason() == pb::WaitReason::Image);
        let is_pending = tasks.iter().all(|task| task.state() != pb::TaskState::TaskStarting);
        let of_task = tasks.into_iter().find(is_waiting).map(|task| task.message);
        let news = of_task
            .or(awaits_image.then_some(job.message))
            .filter(|news| *news != self.last_printed);
        // A job may wait in line for days.
        if news.is_some() || (is_pending && !awaits_image) {
            self.pause = LONGEST_PAUSE.min(self.pause * 3 / 2);
        }
        if let Some(news) = news {
            say(format_args!("berth: job {}: {news}", self.job));
            self.last_printed = news;
        }
    }
}
