//! The errors that a caller acts on: their codes on the wire, and their wording.

use std::fmt;

use super::{caller_limits::PER_USER, non_empty, pb};

/// `errors.proto` says what a caller should do about each.
#[derive(Clone, Debug, PartialEq)]
pub enum ErrorCode {
    /// No master leads yet.
    Electing,
    /// Another master leads. It has no address if it runs without `--listen`.
    Standby { leader_address: Option<String> },
    /// The master cannot use etcd, so it cannot lead and does not know who does.
    EtcdUnavailable,
    /// The master has no record of the caller's certificate.
    UnknownCertificate,
    /// The master does not take an agent's word for who the caller is.
    LoginRequired,
    /// The caller has as many streams open as one user may.
    TooManyStreams,
}

impl ErrorCode {
    /// Whether a master leads or soon will, so that trying again is worthwhile.
    pub fn expects_leader(&self) -> bool {
        matches!(self, Self::Electing | Self::Standby { .. })
    }

    /// Whether the master refused the call because it does not lead.
    pub fn is_not_leader(&self) -> bool {
        self.expects_leader() || *self == Self::EtcdUnavailable
    }

    pub(super) fn grpc_code(&self) -> tonic::Code {
        match self {
            Self::Electing
            | Self::Standby { .. }
            | Self::EtcdUnavailable
            | Self::TooManyStreams => tonic::Code::Unavailable,
            Self::UnknownCertificate | Self::LoginRequired => tonic::Code::PermissionDenied,
        }
    }

    pub(super) fn to_wire(&self) -> pb::ErrorInfo {
        let (code, leader_address) = match self {
            Self::Electing => (pb::ErrorCode::Electing, None),
            Self::Standby { leader_address } => (pb::ErrorCode::Standby, leader_address.clone()),
            Self::EtcdUnavailable => (pb::ErrorCode::EtcdUnavailable, None),
            Self::UnknownCertificate => (pb::ErrorCode::UnknownCertificate, None),
            Self::LoginRequired => (pb::ErrorCode::LoginRequired, None),
            Self::TooManyStreams => (pb::ErrorCode::TooManyStreams, None),
        };
        pb::ErrorInfo { code: code.into(), leader_address: leader_address.unwrap_or_default() }
    }

    /// Returns `None` for a code that this version does not know.
    pub(super) fn from_wire(info: pb::ErrorInfo) -> Option<Self> {
        match info.code() {
            pb::ErrorCode::Unspecified => None,
            pb::ErrorCode::Electing => Some(Self::Electing),
            pb::ErrorCode::Standby => {
                Some(Self::Standby { leader_address: non_empty(info.leader_address) })
            }
            pb::ErrorCode::EtcdUnavailable => Some(Self::EtcdUnavailable),
            pb::ErrorCode::UnknownCertificate => Some(Self::UnknownCertificate),
            pb::ErrorCode::LoginRequired => Some(Self::LoginRequired),
            pb::ErrorCode::TooManyStreams => Some(Self::TooManyStreams),
        }
    }
}

/// Clients and agents that predate error codes match on this wording. A test in `legacy_errors`
/// fails if a change would break them.
impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Electing => write!(f, "no master leads yet"),
            Self::Standby { leader_address: Some(address) } => {
                write!(f, "it stands by for the master at {address}")
            }
            Self::Standby { leader_address: None } => {
                write!(f, "it stands by for a master that has no --listen")
            }
            Self::EtcdUnavailable => write!(f, "it cannot use etcd"),
            Self::LoginRequired => write!(f, "you are not logged in"),
            Self::TooManyStreams => write!(f, "one user may have {PER_USER} streams open"),
            Self::UnknownCertificate => write!(
                f,
                "this certificate has been revoked, or is newer than the backup that the master \
                 was restored from\n  help: get a new token"
            ),
        }
    }
}
