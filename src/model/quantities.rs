//! Amounts of several scalar resources: what a task asks for, or an agent has in use.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::Scalar;

pub const CPUS: &str = "cpus";
pub const GPUS: &str = "gpus";
/// In MiB.
pub const MEM: &str = "mem";
pub const PORTS: &str = "ports";

/// Holds no zeros, so that equal amounts compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Quantities(BTreeMap<String, Scalar>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot take {wanted} {name} from {present}")]
pub struct Underflow {
    pub name: String,
    pub wanted: Scalar,
    pub present: Scalar,
}

impl Quantities {
    pub fn get(&self, name: &str) -> Scalar {
        self.0.get(name).copied().unwrap_or_default()
    }

    pub fn set(&mut self, name: &str, amount: Scalar) {
        if amount == Scalar::ZERO {
            self.0.remove(name);
        } else if let Some(present) = self.0.get_mut(name) {
            *present = amount;
        } else {
            self.0.insert(name.to_owned(), amount);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Scalar)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    pub fn gpus(&self) -> usize {
        (self.get(GPUS).thousandths() / 1000) as usize
    }

    pub fn add(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name).plus(amount));
        }
    }

    pub fn times(&self, count: u32) -> Self {
        self.iter().map(|(name, amount)| (name, amount.times(count))).collect()
    }

    /// How many times over it covers `wanted`.
    pub fn count_of(&self, wanted: &Self) -> u32 {
        let counts =
            wanted.iter().map(|(name, n)| self.get(name).thousandths() / n.thousandths().max(1));
        counts.min().and_then(|count| count.try_into().ok()).unwrap_or(u32::MAX)
    }

    /// Takes all of `other` away, or changes nothing.
    pub fn subtract(&mut self, other: &Self) -> Result<(), Underflow> {
        if let Some(name) = self.first_short_of(other) {
            let (wanted, present) = (other.get(name), self.get(name));
            return Err(Underflow { name: name.to_owned(), wanted, present });
        }
        self.set_aside(other);
        Ok(())
    }

    /// Takes as much of `other` as there is. For working out what is left, never for accounts.
    pub fn set_aside(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name).checked_sub(amount).unwrap_or_default());
        }
    }

    /// A resource of which `wanted` has more. GPUs come first: they are what people wait for.
    pub fn first_short_of<'a>(&self, wanted: &'a Self) -> Option<&'a str> {
        let mut names = [GPUS].into_iter().chain(wanted.0.keys().map(String::as_str));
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
