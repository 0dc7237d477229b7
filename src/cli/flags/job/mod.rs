//! How a job is described on the command line and in a file. `flags.rs` declares each flag.

mod args;
mod file;
mod file_search;
mod flags;
mod registry_login;
mod stale_variables;
mod submitter;
mod values;

pub use args::JobArgs;
pub use submitter::escape_percent;
