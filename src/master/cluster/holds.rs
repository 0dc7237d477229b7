//! `berth hold` and `--begin`: a job's tasks are kept from the scheduler, and so hold no room.

use super::{ChangeError, Cluster};
use crate::model::{Hold, Job, JobAction, JobId, Time, User};

impl Cluster {
    /// Its running tasks go on.
    pub fn hold(&mut self, id: JobId, caller: &User) -> Result<(), ChangeError> {
        let job = self.changeable_job(id)?;
        let hold = Some(standing_of(caller, job));
        if hold > job.status.hold {
            self.set_hold(id, hold);
            self.record_action(id, JobAction::Held, "held", caller);
            self.withdraw_pending(id);
        }
        Ok(())
    }

    pub fn release_hold(&mut self, id: JobId, caller: &User) -> Result<(), ChangeError> {
        let job = self.changeable_job(id)?;
        match job.status.hold {
            Some(hold) if caller.uid != 0 && hold > standing_of(caller, job) => {
                return Err(ChangeError::HeldByAdmin(id));
            }
            Some(_) => {
                self.set_hold(id, None);
                self.record_action(id, JobAction::Released, "released", caller);
                self.enqueue_pending(id);
            }
            None => {}
        }
        Ok(())
    }

    fn set_hold(&mut self, id: JobId, hold: Option<Hold>) {
        if let Some(status) = self.status_mut(id) {
            status.hold = hold;
        }
    }

    /// A time that has come lets the job begin now.
    pub(super) fn set_begin(&mut self, id: JobId, begin: Time) {
        let begin = Some(begin).filter(|&begin| begin > self.now.wall);
        let Some(status) = self.status_mut(id) else { return };
        if let Some(earlier) = std::mem::replace(&mut status.begin, begin) {
            self.begin_times.remove(&(earlier, id));
        }
        match begin {
            Some(begin) => {
                self.begin_times.insert((begin, id));
                self.withdraw_pending(id);
            }
            None => self.enqueue_pending(id),
        }
    }

    pub(super) fn begin_due_jobs(&mut self) {
        let now = self.now.wall;
        let due = self.begin_times.iter().take_while(|(begin, _)| *begin <= now);
        for (begin, id) in due.copied().collect::<Vec<_>>() {
            self.set_begin(id, begin);
        }
    }
}

/// `caller` is the job's owner, an admin of it, or root.
fn standing_of(caller: &User, job: &Job) -> Hold {
    match caller.uid {
        uid if uid == job.user.uid => Hold::Owner,
        0 => Hold::Root,
        _ => Hold::Admin,
    }
}
