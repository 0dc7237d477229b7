//! Who may come in from other hosts: the tokens that are out, and the keys that have a certificate.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Change, Cluster};
use crate::model::{Time, units::format_duration};

/// So long a token is still told from one that never was.
const TOKEN_MEMORY: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Default)]
pub struct Credentials {
    /// By the fingerprint of the secret.
    pub tokens: BTreeMap<String, JoinToken>,
    /// By the fingerprint of the key.
    pub certificates: BTreeMap<String, Credential>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinToken {
    /// `None` for agents.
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
    /// When its latest certificate runs out.
    pub expires: Option<Time>,
    /// The one that it was traded for.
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

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum JoinError {
    #[error("the token {0}\n  help: get a new one with `berth token create`")]
    Token(String),
    #[error(
        "that is a user's token\n  help: give it to `berth login`, or make an agent's without --user"
    )]
    ForUser,
    #[error(
        "that is an agent's token\n  help: make a user's with `berth token create --user NAME`"
    )]
    ForAgent,
    #[error("that key has a certificate already")]
    KeyInUse,
    #[error("{0}")]
    Name(String),
}

pub enum Revocation {
    Id(String),
    User(String),
}

impl Cluster {
    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    pub fn invite(
        &mut self,
        id: String,
        user: Option<Account>,
        lifetime: Duration,
        uses_left: u32,
    ) {
        let cutoff = self.now.minus(TOKEN_MEMORY);
        self.remove_tokens(|_, token| token.expires < cutoff);
        self.remove_credentials(|_, credential| credential.has_expired(cutoff));
        self.put_token(
            id,
            JoinToken { user, created: self.now, expires: self.now.plus(lifetime), uses_left },
        );
    }

    fn put_token(&mut self, id: String, token: JoinToken) {
        self.step.effects.changes.push(Change::Token(id.clone(), Some(token.clone())));
        self.credentials.tokens.insert(id, token);
    }

    /// `agent` is a name and an id. A refusal changes nothing.
    pub fn join(
        &mut self,
        token_id: &str,
        key: &str,
        agent: Option<(String, String)>,
    ) -> Result<Holder, JoinError> {
        let refuse = |why: &str| Err(JoinError::Token(why.to_owned()));
        let Some(token) = self.credentials.tokens.get(token_id).cloned() else {
            return refuse("is wrong, or was revoked");
        };
        let holder = match (token.user.clone(), agent) {
            (Some(account), None) => Holder::User(account),
            (None, Some((name, id))) => Holder::Agent { name, id },
            (Some(_), Some(_)) => return Err(JoinError::ForUser),
            (None, None) => return Err(JoinError::ForAgent),
        };
        if token.expires <= self.now {
            return refuse(&format!(
                "expired {} ago",
                format_duration(self.now.since(token.expires))
            ));
        } else if let Some(earlier) = self.credentials.certificates.get(key) {
            let is_repeat =
                earlier.token == token_id && earlier.holder == holder && !self.is_removed(&holder);
            return is_repeat.then_some(holder).ok_or(JoinError::KeyInUse);
        } else if token.uses_left == 0 {
            return refuse("is used up");
        } else if let Holder::Agent { name, id } = &holder {
            let is_registered =
                self.agents.get(name).is_some_and(|agent| agent.record.info.id != *id);
            let objection = is_registered
                .then(|| name_taken(name))
                .or_else(|| self.objection_to_name(name, id));
            objection.map_or(Ok(()), |why| Err(JoinError::Name(why)))?;
            self.remove_credentials(
                |_, found| matches!(&found.holder, Holder::Agent { id: old, .. } if old == id),
            );
        }
        // A removed agent is only told so, and needs the token again for its new start.
        let uses_left = token.uses_left - u32::from(!self.is_removed(&holder));
        self.put_token(token_id.to_owned(), JoinToken { uses_left, ..token });
        let (created, token) = (self.now, token_id.to_owned());
        self.put_credential(
            key,
            Credential { holder: holder.clone(), created, expires: None, token },
        );
        Ok(holder)
    }

    /// Notes that the key gets a new certificate. `None` if it may have none.
    pub fn prolong(&mut self, key: &str, lifetime: Duration) -> Option<()> {
        let old =
            self.credentials.certificates.get(key).filter(|old| !old.has_expired(self.now))?;
        self.put_credential(
            key,
            Credential { expires: Some(self.now.plus(lifetime)), ..old.clone() },
        );
        Some(())
    }

    fn put_credential(&mut self, key: &str, credential: Credential) {
        self.step
            .effects
            .changes
            .push(Change::Credential(key.to_owned(), Some(credential.clone())));
        self.credentials.certificates.insert(key.to_owned(), credential);
    }

    /// A removed agent keeps its certificate, so that it can be told.
    pub fn is_removed(&self, holder: &Holder) -> bool {
        matches!(holder, Holder::Agent { id, .. } if self.removed_agents.contains(id))
    }

    /// The id of the agent that has joined under that name, whether it has registered or not.
    pub(super) fn joined_as(&self, wanted: &str) -> Option<&String> {
        self.credentials.certificates.values().find_map(|Credential { holder, .. }| match holder {
            Holder::Agent { name, id } if name == wanted && !self.is_removed(holder) => Some(id),
            _ => None,
        })
    }

    /// For an agent that is not registered under that name yet.
    pub(super) fn objection_to_name(&self, name: &str, id: &str) -> Option<String> {
        if self.joined_as(name).is_some_and(|other| other != id) {
            return Some(name_taken(name));
        }
        let mut infos = self.agents.values().map(|agent| &agent.record.info);
        let former = &infos.find(|other| other.id == id && other.name != name)?.name;
        Some(format!(
            "it is registered as {former}; start it with `--name {former}`, or run \
             `berth agents remove {former}` to give up its tasks"
        ))
    }

    /// Says how many tokens and users' certificates that was.
    pub fn revoke(&mut self, which: &Revocation) -> usize {
        let is_meant = |id: &str, user: Option<&Account>| match which {
            Revocation::Id(meant) => id == meant,
            Revocation::User(name) => user.is_some_and(|user| user.name == *name),
        };
        let now = self.now;
        self.remove_tokens(|id, t| {
            is_meant(id, t.user.as_ref()) && t.uses_left > 0 && t.expires > now
        }) + self.remove_credentials(
            |id, found| matches!(&found.holder, Holder::User(user) if is_meant(id, Some(user))),
        )
    }

    fn remove_tokens(&mut self, test: impl Fn(&str, &JoinToken) -> bool) -> usize {
        let removed = self.credentials.tokens.extract_if(.., |id, token| test(id, token));
        removed.map(|(id, _)| self.step.effects.changes.push(Change::Token(id, None))).count()
    }

    fn remove_credentials(&mut self, test: impl Fn(&str, &Credential) -> bool) -> usize {
        let removed = self.credentials.certificates.extract_if(.., |id, found| test(id, found));
        removed.map(|(id, _)| self.step.effects.changes.push(Change::Credential(id, None))).count()
    }
}

pub(super) fn name_taken(name: &str) -> String {
    format!(
        "another agent is named {name}; give this one another --name, or run \
         `berth agents remove {name}` if the other is gone for good"
    )
}
