//! A limit on processes and threads, so that a fork bomb stays one task's problem.

use super::{Host, Request};
use crate::containerizer::{
    Plan,
    cgroup::{Controller, Setting},
};

pub fn isolate(host: &Host, _: &Request<'_>, plan: &mut Plan) {
    plan.settings.push(Setting::new(Controller::Pids, "pids.max", host.max_processes));
}
