//! The parts of a spec that may hold passwords. The master stores them apart from the job, so that
//! it can erase them long before the rest.

use std::{fmt, sync::Arc};

use aws_lc_rs::digest::{Context, SHA256};

use super::TaskSpec;
use crate::model::{Login, OsText};

#[derive(Clone, Debug, PartialEq)]
pub struct Secrets {
    pub environment: Environment,
    /// For the registry that has the task's image.
    pub login: Option<Login>,
}

/// A job's variables. Jobs submitted from one shell have the same, and share one copy by its digest.
#[derive(Clone, PartialEq)]
pub struct Environment {
    pub digest: Arc<str>,
    pub variables: Arc<[OsText]>,
}

impl Environment {
    pub fn new(variables: Vec<OsText>) -> Self {
        let mut hash = Context::new(&SHA256);
        for variable in &variables {
            // With its length, so that no two lists give the same bytes.
            hash.update(&(variable.0.len() as u64).to_le_bytes());
            hash.update(&variable.0);
        }
        Self { digest: hex::encode(hash.finish()).into(), variables: variables.into() }
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Environment")
    }
}

impl Secrets {
    /// Moves the secrets out of `task`.
    pub fn take_from(task: &mut TaskSpec) -> Self {
        Self {
            environment: Environment::new(std::mem::take(&mut task.environment)),
            login: task.image.as_mut().and_then(|image| image.login.take()),
        }
    }

    /// What they had added to the task's `text_bytes`.
    pub fn text_bytes(&self) -> usize {
        let variables = self.environment.variables.iter().map(OsText::execve_bytes);
        variables.sum::<usize>() + self.login.as_ref().map_or(0, Login::bytes)
    }

    /// Gives the whole spec again, for a launch.
    pub fn added_to(&self, task: &TaskSpec) -> TaskSpec {
        let mut task = task.clone();
        task.environment = self.environment.variables.to_vec();
        if let Some(image) = &mut task.image {
            image.login = self.login.clone();
        }
        task
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_identical_environments_have_one_digest() {
        let digest = |variables: &[&str]| {
            Environment::new(variables.iter().copied().map(OsText::from).collect()).digest
        };
        assert_eq!(digest(&["A=1", "B=2"]), digest(&["A=1", "B=2"]));
        assert_ne!(digest(&["A=1", "B=2"]), digest(&["A=1B=2"]));
        assert_ne!(digest(&["A=1", "A=2"]), digest(&["A=2", "A=1"]));
    }
}
