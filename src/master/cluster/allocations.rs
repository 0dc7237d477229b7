//! `--allocate`: a gang in which task 0 runs the command, and the others only hold their room.

use super::{Cluster, state::LiveJob};
use crate::model::{JobId, JobState, Outcome, Reason, TaskId, TaskState};

impl LiveJob {
    /// Task 0 is launched last, so that its steps find every task running.
    pub(super) fn awaits_idle_tasks(&self, index: u32) -> bool {
        let mut idle = self.tasks.iter().skip(1);
        self.job.spec.allocates
            && index == 0
            && idle.any(|task| task.last_reachable != TaskState::Running)
    }
}

impl Cluster {
    /// Call this when the task has reached TASK_RUNNING.
    pub(super) fn launch_command_if_ready(&mut self, id: TaskId) {
        let first = TaskId { index: 0, ..id };
        if self.job(id.job).is_some_and(|job| job.spec.is_idle(id.index))
            && self
                .task(first)
                .is_some_and(|task| task.state == TaskState::Staging && task.kill.is_none())
        {
            self.send_launch(first);
        }
    }

    /// Call this as task 0 finishes. Even a preemption that is under way starts nothing again.
    pub(super) fn end_allocation(&mut self, id: JobId) {
        let Some(status) = self.status_mut(id).filter(|status| status.state == JobState::Running)
        else {
            return;
        };
        status.is_completing = true;
        status.restart = None;
        let why = Outcome::because(Reason::AllocationEnded, "task 0 has finished");
        for task in self.tasks_where(id, |task| task.id.index > 0) {
            self.kill_task(task, None, &why);
        }
    }
}
