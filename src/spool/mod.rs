//! An attempt's directory, which its executor writes and its agent reads. `layout.rs` lists the
//! files in it.

mod executor_config;
pub mod journal;
mod layout;
mod liveness;
mod open_dir;
mod output_reader;
mod output_writer;
mod write_times;

pub use self::{
    executor_config::ExecutorConfig,
    layout::{EXECUTOR_CONFIG, LOG, OVER_SHARE, PROGRESS, RECORD, SOCKET},
    liveness::{has_executor, proves_executor_gone},
    open_dir::OpenDir,
    output_reader::{Piece, read_pieces, start_of_last_lines},
    output_writer::{MIN_OUTPUT_CAP, SegmentWriter},
    write_times::WriteTime,
};

#[cfg(test)]
mod tests;
