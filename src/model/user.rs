//! The account that a job belongs to and runs as.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    /// By name, or by uid in decimal.
    pub fn is_called(&self, name: &str) -> bool {
        name == self.name || name.parse() == Ok(self.uid)
    }

    pub fn root() -> Self {
        Self { name: "root".to_owned(), uid: 0, gid: 0, groups: Vec::new() }
    }
}
