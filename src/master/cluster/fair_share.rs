//! Works past use out from the ledger, for fair share.

use std::{collections::BTreeMap, time::Duration};

use super::Cluster;
use crate::{
    model::{
        CPUS, GPUS, Quantities, Scalar, Time,
        ledger::{Charge, Day},
    },
    scheduler::Standing,
};

const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// Use that is this many half-lives old has faded to a thousandth, and is left out.
const HALF_LIVES_COUNTED: u32 = 10;

/// By queue and user: how long ago each charge was made.
type History = BTreeMap<(String, String), Vec<(Duration, Charge)>>;

pub struct UserStanding {
    pub queue: String,
    pub user: String,
    /// In hours.
    pub past: Quantities,
    pub standing: Standing,
}

impl Cluster {
    pub(super) fn refresh_past_use_if_due(&mut self) {
        if self.now.monotonic < self.fair_share_due {
            return;
        }
        self.fair_share_due = self.now.monotonic.plus(REFRESH_INTERVAL);
        self.scheduler.clear_past_use(self.now.monotonic);
        for ((queue, user), charges) in self.history() {
            self.scheduler.add_past_use(&queue, self.uids.get(&user).copied(), |half_life| {
                faded(&charges, half_life)
            });
        }
    }

    /// Of each user who has a live job or past use, in each queue that takes jobs.
    pub fn standings(&self) -> Vec<UserStanding> {
        let mut history = self.history();
        for job in self.live_jobs() {
            history.entry((job.spec.queue.clone(), job.user.name.clone())).or_default();
        }
        let queues = &self.settings.queues;
        let standing = |((queue, user), charges): ((String, String), Vec<_>)| {
            let index = queues.find(&queue).filter(|&index| queues.is_leaf(index))?;
            let past = faded(&charges, queues.0[index].rules.usage_half_life);
            let standing = self.scheduler.standing(&queue, self.uids.get(&user).copied(), &past);
            Some(UserStanding { queue, user, past, standing })
        };
        history.into_iter().filter_map(standing).collect()
    }

    /// The ledger has whole days, so each day's use counts as of its middle.
    fn history(&self) -> History {
        let longest = self.settings.queues.0.iter().map(|queue| queue.rules.usage_half_life).max();
        let now = self.record_time;
        let since = Day::of(now.minus(longest.unwrap_or_default() * HALF_LIVES_COUNTED)).start();
        let mut history = History::new();
        for (key, charge) in self.usage_since(since).charges {
            let middle = Time(key.day.start().0.midpoint(key.day.end().min(now).0));
            history.entry((key.queue, key.user)).or_default().push((now.since(middle), charge));
        }
        history
    }
}

/// In hours, rounded down to a tenth, so that a few seconds do not decide the order.
fn faded(charges: &[(Duration, Charge)], half_life: Duration) -> Quantities {
    if half_life.is_zero() {
        return Quantities::default();
    }
    let hours = |seconds: fn(&Charge) -> f64| {
        let weighted = |(age, charge): &(Duration, Charge)| {
            seconds(charge) * 0.5f64.powf(age.div_duration_f64(half_life))
        };
        let tenths = (charges.iter().map(weighted).sum::<f64>() / 360.0) as u64;
        Scalar::from_thousandths(tenths.saturating_mul(100)).unwrap_or(Scalar::MAX)
    };
    [(GPUS, hours(|charge| charge.granted_seconds)), (CPUS, hours(|charge| charge.cpu_seconds))]
        .into_iter()
        .collect()
}
