//! What is valid in a queue file, and is surely a mistake beside the users and the agents that there are.

use std::collections::BTreeSet;

use super::{CPUS, GPUS, MEM, Quantities, Queues, Resources, Scalar, units::format_amount};

impl Queues {
    /// `agents` are their names and offers. With none, there is nothing to compare.
    pub fn warnings<'a>(
        &self,
        agents: impl Iterator<Item = (&'a str, &'a Resources)>,
    ) -> Vec<String> {
        let mut fleet = Quantities::default();
        let mut unknown_roles = BTreeSet::new();
        let people = self
            .0
            .iter()
            .flat_map(|queue| queue.members.iter().chain([&queue.admins, &queue.denied]));
        let mut warnings: Vec<String> =
            people.flat_map(|members| members.unknown.clone()).collect();
        for (agent, offer) in agents {
            fleet.add(&offer.total());
            let roles =
                offer.scalars().map(|(_, role, _)| role).chain(offer.ports().map(|(role, _)| role));
            for queue in roles.filter_map(|role| role.queue()) {
                if self.find(queue).is_none() && unknown_roles.insert(queue.to_owned()) {
                    warnings.push(format!(
                        "agent {agent} sets resources aside for {queue}, which is no queue"
                    ));
                }
            }
        }
        if fleet == Quantities::default() {
            return warnings;
        }
        for queue in &self.0 {
            let limits = [&queue.guaranteed, &queue.max].into_iter().chain(&queue.max_per_user);
            let named =
                limits.flat_map(|limits| limits.iter()).chain(queue.rules.default_per_gpu.iter());
            for name in named.map(|(name, _)| name).collect::<BTreeSet<_>>() {
                if fleet.get(name) == Scalar::ZERO && ![CPUS, GPUS, MEM].contains(&name) {
                    let help = if ["jobs", "tasks"].contains(&name) {
                        "; max_tasks_per_user limits tasks"
                    } else {
                        ""
                    };
                    warnings.push(format!(
                        "queue {} names the resource {name}, which no agent has{help}",
                        queue.name
                    ));
                }
            }
        }
        for (name, amount) in
            self.guaranteed_within(0).iter().filter(|&(name, amount)| amount > fleet.get(name))
        {
            let (amount, all) = (format_amount(name, amount), fleet.get(name));
            warnings.push(format!("the guarantees come to {amount}, and the agents have {all}"));
        }
        warnings
    }

    /// A queue's own guarantee counts in place of its children's sum.
    fn guaranteed_within(&self, index: usize) -> Quantities {
        let mut sum = Quantities::default();
        for child in (index..self.0.len()).filter(|&child| self.0[child].parent == Some(index)) {
            sum.add(&self.guaranteed_within(child));
        }
        self.0[index].guaranteed.iter().for_each(|(name, amount)| sum.set(name, amount));
        sum
    }
}
