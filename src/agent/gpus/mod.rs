//! Which of this host's GPUs may be granted.

pub mod claims;
pub mod health;
pub mod quarantine;
