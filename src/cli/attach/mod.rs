//! Ties this process's streams and signals to a task far away.

pub mod follow;
pub mod pulls;
pub mod reader;
pub mod signals;
pub mod stdin;
