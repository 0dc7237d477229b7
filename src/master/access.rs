//! Who may make which call. Identity comes from the kernel or from a certificate, never from a field
//! of the request.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tonic::{Request, Status, body::Body, codegen::http};

use super::cluster::{Account, Holder};
use crate::{
    model::{Job, User},
    os::accounts,
    rpc::UNKNOWN_CERTIFICATE,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    /// Even one without a certificate.
    Stranger,
    /// A user or an agent.
    Known,
    User,
    /// The job's owner and root. The handler checks, with [`Caller::must_own`].
    Owner,
    /// Root and the master's own user.
    Operator,
    /// An agent with a certificate, or an operator on a master's socket.
    Agent,
    /// The same, or an agent that has been removed and is to be told so.
    AnyAgent,
    Certified,
}

/// A call that is not listed is denied.
fn rule_for(path: &str) -> Option<Rule> {
    Some(match path.strip_prefix('/')?.split_once('/')? {
        ("berth.v1.ClientService", method) => match method {
            "SubmitJob" | "ListJobs" | "GetJob" | "WatchEvents" | "ListAgents" | "ListQueues"
            | "GetUsage" | "ListImages" => Rule::User,
            "KillJob" | "ReadOutput" | "WriteInput" | "Exec" | "Tunnel" => Rule::Owner,
            "ChangeAgent" | "ResumeGpu" | "PruneImages" => Rule::Operator,
            _ => return None,
        },
        ("berth.v1.AgentService", "Session") => Rule::AnyAgent,
        (
            "berth.v1.AgentService",
            "RelayOutput" | "RelayInput" | "RelayExec" | "RelayImages" | "AcceptTunnel",
        ) => Rule::Agent,
        ("berth.v1.IdentityService", "Join") => Rule::Stranger,
        ("berth.v1.IdentityService", "Renew") => Rule::Certified,
        ("berth.v1.IdentityService", "CreateToken" | "ListGrants" | "Revoke") => Rule::Operator,
        ("grpc.health.v1.Health", "Check" | "Watch") => Rule::Known,
        (
            "grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection",
            "ServerReflectionInfo",
        ) => Rule::Known,
        _ => return None,
    })
}

/// Comes before [`enforce`], which is not shown the path.
pub fn attach_rule(mut request: http::Request<Body>) -> http::Request<Body> {
    if let Some(rule) = rule_for(request.uri().path()) {
        request.extensions_mut().insert(rule);
    }
    request
}

pub fn enforce(request: Request<()>) -> Result<Request<()>, Status> {
    use Identity::*;
    let rule = request.extensions().get::<Rule>().copied();
    let denial = match (rule, &Caller::of(&request)?.identity) {
        (None, _) => Some("this master has no rule that allows that call"),
        (Some(Rule::Stranger), _) | (Some(Rule::AnyAgent), RemovedAgent) => None,
        (_, Stranger) => Some("that call needs a certificate"),
        (_, Revoked) => Some(UNKNOWN_CERTIFICATE),
        (_, Mismatched(why)) => return Err(Status::permission_denied(why)),
        (_, RemovedAgent) => Some("an operator removed this agent"),
        (Some(Rule::Known), _) | (Some(Rule::Certified), Certified { .. }) => None,
        (Some(Rule::Certified), Local(_)) => Some("a caller on the socket has no certificate"),
        (Some(Rule::Agent | Rule::AnyAgent), Certified { holder: Holder::Agent { .. }, .. }) => {
            None
        }
        (Some(Rule::Agent | Rule::AnyAgent), Certified { .. }) => {
            Some("a user's certificate cannot act as an agent")
        }
        (_, Certified { holder: Holder::Agent { .. }, .. }) => {
            Some("an agent's certificate cannot act as a user")
        }
        (Some(Rule::User | Rule::Owner), _)
        | (_, Local(LocalUser { is_operator: true, .. }))
        | (_, Certified { holder: Holder::User(Account { uid: 0, .. }), .. }) => None,
        _ => Some("only root and the master's own user may do that"),
    };
    denial.map_or(Ok(request), |why| Err(Status::permission_denied(why)))
}

/// As the kernel names a process on a master's socket.
#[derive(Clone, Serialize, Deserialize)]
pub struct LocalUser {
    /// Filled in by a standby, which knows its own host's users.
    pub name: Option<String>,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub is_operator: bool,
}

#[derive(Clone)]
pub enum Identity {
    Local(LocalUser),
    Certified {
        key: String,
        holder: Holder,
    },
    RemovedAgent,
    Revoked,
    /// A user of another host who is nobody here, or somebody else.
    Mismatched(String),
    Stranger,
}

#[derive(Clone)]
pub struct Caller {
    pub identity: Identity,
    /// Its address and ours, if it is on another host.
    pub addresses: Option<[IpAddr; 2]>,
}

impl Identity {
    /// Jobs are owned by uid, so a uid from another host must mean here what it means there.
    pub async fn checked_against_accounts(self) -> std::io::Result<Self> {
        let (name, uid) = match self.clone() {
            Self::Local(LocalUser { name: Some(name), uid, is_operator: false, .. })
            | Self::Certified { holder: Holder::User(Account { name, uid }), .. } => (name, uid),
            _ => return Ok(self),
        };
        Ok(match tokio::task::spawn_blocking(move || accounts::find(&name, Some(uid))).await? {
            Ok(_) => self,
            Err(error) => Self::Mismatched(format!("the leading master's host {error}")),
        })
    }

    pub fn uid(&self) -> Option<u32> {
        match self {
            Self::Local(LocalUser { uid, .. })
            | Self::Certified { holder: Holder::User(Account { uid, .. }), .. } => Some(*uid),
            _ => None,
        }
    }
}

impl Caller {
    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        request
            .extensions()
            .get()
            .cloned()
            .ok_or_else(|| Status::unauthenticated("the caller is unknown"))
    }

    pub fn is_privy_to(&self, owner: u32) -> bool {
        self.identity.uid().is_some_and(|uid| uid == owner || uid == 0)
    }

    pub fn must_own(&self, job: &Job) -> Result<(), Status> {
        self.is_privy_to(job.user.uid).then_some(()).ok_or_else(|| {
            let (id, owner) = (job.id, &job.user.name);
            Status::permission_denied(format!(
                "job {id} belongs to {owner}; only its owner and root may do that"
            ))
        })
    }

    pub async fn into_user(self) -> Result<User, Status> {
        let look_up = move || match self.identity {
            Identity::Local(LocalUser { name, uid, gid, groups, .. }) => {
                Ok(User { name: name.unwrap_or_else(|| accounts::name_of(uid)), uid, gid, groups })
            }
            Identity::Certified { holder: Holder::User(Account { name, uid }), .. } => {
                accounts::find(&name, Some(uid)).map_err(|error| {
                    Status::failed_precondition(format!("the master's host {error}"))
                })
            }
            _ => Err(Status::permission_denied("only a user may do that")),
        };
        tokio::task::spawn_blocking(look_up)
            .await
            .map_err(|e| Status::unavailable(e.to_string()))?
    }
}
