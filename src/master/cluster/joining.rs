//! Creates and revokes join tokens, and trades them for the right to a certificate.
//!
//! These expire by the wall clock, as certificates do.

use std::time::Duration;

use super::{Account, Change, Cluster, Credential, Holder, JoinToken};
use crate::model::{Time, units::format_duration};

/// How long an expired token is kept, so that its user is told "expired" and not "wrong".
const EXPIRED_RETENTION: Duration = Duration::from_secs(7 * 86_400);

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
    /// `now` must come from an `ExpiryClock`.
    pub fn remove_expired_credentials(&mut self, now: Time) {
        let cutoff = now.minus(EXPIRED_RETENTION);
        self.remove_tokens(|_, token| token.expires < cutoff);
        self.remove_credentials(|_, credential| credential.has_expired(cutoff));
    }

    /// Keeps a user who makes tokens in a loop from filling the store with dead ones.
    pub fn remove_spent_tokens_of(&mut self, user: &Account) {
        let now = self.now.wall;
        self.remove_tokens(|_, token| {
            token.user.as_ref() == Some(user) && (token.uses_left == 0 || token.expires <= now)
        });
    }

    pub fn add_token(
        &mut self,
        id: String,
        user: Option<Account>,
        lifetime: Duration,
        uses_left: u32,
    ) {
        self.put_token(
            id,
            JoinToken {
                user,
                created: self.now.wall,
                expires: self.now.wall.plus(lifetime),
                uses_left,
            },
        );
    }

    fn put_token(&mut self, id: String, token: JoinToken) {
        self.store(Change::Token(id.clone(), Some(token.clone())));
        self.credentials.tokens.insert(id, token);
    }

    /// Trades a token for the right of `key` to a certificate. `agent` is an agent's name and id, or
    /// `None` for a user. A refusal changes nothing.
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
        if token.expires <= self.now.wall {
            return refuse(&format!(
                "expired {} ago",
                format_duration(self.now.wall.since(token.expires))
            ));
        } else if let Some(earlier) = self.credentials.certificates.get(key) {
            let is_repeat =
                earlier.token == token_id && earlier.holder == holder && !self.is_removed(&holder);
            return is_repeat.then_some(holder).ok_or(JoinError::KeyInUse);
        } else if token.uses_left == 0 {
            return refuse("is used up");
        } else if let Holder::Agent { name, id } = &holder {
            if self.agents.get(name).is_some_and(|agent| agent.record.info.id != *id) {
                return Err(JoinError::Name(name_taken(name)));
            }
            if let Some(problem) = self.why_name_is_refused(name, id) {
                return Err(JoinError::Name(problem));
            }
            self.remove_credentials(
                |_, found| matches!(&found.holder, Holder::Agent { id: old, .. } if old == id),
            );
        }
        // A removed agent is only told that it was removed. It then joins again under a new id, so
        // this does not use up the token.
        let uses_left = token.uses_left - u32::from(!self.is_removed(&holder));
        self.put_token(token_id.to_owned(), JoinToken { uses_left, ..token });
        let created = self.now.wall;
        let token = token_id.to_owned();
        self.put_credential(
            key,
            Credential { holder: holder.clone(), created, expires: None, token },
        );
        Ok(holder)
    }

    /// Records that the key gets a new certificate. Gives `None` if it may have none.
    pub fn extend_credential(&mut self, key: &str, lifetime: Duration) -> Option<()> {
        let old =
            self.credentials.certificates.get(key).filter(|old| !old.has_expired(self.now.wall))?;
        self.put_credential(
            key,
            Credential { expires: Some(self.now.wall.plus(lifetime)), ..old.clone() },
        );
        Some(())
    }

    fn put_credential(&mut self, key: &str, credential: Credential) {
        self.store(Change::Credential(key.to_owned(), Some(credential.clone())));
        self.credentials.certificates.insert(key.to_owned(), credential);
    }

    /// A removed agent keeps its certificate, so that it can connect and be told that it was removed.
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
    pub(super) fn why_name_is_refused(&self, name: &str, id: &str) -> Option<String> {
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

    /// Returns how many tokens and users' certificates it revoked.
    pub fn revoke(&mut self, which: &Revocation) -> usize {
        let matches_revocation = |id: &str, user: Option<&Account>| match which {
            Revocation::Id(revoked) => id == revoked,
            Revocation::User(name) => user.is_some_and(|user| user.name == *name),
        };
        let now = self.now.wall;
        let tokens = self.remove_tokens(|id, token| {
            matches_revocation(id, token.user.as_ref())
                && token.uses_left > 0
                && token.expires > now
        });
        let certificates = self.remove_credentials(|id, credential| match &credential.holder {
            Holder::User(user) => matches_revocation(id, Some(user)),
            Holder::Agent { .. } => false,
        });
        tokens + certificates
    }

    fn remove_tokens(&mut self, filter: impl Fn(&str, &JoinToken) -> bool) -> usize {
        let removed = self.credentials.tokens.extract_if(.., |id, token| filter(id, token));
        let changes: Vec<Change> = removed.map(|(id, _)| Change::Token(id, None)).collect();
        let count = changes.len();
        self.batch.effects.changes.extend(changes);
        count
    }

    fn remove_credentials(&mut self, filter: impl Fn(&str, &Credential) -> bool) -> usize {
        let removed = self.credentials.certificates.extract_if(.., |id, found| filter(id, found));
        let changes: Vec<Change> = removed.map(|(id, _)| Change::Credential(id, None)).collect();
        let count = changes.len();
        self.batch.effects.changes.extend(changes);
        count
    }
}

pub(super) fn name_taken(name: &str) -> String {
    format!(
        "another agent is named {name}; give this one another --name, or run \
         `berth agents remove {name}` if the other is gone for good"
    )
}
