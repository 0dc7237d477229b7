//! What an agent can do besides offering resources, and what a job needs of that.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// How much of the protocol this version honours. `agent.proto` lists what each revision adds, and
/// the first release has 0.
pub const PROTOCOL_REVISION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Capabilities {
    pub protocol_revision: u32,
    /// The names that `--feature` gives, in lower case.
    pub features: BTreeSet<String>,
}

impl Capabilities {
    /// Those of an agent of this version.
    pub fn current(features: BTreeSet<String>) -> Self {
        Self { protocol_revision: PROTOCOL_REVISION, features }
    }

    pub fn cover(&self, needed: &Self) -> bool {
        self.protocol_revision >= needed.protocol_revision
            && needed.features.is_subset(&self.features)
    }

    pub fn can_fetch_images(&self) -> bool {
        self.protocol_revision >= 1
    }

    pub fn can_change_time_limits(&self) -> bool {
        self.protocol_revision >= 1
    }
}
