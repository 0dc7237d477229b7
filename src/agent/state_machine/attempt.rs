//! What the state machine knows of one attempt, from its launch until the master has stored its end.

use crate::model::{AttemptReport, Kill, Launch, Reason, TaskState, Update};

pub struct Attempt {
    pub report: AttemptReport,
    pub stage: Stage,
    pub updates: Vec<Update>,
    /// How many of `updates` have been sent in the current session.
    pub sent: usize,
    /// The latest error that the task itself has caused on a GPU.
    pub gpu_note: Option<String>,
    /// Why one of its GPUs is quarantined.
    pub gpu_fault: Option<String>,
}

/// ```text
/// Launching --> Executing --------------------------> TearingDown --> Released
///     |             '--> RecordingLostExecutor ----------^               ^
///     '--> RecordingUnstarted -------------------------------------------'
/// ```
pub enum Stage {
    /// The host is starting its executor.
    Launching {
        /// Kept so that it can wait again if its GPUs turn out to be taken.
        launch: Box<Launch>,
        /// The kills that have arrived meanwhile, oldest first.
        kills: Vec<Kill>,
        /// The time limit in `launch` has been changed meanwhile.
        has_new_time_limit: bool,
    },
    /// It has an executor, which has yet to report the end.
    Executing,
    /// Its executor has died, and the host is storing that.
    RecordingLostExecutor,
    /// It has ended with no executor, and the host is storing that.
    RecordingUnstarted,
    TearingDown,
    /// Its end is on disk, and it has no processes and holds no GPUs.
    Released,
}

impl Attempt {
    pub fn new(report: AttemptReport, stage: Stage) -> Self {
        Self { report, stage, updates: Vec::new(), sent: 0, gpu_note: None, gpu_fault: None }
    }

    /// The update that ends the attempt, if it has come.
    pub fn last_update(&self) -> Option<&Update> {
        self.updates.last().filter(|update| update.state.has_ended())
    }

    pub fn is_released(&self) -> bool {
        matches!(self.stage, Stage::Released)
    }

    /// Adds what only the agent knows. A task often dies of its GPU's fault before the kill reaches
    /// it, and its executor then sees only an exit code.
    pub fn with_gpu_errors(&self, mut update: Update) -> Update {
        let is_failing =
            matches!(update.state, TaskState::Killing | TaskState::Failed | TaskState::Killed);
        if let Some(fault) = &self.gpu_fault
            && is_failing
        {
            update.outcome.reason = Some(Reason::GpuFault);
            update.outcome.message = Some(fault.clone());
            if update.state.has_ended() {
                update.state = TaskState::Failed;
            }
        } else if let Some(note) = &self.gpu_note
            && update.state.has_ended()
        {
            update.outcome.message = Some(match &update.outcome.message {
                Some(message) => format!("{message}; {note}"),
                None => note.clone(),
            });
        }
        update
    }
}
