//! What the master sends, in the shapes that `--json` prints. Scripts depend on these fields.
//! A shape that only one command uses is in that command's file.

mod cluster;
mod event;
mod job;
mod values;

pub use self::{cluster::*, event::*, job::*, values::*};
