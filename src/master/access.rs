//! Who may make which call. Identity comes from the kernel, never from a field of the request.

use nix::unistd::{self, Uid};
use tonic::{Request, Status, body::Body, codegen::http};

use crate::{
    model::{Job, User},
    rpc::transport::Peer,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Anyone,
    /// The job's owner and root. The handler checks, with [`Caller::must_own`].
    Owner,
    /// Root and the master's own user.
    Operator,
}

/// A call that is not listed is denied.
fn rule_for(path: &str) -> Option<Rule> {
    Some(match path.strip_prefix('/')?.split_once('/')? {
        ("berth.v1.ClientService", method) => match method {
            "SubmitJob" | "ListJobs" | "GetJob" | "WatchEvents" | "ListAgents" | "ListQueues" => {
                Rule::Anyone
            }
            "KillJob" | "ReadOutput" | "WriteInput" => Rule::Owner,
            "ChangeAgent" => Rule::Operator,
            _ => return None,
        },
        ("berth.v1.AgentService", "Session" | "RelayOutput" | "RelayInput") => Rule::Operator,
        ("grpc.health.v1.Health", "Check" | "Watch") => Rule::Anyone,
        (
            "grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection",
            "ServerReflectionInfo",
        ) => Rule::Anyone,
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
    let uid = Caller::of(&request)?.0.uid;
    match request.extensions().get::<Rule>() {
        Some(Rule::Anyone | Rule::Owner) => Ok(request),
        Some(Rule::Operator) if uid == 0 || uid == unistd::geteuid().as_raw() => Ok(request),
        Some(Rule::Operator) => {
            Err(Status::permission_denied("only root and the master's own user may do that"))
        }
        None => Err(Status::permission_denied("this master has no rule that allows that call")),
    }
}

#[derive(Clone)]
pub struct Caller(Peer);

impl Caller {
    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        let peer = request.extensions().get::<Peer>().cloned();
        peer.map(Self).ok_or_else(|| Status::unauthenticated("the caller is unknown"))
    }

    pub fn uid(&self) -> u32 {
        self.0.uid
    }

    pub fn is_privy_to(&self, owner: u32) -> bool {
        self.0.uid == owner || self.0.uid == 0
    }

    pub fn must_own(&self, job: &Job) -> Result<(), Status> {
        self.is_privy_to(job.user.uid).then_some(()).ok_or_else(|| {
            let (id, owner) = (job.id, &job.user.name);
            Status::permission_denied(format!(
                "job {id} belongs to {owner}; only its owner and root may do that"
            ))
        })
    }

    /// A uid without a name goes by its number. The look-up may wait for a directory server.
    pub async fn into_user(self) -> User {
        let Peer { uid, gid, groups } = self.0;
        let entry = tokio::task::spawn_blocking(move || unistd::User::from_uid(Uid::from_raw(uid)));
        let name = match entry.await {
            Ok(Ok(Some(entry))) => entry.name,
            _ => uid.to_string(),
        };
        User { name, uid, gid, groups }
    }
}
