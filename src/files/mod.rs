//! The files that people write: YAML, and the queue file.

pub mod queues;
pub mod yaml;

#[cfg(test)]
mod tests;
