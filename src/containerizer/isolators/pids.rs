//! A limit on processes and threads, so that a fork bomb stays one task's problem.

use super::{Host, Request};
use crate::containerizer::{
    Plan,
    cgroup::{Controller, Setting},
};

/// The limit on all tasks together, which leaves the host able to fork.
pub fn shared_limit(host: &Host) -> Setting {
    Setting::new(Controller::Pids, "pids.max", host.kernel_max_processes / 4 * 3)
}

pub fn isolate(host: &Host, _: &Request<'_>, plan: &mut Plan) {
    plan.settings.push(Setting::new(Controller::Pids, "pids.max", host.task_max_processes));
}
