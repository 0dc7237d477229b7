//! What the puller process tells the executor: one line of JSON for each event.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::cache::Record;

#[derive(Serialize, Deserialize)]
pub(super) enum PullerEvent {
    /// The progress line. Other users can see it, so it must reveal nothing private.
    Progress(String),
    /// The part that has been downloaded, from 0 to 1. How long the rest takes to unpack is unknown.
    Fraction(f64),
    Failed(String),
    /// Every layer is in the cache.
    Ready(Box<Record>),
}

impl PullerEvent {
    pub fn send(&self) {
        if let Ok(line) = serde_json::to_string(self) {
            // An error is ignored: if the executor is gone, the puller's input closes, and it
            // exits.
            writeln!(io::stdout(), "{line}").ok();
        }
    }
}
