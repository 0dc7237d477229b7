//! Has agents fetch the images of waiting jobs, so that no GPU is held during a pull.

use super::{Cluster, state::LiveJob};
use crate::{
    model::{FetchId, FetchImage, Image, JobId, MasterMessage, TaskState},
    scheduler::{FetchOrder, ImageNeed},
};

impl LiveJob {
    /// With its login.
    fn image(&self) -> Option<Image> {
        Some(Image { login: self.secrets.login.clone(), ..self.job.spec.task.image.clone()? })
    }

    pub fn image_need(&self) -> Option<ImageNeed> {
        Some(ImageNeed::new(&self.image()?, self.job.user.uid))
    }
}

impl Cluster {
    pub(super) fn send_fetch_orders(&mut self) {
        for order in self.scheduler.images.take_orders() {
            match order {
                FetchOrder::Begin { agent, id, job } => {
                    if let Some(fetch) = self.fetch_for(job, id) {
                        self.send(&agent, MasterMessage::FetchImage(Box::new(fetch)));
                    }
                }
                FetchOrder::Cancel { agent, id } => {
                    self.send(&agent, MasterMessage::CancelFetch(id))
                }
            }
        }
    }

    fn fetch_for(&self, job: JobId, id: FetchId) -> Option<FetchImage> {
        let live = self.jobs.get(&job)?;
        let next_task = live.tasks.iter().find(|task| task.state == TaskState::Pending);
        Some(FetchImage {
            id,
            image: live.image()?,
            user: live.job.user.clone(),
            job,
            attempt: next_task.map_or(1, |task| task.attempt),
            checks_user: self.settings.has_peers,
        })
    }
}
