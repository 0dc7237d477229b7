//! How a job is described on the command line and in a file. `flags.rs` declares each flag.

mod args;
mod file;
mod file_search;
mod flags;
mod keys;
mod likely_mistakes;
mod overlay;
mod registry_login;
mod stale_variables;
mod submitter;
mod to_spec;
pub mod values;

pub use args::{JobArgs, Submission, spec_of_words};
pub use keys::Keys;
pub use stale_variables::is_default;
pub use submitter::escape_percent;
