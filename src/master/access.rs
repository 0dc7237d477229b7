//! Access control: who may make which call. A caller's identity comes from the kernel or from a
//! certificate, or from an agent that the master trusts, never from a field of the request.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tonic::{Code, Request, Status, body::Body, codegen::http};

use super::cluster::{Account, Holder};
use crate::{
    model::{Job, Queues, ROOT_QUEUE, User},
    os::accounts::{self, AccountError},
    rpc::{CodedError, ErrorCode},
};

/// Who may make a call.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    /// Any caller, even one without a certificate.
    Anyone,
    /// Any user or agent.
    Authenticated,
    User,
    /// The owner of the job or the login, and those above them. The handler checks this, for a job
    /// with [`Caller::must_own`].
    Owner,
    /// A job's owner, the admins of its queue, and root: see [`Caller::must_own_or_administer`].
    OwnerOrAdmin,
    /// Operators and the admins of the queue `root`: see [`Caller::must_be_top_admin`].
    TopAdmin,
    /// Root and the master's own user.
    Operator,
    /// An agent with a certificate, or an operator on a master's socket.
    Agent,
    /// The same, or an agent that has been removed, so that it can be told so.
    AgentOrRemoved,
    /// A user or an agent that has connected with its own certificate.
    Certified,
}

/// A call that is not listed is denied.
fn rule_for(path: &str) -> Option<Rule> {
    Some(match path.strip_prefix('/')?.split_once('/')? {
        ("berth.v1.ClientService", method) => match method {
            "SubmitJob" | "ListJobs" | "GetJob" | "WatchEvents" | "ListAgents" | "ListQueues"
            | "GetUsage" | "ListImages" | "CheckJob" | "DescribeMaster" | "ListStandings"
            | "ListReservations" | "ListAudit" => Rule::User,
            "ReadOutput" | "WriteInput" | "Exec" | "Tunnel" | "GetJobSpec" => Rule::Owner,
            "KillJob" | "UpdateJob" | "HoldJob" | "RequeueJob" => Rule::OwnerOrAdmin,
            "ChangeAgent" | "ResumeGpu" | "QuarantineGpu" | "CreateReservation"
            | "DeleteReservation" => Rule::TopAdmin,
            "PruneImages" | "ReloadQueues" | "Backup" => Rule::Operator,
            _ => return None,
        },
        ("berth.v1.AgentService", "Session") => Rule::AgentOrRemoved,
        (
            "berth.v1.AgentService",
            "RelayOutput" | "RelayInput" | "RelayExec" | "RelayImages" | "AcceptTunnel",
        ) => Rule::Agent,
        ("berth.v1.IdentityService", "Join") => Rule::Anyone,
        ("berth.v1.IdentityService", "Renew") => Rule::Certified,
        ("berth.v1.IdentityService", "CreateToken" | "ListGrants" | "Revoke") => Rule::Owner,
        ("grpc.health.v1.Health", "Check" | "Watch") => Rule::Authenticated,
        (
            "grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection",
            "ServerReflectionInfo",
        ) => Rule::Authenticated,
        _ => return None,
    })
}

/// Stores the call's rule in the request for [`enforce`], since an interceptor cannot see the path.
pub fn attach_rule(mut request: http::Request<Body>) -> http::Request<Body> {
    if let Some(rule) = rule_for(request.uri().path()) {
        request.extensions_mut().insert(rule);
    }
    request
}

pub fn enforce(request: Request<()>) -> Result<Request<()>, Status> {
    let caller = Caller::of(&request)?;
    let Some(&rule) = request.extensions().get::<Rule>() else {
        return Err(Status::permission_denied("this master has no rule that allows that call"));
    };
    authorize(rule, &caller.identity)?;
    Ok(request)
}

fn authorize(rule: Rule, identity: &Identity) -> Result<(), Status> {
    use Identity::*;
    let deny = |why: &str| Err(Status::permission_denied(why));
    match (rule, identity) {
        (Rule::Anyone, _) | (Rule::AgentOrRemoved, RemovedAgent) => Ok(()),
        (_, Anonymous) => deny("that call needs a certificate"),
        (_, Revoked) => Err(CodedError::from(ErrorCode::UnknownCertificate).into()),
        (_, Mismatched(why)) => deny(why),
        (_, RemovedAgent) => deny("an operator removed this agent"),
        (Rule::Authenticated, _) | (Rule::Certified, Certified { .. }) => Ok(()),
        (Rule::Certified, Local(_) | Vouched(_)) => {
            deny("a caller on the socket has no certificate")
        }
        (Rule::Agent | Rule::AgentOrRemoved, Certified { holder, .. }) => match holder {
            Holder::Agent { .. } => Ok(()),
            Holder::User(_) => deny("a user's certificate cannot act as an agent"),
        },
        (_, Certified { holder: Holder::Agent { .. }, .. }) => {
            deny("an agent's certificate cannot act as a user")
        }
        (Rule::User | Rule::Owner | Rule::OwnerOrAdmin | Rule::TopAdmin, _) => Ok(()),
        _ if identity.is_operator() => Ok(()),
        _ => deny("only root and the master's own user may do that"),
    }
}

/// A caller on a master's Unix socket, as the kernel reports it. A standby sends this to the leader
/// as JSON, so the fields' names are part of the protocol.
#[derive(Clone, Serialize, Deserialize)]
pub struct LocalUser {
    /// Set by a standby that forwards the caller, from its own host's user database.
    pub name: Option<String>,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub is_operator: bool,
}

#[derive(Clone)]
pub enum Identity {
    /// A caller on this master's socket, or on that of a standby which forwards it.
    Local(LocalUser),
    /// The holder of a valid certificate. `key` is the fingerprint of its public key.
    Certified {
        key: String,
        holder: Holder,
    },
    /// A caller on an agent's socket, on that agent's word. Never root or the master's user.
    Vouched(Account),
    RemovedAgent,
    /// The cluster's authority signed its certificate, but the store has no record of that.
    Revoked,
    /// A user of another host whom this host does not know, or knows by another uid. The string
    /// says which.
    Mismatched(String),
    /// A caller without a certificate.
    Anonymous,
}

#[derive(Clone)]
pub struct Caller {
    pub identity: Identity,
    /// The caller's address and then this master's, if the caller is on another host.
    pub addresses: Option<[IpAddr; 2]>,
}

impl Identity {
    /// Jobs are owned by uid, so a user of another host must have the same uid on this one.
    pub async fn checked_against_accounts(self) -> std::io::Result<Self> {
        let (name, uid) = match self.clone() {
            Self::Local(LocalUser { name: Some(name), uid, is_operator: false, .. })
            | Self::Certified { holder: Holder::User(Account { name, uid }), .. }
            | Self::Vouched(Account { name, uid }) => (name, uid),
            _ => return Ok(self),
        };
        match accounts::resolver().find(&name, Some(uid)).await {
            Ok(_) => Ok(self),
            // The user may well exist, so the caller is cut off and can connect again.
            Err(error @ AccountError::TimedOut(_)) => {
                Err(std::io::Error::new(std::io::ErrorKind::TimedOut, format!("this host {error}")))
            }
            Err(error) => Ok(Self::Mismatched(format!("the leading master's host {error}"))),
        }
    }

    pub fn uid(&self) -> Option<u32> {
        match self {
            Self::Local(LocalUser { uid, .. })
            | Self::Certified { holder: Holder::User(Account { uid, .. }), .. }
            | Self::Vouched(Account { uid, .. }) => Some(*uid),
            _ => None,
        }
    }

    pub fn is_operator(&self) -> bool {
        matches!(
            self,
            Self::Local(LocalUser { is_operator: true, .. })
                | Self::Certified { holder: Holder::User(Account { uid: 0, .. }), .. }
        )
    }
}

impl Caller {
    /// A caller who owns no job, and so sees only what is public.
    pub const ANONYMOUS: Self = Self { identity: Identity::Anonymous, addresses: None };

    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        request
            .extensions()
            .get()
            .cloned()
            .ok_or_else(|| Status::unauthenticated("the caller is unknown"))
    }

    /// Whether the caller is `owner` or root, and so may see the private parts of `owner`'s jobs.
    pub fn may_see_details_of(&self, owner: u32) -> bool {
        self.identity.uid().is_some_and(|uid| uid == owner || uid == 0)
    }

    pub fn must_own(&self, job: &Job) -> Result<(), Status> {
        if self.may_see_details_of(job.user.uid) {
            return Ok(());
        }
        Err(Status::permission_denied(format!(
            "job {} belongs to {}; only its owner and root may do that",
            job.id, job.user.name
        )))
    }

    /// Returns the caller's name. Only an admin's call waits for the user directory.
    pub async fn must_own_or_administer(
        &self,
        job: &Job,
        queues: &Queues,
    ) -> Result<String, Status> {
        match self.identity.uid() {
            Some(uid) if uid == job.user.uid => return Ok(job.user.name.clone()),
            Some(0) => return Ok(User::root().name),
            _ => {}
        }
        let user = self.clone().into_user().await?;
        if queues.is_admin(&user, &job.spec.queue) {
            return Ok(user.name);
        }
        Err(Status::permission_denied(format!(
            "job {} belongs to {}; only its owner, the admins of {} and root may do that",
            job.id, job.user.name, job.spec.queue
        )))
    }

    /// Returns the caller's name.
    pub async fn must_be_top_admin(&self, queues: &Queues) -> Result<String, Status> {
        if self.identity.is_operator() {
            return self.name().await;
        }
        let user = self.clone().into_user().await?;
        let refusal = "only root and the master's own user may do that, and the admins at the top of the queue file";
        queues
            .is_admin(&user, ROOT_QUEUE)
            .then_some(user.name)
            .ok_or_else(|| Status::permission_denied(refusal))
    }

    /// For the audit log. Root's call never waits for the user directory.
    pub async fn name(&self) -> Result<String, Status> {
        match self.identity.uid() {
            Some(0) => Ok(User::root().name),
            _ => Ok(self.clone().into_user().await?.name),
        }
    }

    pub async fn into_user(self) -> Result<User, Status> {
        let resolver = accounts::resolver();
        let user = match self.identity {
            Identity::Local(LocalUser { name: Some(name), uid, gid, groups, .. }) => {
                Ok(User { name, uid, gid, groups })
            }
            Identity::Local(LocalUser { name: None, uid, gid, groups, .. }) => {
                resolver.name_of(uid).await.map(|name| User { name, uid, gid, groups })
            }
            Identity::Certified { holder: Holder::User(Account { name, uid }), .. }
            | Identity::Vouched(Account { name, uid }) => resolver.find(&name, Some(uid)).await,
            _ => return Err(Status::permission_denied("only a user may do that")),
        };
        user.map_err(|error| lookup_failure(&error, Code::FailedPrecondition))
    }
}

/// The status for a failed lookup of a user. It has `code`, unless the lookup timed out.
pub fn lookup_failure(error: &AccountError, code: Code) -> Status {
    let has_timed_out = matches!(error, AccountError::TimedOut(_));
    let code = if has_timed_out { Code::DeadlineExceeded } else { code };
    Status::new(code, format!("the master's host {error}"))
}
