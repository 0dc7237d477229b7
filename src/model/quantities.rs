//! Amounts of several scalar resources: what a task asks for, or an agent has in use.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::Scalar;

pub const CPUS: &str = "cpus";
pub const GPUS: &str = "gpus";
/// Memory, counted in MiB.
pub const MEM: &str = "mem";
pub const PORTS: &str = "ports";

/// A resource of which each task takes one, to limit the tasks on an agent. No agent can offer it.
pub const TASK_SLOTS: &str = "task slots";

/// The usual resources are kept in an array, so that the scheduler's many sums do not allocate.
const COMMON: [&str; 5] = [CPUS, GPUS, MEM, PORTS, TASK_SLOTS];

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, Scalar>", into = "BTreeMap<String, Scalar>")]
pub struct Quantities {
    common: [Scalar; COMMON.len()],
    /// Holds no zeros, so that equal amounts compare equal.
    others: BTreeMap<String, Scalar>,
}

impl From<BTreeMap<String, Scalar>> for Quantities {
    fn from(amounts: BTreeMap<String, Scalar>) -> Self {
        amounts.iter().map(|(name, amount)| (name.as_str(), *amount)).collect()
    }
}

impl From<Quantities> for BTreeMap<String, Scalar> {
    fn from(amounts: Quantities) -> Self {
        amounts.iter().map(|(name, amount)| (name.to_owned(), amount)).collect()
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot take {wanted} {name} from {present}")]
pub struct Underflow {
    pub name: String,
    pub wanted: Scalar,
    pub present: Scalar,
}

impl Quantities {
    pub fn get(&self, name: &str) -> Scalar {
        match COMMON.iter().position(|common| *common == name) {
            Some(index) => self.common[index],
            None => self.others.get(name).copied().unwrap_or_default(),
        }
    }

    pub fn set(&mut self, name: &str, amount: Scalar) {
        match COMMON.iter().position(|common| *common == name) {
            Some(index) => self.common[index] = amount,
            None if amount == Scalar::ZERO => _ = self.others.remove(name),
            None => _ = self.others.insert(name.to_owned(), amount),
        }
    }

    /// Each resource whose amount is not zero.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Scalar)> {
        let common =
            COMMON.into_iter().zip(self.common).filter(|(_, amount)| *amount > Scalar::ZERO);
        common.chain(self.others.iter().map(|(name, amount)| (name.as_str(), *amount)))
    }

    /// `combine` must leave an amount as it is when the second is zero, since it may not be called.
    fn merge(&mut self, other: &Self, combine: impl Fn(Scalar, Scalar) -> Scalar) {
        for (own, amount) in self.common.iter_mut().zip(other.common) {
            *own = combine(*own, amount);
        }
        for (name, amount) in &other.others {
            self.set(name, combine(self.get(name), *amount));
        }
    }

    pub fn gpus(&self) -> usize {
        self.get(GPUS).floor() as usize
    }

    pub fn add(&mut self, other: &Self) {
        self.merge(other, Scalar::plus);
    }

    pub fn times(&self, count: u32) -> Self {
        let mut product = Self::default();
        product.merge(self, |_, amount| amount.times(count));
        product
    }

    /// How many times `wanted` fits into these amounts.
    pub fn count_of(&self, wanted: &Self) -> u32 {
        let counts =
            wanted.iter().map(|(name, n)| self.get(name).thousandths() / n.thousandths().max(1));
        counts.min().and_then(|count| count.try_into().ok()).unwrap_or(u32::MAX)
    }

    /// Takes all of `other` away, or changes nothing.
    pub fn subtract(&mut self, other: &Self) -> Result<(), Underflow> {
        if let Some(name) = self.first_short_of(other) {
            let wanted = other.get(name);
            let present = self.get(name);
            return Err(Underflow { name: name.to_owned(), wanted, present });
        }
        self.saturating_subtract(other);
        Ok(())
    }

    /// Subtracts what was added earlier. If any of it is missing, the accounting has a bug.
    pub fn debit(&mut self, other: &Self) {
        if let Err(error) = self.subtract(other) {
            tracing::error!("an account is wrong: {error}");
            debug_assert!(false, "{error}");
        }
    }

    /// Subtracts down to zero at most. This is for estimates: in accounting it would hide a bug.
    pub fn saturating_subtract(&mut self, other: &Self) {
        self.merge(other, |own, amount| own.checked_sub(amount).unwrap_or_default());
    }

    /// A resource of which `wanted` has more. GPUs come first: they are what people wait for.
    pub fn first_short_of<'a>(&self, wanted: &'a Self) -> Option<&'a str> {
        let mut names = [GPUS].into_iter().chain(wanted.iter().map(|(name, _)| name));
        names.find(|name| self.get(name) < wanted.get(name))
    }

    #[cfg(test)]
    pub fn covers(&self, wanted: &Self) -> bool {
        self.first_short_of(wanted).is_none()
    }
}

impl<'a> FromIterator<(&'a str, Scalar)> for Quantities {
    fn from_iter<I: IntoIterator<Item = (&'a str, Scalar)>>(entries: I) -> Self {
        let mut sum = Self::default();
        for (name, amount) in entries {
            sum.set(name, sum.get(name).plus(amount));
        }
        sum
    }
}

impl fmt::Display for Quantities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<String> = self.iter().map(|(name, n)| format!("{name}:{n}")).collect();
        f.write_str(&entries.join(";"))
    }
}
