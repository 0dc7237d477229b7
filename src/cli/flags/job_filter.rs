//! The flags with which `berth ps` and `berth kill` choose jobs.

use anyhow::{Context, Result};
use strum::VariantNames;
use tokio_stream::{Stream, StreamExt};

use crate::{
    cli::{
        client::{Client, answer, failure},
        master_revision,
    },
    model::{JobState, full_queue_name},
    rpc::{WireEnum, pb},
};

#[derive(clap::Args)]
#[group(id = "filter")]
pub struct JobFilter {
    /// Only your own jobs
    #[arg(long, conflicts_with = "user")]
    me: bool,
    /// Only this user's
    #[arg(long, value_name = "U")]
    pub user: Option<String>,
    /// Only those with this name
    #[arg(long, value_name = "N")]
    name: Option<String>,
    /// Only those in this queue, or beneath it
    #[arg(long, value_name = "Q")]
    queue: Option<String>,
    /// Only those in this state
    #[arg(long, value_name = "S", value_parser = job_state)]
    pub state: Option<JobState>,
}

impl JobFilter {
    /// The jobs that pass both `request` and this filter, in the order of their ids.
    pub async fn list(
        &self,
        client: &mut Client,
        request: pb::ListJobsRequest,
    ) -> Result<Vec<pb::Job>> {
        self.stream(client, request).await?.collect().await
    }

    /// The same, as they arrive.
    pub async fn stream(
        &self,
        client: &mut Client,
        request: pb::ListJobsRequest,
    ) -> Result<impl Stream<Item = Result<pb::Job>> + use<'_>> {
        let user = match self.me {
            true => master_revision::require_current(client, "--me").await?,
            false => self.user.clone().unwrap_or_default(),
        };
        let request =
            pb::ListJobsRequest { user, state: self.state.map_or(0, JobState::to_wire), ..request };
        let with_dot = |queue: &str| format!("{}.", full_queue_name(queue).to_ascii_lowercase());
        let queue = self.queue.as_deref().map(with_dot);
        let passes = move |job: &pb::Job| {
            self.name.as_ref().is_none_or(|name| job.name == *name)
                && queue.as_ref().is_none_or(|queue| with_dot(&job.queue).starts_with(queue))
        };
        let jobs = answer(client.list_jobs(request).await)?.map(|job| job.map_err(failure));
        Ok(jobs.filter(move |job| job.as_ref().map_or(true, &passes)))
    }
}

fn job_state(text: &str) -> Result<JobState> {
    text.parse().ok().with_context(|| format!("expected one of {}", JobState::VARIANTS.join(", ")))
}
