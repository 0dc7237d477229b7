//! The stored records of who may connect from other hosts: join tokens, and certified keys.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::Time;

#[derive(Clone, Default)]
pub struct Credentials {
    /// By the fingerprint of the secret.
    pub tokens: BTreeMap<String, JoinToken>,
    /// By the fingerprint of the key.
    pub certificates: BTreeMap<String, Credential>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinToken {
    /// `None` for a token that agents join with.
    pub user: Option<Account>,
    pub created: Time,
    pub expires: Time,
    pub uses_left: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    pub holder: Holder,
    pub created: Time,
    /// When the key's latest certificate expires.
    pub expires: Option<Time>,
    /// The id of the token that the holder joined with.
    pub token: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    User(Account),
    Agent { name: String, id: String },
}

impl Credential {
    pub fn has_expired(&self, now: Time) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }
}

impl Holder {
    pub fn name(&self) -> &str {
        let (Self::User(Account { name, .. }) | Self::Agent { name, .. }) = self;
        name
    }
}
