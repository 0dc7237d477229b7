//! The attempts on this host.

pub mod launch;
pub mod recovery;
pub mod retention;
pub mod spawner;
pub mod usage_meter;
