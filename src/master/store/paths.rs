//! The files in a master's directory.

/// The cluster itself, for a master without etcd.
pub const OWN_STORE: &str = "berth.db";
/// A master's copy of what etcd has.
pub const ETCD_COPY: &str = "etcd-index.db";
/// What `berth migrate` renames `OWN_STORE` to.
pub const MOVED_STORE: &str = "berth.db.before-etcd";
