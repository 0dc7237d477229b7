//! What Berth prints, for people and for programs.

pub mod json;
pub mod lines;
pub mod print;
pub mod progress;
pub mod tty;
