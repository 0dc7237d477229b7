//! Tells etcd's errors apart where their gRPC codes do not.
//!
//! These strings are fixed parts of etcd's API: its own client finds an error by its text. The
//! codes are not enough: that of a denial varies by call and by version, a cancelled watch has
//! none, and a full database shares `RESOURCE_EXHAUSTED` with other errors.

const DENIALS: [&str; 4] =
    ["permission denied", "user name is empty", "user name not found", "authentication failed"];
const NO_SPACE: &str = "database space exceeded";

/// Whether etcd's access control has refused the call.
pub fn is_denial(message: &str) -> bool {
    DENIALS.iter().any(|denial| message.contains(denial))
}

/// Whether etcd has reached its quota.
pub fn is_no_space(message: &str) -> bool {
    message.ends_with(NO_SPACE)
}
