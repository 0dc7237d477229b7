//! Parsers for the files that people write: YAML in general, and the queue file.

pub mod queues;
pub mod text;
pub mod yaml;

#[cfg(test)]
mod tests;
