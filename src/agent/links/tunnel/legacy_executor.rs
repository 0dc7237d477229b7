//! Reaches an executor without `TaskService` (version 0.1), which outlives its agent's upgrade.
//! A new kind of stream needs nothing here.

use crate::rpc::tunnel::{EXEC, FEED_INPUT};

/// The path at which to call `method`. Executors of every version serve these two as part of
/// `ExecutorService`, so the agent need not find out which version it has before it.
pub fn path_of(method: &str) -> &str {
    match method {
        EXEC => "/berth.v1.ExecutorService/Exec",
        FEED_INPUT => "/berth.v1.ExecutorService/FeedInput",
        _ => method,
    }
}
