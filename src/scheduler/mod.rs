//! Decides which task runs on which agent, and which tasks are evicted to make room.
//! `docs/scheduling.md` states the rules.
//!
//! The scheduler does no I/O, reads no clock and uses no hash map, so the same input always gives
//! the same decisions. The master tells it of each change (`updates.rs`), and then asks for a
//! scheduling pass (`pass.rs`). Each change keeps the indexes up to date, so a decision costs about
//! the same however many tasks wait and however many agents there are.
//!
//! | Word | Meaning |
//! |---|---|
//! | node | An agent, as the scheduler sees it. An *open* node takes new tasks. |
//! | placement | The tasks of a job that start in one step: one task, or a whole gang. |
//! | shape | What decides whether a placement fits: its resources, time limit and so on. |
//! | quota | A queue's `max`, or its `max_per_user` for one user. |
//! | preemptor | A job that evicts other tasks, its *victims*, to make room for itself. |
//! | implied, excess | The CPUs and memory that go with a guarantee of GPUs, and the use beyond that. |
//! | stranded | Said of a free GPU that tasks cannot use, because its agent lacks something else. |
//! | stopping | Said of a task that has been told to stop, and has not ended yet. |
//! | promise | Room that stopping tasks will free, and that is kept for one preemptor. |
//! | projected | As it will be once stopping tasks have ended and promised tasks have started. |
//! | backfill hold | Room that is kept for a waiting job, so that later jobs cannot delay it. |
//! | fetch | The pull of a waiting job's image, on an agent where that job is to start. |
//! | reservation | Room that an operator has set aside for a time. |

mod backfill;
mod dominant_share;
mod estimate;
mod explain;
mod extension;
mod fetching;
mod forecast;
mod gpu_usage;
mod guarantees;
mod history;
mod image_need;
mod images;
mod job;
mod nodes;
mod offer;
mod order;
mod pass;
mod placement;
mod preemption;
mod queue_tree;
mod request_mix;
mod reservations;
mod snapshot;
mod state;
mod updates;
mod user_queue;
mod victims;

pub use self::{
    estimate::{Deferred, Estimates, Estimator, Lifetime},
    extension::Delay,
    history::Standing,
    image_need::ImageNeed,
    images::FetchOrder,
    job::{JobRequest, Placed, Shape},
    nodes::AgentOffer,
    pass::Decision,
    queue_tree::QueueUse,
    state::{Reserved, Scheduler},
};

#[cfg(test)]
mod tests;
