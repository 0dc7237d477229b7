//! Streams events: first from the store, then as they are committed, with no gap and no repeat.

use tokio::sync::broadcast::error::RecvError;
use tonic::Status;

use super::{Master, Sender, job_views};
use crate::{
    master::access::Caller,
    model::{Event, JobId, Subject},
    rpc::pb,
};

pub async fn watch(
    master: &Master,
    caller: &Caller,
    request: pb::WatchEventsRequest,
    client: &Sender<pb::Event>,
) -> Result<(), Status> {
    // Subscribing comes before the first read, so that no event can fall between the two.
    let mut committed = master.engine.subscribe();
    let mut follow = request.follow;
    if let Some(job) = request.job {
        follow &= !master.job(job).await?.status.state.has_ended();
    }
    let mut feed = Feed { caller, client, job: request.job, after: request.after, is_over: false };
    feed.catch_up(master).await?;
    while follow && !feed.is_over {
        tokio::select! {
            batch = committed.recv() => match batch {
                Ok(events) => feed.send(&events).await,
                Err(RecvError::Lagged(_)) => feed.catch_up(master).await?,
                Err(RecvError::Closed) => return Err(Status::unavailable("the master is stopping")),
            },
            () = client.closed() => break,
        }
    }
    Ok(())
}

struct Feed<'a> {
    caller: &'a Caller,
    client: &'a Sender<pb::Event>,
    job: Option<JobId>,
    after: Option<u64>,
    is_over: bool,
}

impl Feed<'_> {
    async fn catch_up(&mut self, master: &Master) -> Result<(), Status> {
        let mut is_first_page = true;
        while !self.is_over {
            let after = self.after;
            let job = self.job;
            let page =
                master.read(move |store| store.events_after(after.unwrap_or(0), job)).await?;
            match after {
                // A job's events expire together, so one that exists has them all.
                Some(after) if is_first_page && job.is_none() && after < page.expired => {
                    return Err(Status::out_of_range(format!(
                        "some events after {after} have expired\n  help: the history is whole after {}",
                        page.expired
                    )));
                }
                Some(after) if after > page.last_seq => {
                    return Err(Status::out_of_range(format!(
                        "there is no event {after}: the last is {}",
                        page.last_seq
                    )));
                }
                _ => self.send(&page.events).await,
            }
            if page.is_last {
                self.after = Some(page.last_seq);
                break;
            }
            is_first_page = false;
        }
        Ok(())
    }

    async fn send(&mut self, events: &[Event]) {
        for event in events {
            if self.after >= Some(event.seq) || self.job.is_some_and(|job| job != event.job) {
                continue;
            }
            self.after = Some(event.seq);
            let ends_job = matches!(event.subject, Subject::Job(state) if state.has_ended());
            let has_left =
                self.client.send(Ok(job_views::event(event, self.caller))).await.is_err();
            self.is_over |= has_left || (ends_job && self.job.is_some());
        }
    }
}
