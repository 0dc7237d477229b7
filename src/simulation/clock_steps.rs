//! Time that passes, and a wall clock that jumps.

use std::time::Duration;

use super::{
    bug::Bug,
    workload::{self},
    world::World,
};
use crate::{
    agent::state_machine::StateMachine,
    model::{AgentMessage, Job, Now},
};

impl World {
    pub(super) fn time_passes(&mut self, n: usize) {
        let elapsed = Duration::from_secs(if self.is_healing { 2 } else { self.random.u64(1..6) });
        self.now.wall = self.now.wall.plus(elapsed);
        self.now.monotonic = self.now.monotonic.plus(elapsed);
        let now = self.now.wall;
        self.in_master(|master| {
            master.tick(elapsed);
            master.expire_environments(now);
        });
        self.in_agent(n, StateMachine::on_tick);
        if let Some(link) = self.nodes[n].link {
            self.links[link].to_master.push_back(AgentMessage::Heartbeat);
        }
    }

    /// A few moments pass, and after each the master gets a sample.
    pub(super) fn agent_samples(&mut self, n: usize) {
        for _ in 0..self.random.u32(1..5) {
            let Some(link) = self.nodes[n].link else { return };
            let elapsed = Duration::from_millis(100);
            self.now = Now {
                wall: self.now.wall.plus(elapsed),
                monotonic: self.now.monotonic.plus(elapsed),
            };
            let samples =
                workload::samples(&mut self.random, &self.nodes[n].host.borrow().info.gpus);
            self.links[link].to_master.push_back(AgentMessage::Samples(samples));
            self.deliver_to_master(link);
        }
    }

    /// The wall clock jumps by up to two days, either way. No timer may fire for that. One that the
    /// jump has put off would keep the cluster from coming to rest in `heal`.
    pub(super) fn wall_clock_steps(&mut self, _: usize) {
        const TWO_DAYS_MS: i64 = 2 * 86_400_000;
        // This fires the timers that were due before the jump.
        self.in_master(|master| master.tick(Duration::ZERO));
        let step = self.random.i64(-TWO_DAYS_MS..TWO_DAYS_MS);
        self.now.wall.0 += step;
        if self.bug == Some(Bug::TimersFollowWallClock) {
            self.now.monotonic.0 += step;
        }
        // A `--begin` is a time of day, and rightly follows the wall clock.
        let is_due = |job: &&Job| job.status.begin.is_some_and(|begin| begin <= self.now.wall);
        // So do reservations.
        if self.store.jobs.values().filter(is_due).any(|job| !job.status.state.has_ended())
            || !self.store.reservations.is_empty()
        {
            return;
        }
        let last_event = self.store.head.last_seq;
        self.in_master(|master| master.tick(Duration::ZERO));
        let events = self.store.head.last_seq - last_event;
        assert!(events == 0, "a step of the wall clock has fired a timer: {events} events");
    }
}
