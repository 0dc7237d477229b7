//! Whether this master leads at the moment. The election publishes it on a `watch` channel, which
//! the listeners and the web page follow.

use std::{fmt, io, sync::Arc};

use tokio::sync::mpsc;

use super::{
    access::Caller, certificate_authority::Authority, services::Master, store::etcd::Outage,
};
use crate::rpc::{CodedError, ErrorCode, transport::Connection};

/// Every gRPC connection is closed when this changes, so that its caller finds the leader anew.
#[derive(Clone)]
pub struct LeaderState {
    pub role: Role,
    /// `None` if the cluster has no certificate authority, or this master has yet to read it.
    pub authority: Option<Arc<Authority>>,
}

#[derive(Clone)]
pub enum Role {
    Leading(LeaderHandle),
    Standby(Standby),
}

#[derive(Clone)]
pub struct LeaderHandle {
    pub master: Master,
    /// Hands a connection whose caller has been identified to the gRPC server.
    pub connections: mpsc::UnboundedSender<io::Result<Connection<Caller>>>,
}

/// Why this master does not lead.
#[derive(Clone, Debug, PartialEq)]
pub enum Standby {
    Electing,
    /// Another master leads. It has no address if it runs without `--listen`.
    Following {
        leader_address: Option<String>,
    },
    EtcdUnavailable(Outage),
}

impl Standby {
    /// What a caller is told.
    pub fn to_error(&self) -> CodedError {
        match self {
            Self::Electing => ErrorCode::Electing.into(),
            Self::Following { leader_address } => {
                ErrorCode::Standby { leader_address: leader_address.clone() }.into()
            }
            Self::EtcdUnavailable(outage) => {
                let code = ErrorCode::EtcdUnavailable;
                CodedError { message: format!("{code}: {outage}"), code }
            }
        }
    }

    /// Whether nothing has changed that callers or the operator need to hear of. An outage's
    /// message differs with each etcd member that is tried, so only its kind counts.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::EtcdUnavailable(own), Self::EtcdUnavailable(other)) => own.kind == other.kind,
            _ => self == other,
        }
    }
}

impl fmt::Display for Standby {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_error().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::master::store::etcd::OutageKind;

    #[test]
    fn outages_are_compared_by_kind_and_not_by_message() {
        let outage = |kind, message: &str| {
            Standby::EtcdUnavailable(Outage { kind, message: message.to_owned() })
        };
        let full = outage(OutageKind::Full, "a\n  help: one remedy");
        assert!(full.is_equivalent_to(&outage(OutageKind::Full, "b\n  help: reworded")));
        assert!(!full.is_equivalent_to(&outage(OutageKind::Denied, "a\n  help: one remedy")));
        assert!(!full.is_equivalent_to(&Standby::Electing));
    }
}
