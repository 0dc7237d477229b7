//! Which of this host's GPUs may be granted: those that are healthy, unused and unclaimed.
//!
//! `tracker` ties the other files together for the event loop.

pub mod claim_cache;
pub mod claims;
mod fence;
pub mod health;
pub mod quarantine;
pub mod readings;
pub mod tracker;
