//! Why a master cannot use etcd for now.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Outage {
    pub kind: OutageKind,
    /// Names the member that was tried last and the cause, and gives the remedy if there is one.
    pub message: String,
}

/// Each kind has its own remedy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutageKind {
    /// etcd has answered before, and may do so again without help.
    Interrupted,
    /// No member has ever answered, so the master's flags may be wrong.
    NeverReached,
    /// etcd has reached its quota, and takes no writes.
    Full,
    /// etcd's access control refuses this master.
    Denied,
}

impl From<String> for Outage {
    fn from(message: String) -> Self {
        Self { kind: OutageKind::Interrupted, message }
    }
}

impl From<&str> for Outage {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}
