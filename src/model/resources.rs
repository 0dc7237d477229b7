//! What an agent offers, and the text that describes it: `cpus:8;cpus(system):1;ports:[80-90]`.

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{
    GPUS, MEM, PORTS, Ports, Quantities, Scalar, full_queue_name,
    ports::PortsError,
    printable,
    scalar::ScalarError,
    text::is_identifier,
    units::{UnitError, parse_size},
};

/// The queue that something is reserved for, in full (`root.system`), or `*` for none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Role(String);

impl Role {
    pub fn unreserved() -> Self {
        Self("*".to_owned())
    }

    pub fn queue(&self) -> Option<&str> {
        (self.0 != "*").then_some(&self.0)
    }

    /// True if the role is unreserved, or names that queue or one above it.
    pub fn admits(&self, queue: &str) -> bool {
        self.queue().is_none_or(|role| {
            queue.strip_prefix(role).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    }
}

impl FromStr for Role {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        if text == "*" {
            Ok(Self::unreserved())
        } else if !text.split('.').all(is_identifier) {
            Err(Problem::Role)
        } else {
            Ok(Self(full_queue_name(text)))
        }
    }
}

/// Explicit zeros are kept: `gpus:0` offers no GPU, while leaving `gpus` out offers all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    scalars: BTreeMap<String, BTreeMap<Role, Scalar>>,
    ports: BTreeMap<Role, Ports>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad resource `{}`: {problem}", printable(entry))]
pub struct ResourceError {
    entry: String,
    problem: Problem,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("expected NAME:AMOUNT or NAME(ROLE):AMOUNT, with `;` between entries")]
    Shape,
    #[error("a name is made of letters, digits, `.`, `-` and `_`")]
    Name,
    #[error("names are case-sensitive; write `{0}`")]
    Case(String),
    #[error("a role is `*` or the name of a queue")]
    Role,
    #[error("sets are not supported; count them with a number instead")]
    Set,
    #[error("only `ports` has ranges")]
    Ranges,
    #[error("GPUs are counted whole")]
    PartOfGpu,
    #[error("a port can belong to one role only")]
    PortInTwoRoles,
    #[error(transparent)]
    Scalar(#[from] ScalarError),
    #[error(transparent)]
    Ports(#[from] PortsError),
    #[error(transparent)]
    Size(#[from] UnitError),
}

impl Resources {
    pub fn add_scalar(&mut self, name: &str, role: Role, amount: Scalar) -> Result<(), Problem> {
        let lower = name.to_ascii_lowercase();
        if !is_identifier(name) {
            return Err(Problem::Name);
        } else if name != lower && [super::CPUS, super::MEM, GPUS, PORTS].contains(&&*lower) {
            return Err(Problem::Case(lower));
        } else if name == PORTS {
            return Err(PortsError::Malformed.into());
        } else if name == GPUS && amount.as_whole().is_none() {
            return Err(Problem::PartOfGpu);
        }
        let roles = self.scalars.entry(name.to_owned()).or_default();
        let total = roles.values().fold(amount, |sum, other| sum.plus(*other));
        Scalar::from_thousandths(total.thousandths())?;
        let present = roles.entry(role).or_default();
        *present = present.plus(amount);
        Ok(())
    }

    pub fn add_ports(&mut self, role: Role, ports: &Ports) -> Result<(), Problem> {
        let own = self.ports.get(&role).cloned().unwrap_or_default();
        let of_others = self.all_ports().without(&own)?;
        if of_others.union(ports).without(ports)? != of_others {
            return Err(Problem::PortInTwoRoles);
        }
        self.ports.insert(role, own.union(ports));
        Ok(())
    }

    /// Gives `name` this unreserved amount, unless it is mentioned already.
    pub fn or_default(&mut self, name: &str, amount: Scalar) {
        let roles = self.scalars.entry(name.to_owned());
        roles.or_insert_with(|| BTreeMap::from([(Role::unreserved(), amount)]));
    }

    /// Lowers `name` to that total, taking from what is unreserved first.
    pub fn cap(&mut self, name: &str, mut left: Scalar) {
        for amount in
            self.scalars.get_mut(name).into_iter().flat_map(|roles| roles.values_mut().rev())
        {
            *amount = left.min(*amount);
            left = left.checked_sub(*amount).unwrap_or_default();
        }
    }

    /// Adds these ports as unreserved, unless ports are mentioned already.
    pub fn or_default_ports(&mut self, ports: Ports) {
        if self.ports.is_empty() {
            self.ports.insert(Role::unreserved(), ports);
        }
    }

    pub fn scalars(&self) -> impl Iterator<Item = (&str, &Role, Scalar)> {
        self.scalars.iter().flat_map(|(name, roles)| {
            roles.iter().map(move |(role, amount)| (name.as_str(), role, *amount))
        })
    }

    pub fn ports(&self) -> impl Iterator<Item = (&Role, &Ports)> {
        self.ports.iter()
    }

    pub fn all_ports(&self) -> Ports {
        self.ports.values().fold(Ports::default(), |all, ports| all.union(ports))
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.scalars.contains_key(name)
    }

    pub fn total(&self) -> Quantities {
        self.scalars().map(|(name, _, amount)| (name, amount)).collect()
    }

    fn add_entry(&mut self, entry: &str) -> Result<(), Problem> {
        let (head, value) = entry.split_once(':').ok_or(Problem::Shape)?;
        let (name, role) = match head.trim().split_once('(') {
            Some((name, rest)) => (name, rest.strip_suffix(')').ok_or(Problem::Shape)?),
            None => (head, "*"),
        };
        let name = name.trim();
        let role = role.trim().parse()?;
        let value = value.trim();
        if name == PORTS {
            self.add_ports(role, &value.parse()?)
        } else if value.starts_with('{') {
            Err(Problem::Set)
        } else if value.starts_with('[') {
            Err(Problem::Ranges)
        } else if name == MEM && value.ends_with(char::is_alphabetic) {
            self.add_scalar(name, role, parse_size(value)?)
        } else {
            self.add_scalar(name, role, value.parse()?)
        }
    }
}

impl FromStr for Resources {
    type Err = ResourceError;

    fn from_str(text: &str) -> Result<Self, ResourceError> {
        let mut resources = Self::default();
        for entry in text.split(';').map(str::trim).filter(|entry| !entry.is_empty()) {
            let added = resources.add_entry(entry);
            added.map_err(|problem| ResourceError { entry: entry.to_owned(), problem })?;
        }
        Ok(resources)
    }
}

#[cfg(test)]
mod tests;
