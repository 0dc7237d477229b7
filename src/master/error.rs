//! Why a master cannot start, or cannot go on.

use std::io;

use super::store::StoreError;
use crate::rpc::socket_file::SocketError;
use crate::{files::yaml::FileError, os::state_dir::StateDirError};

#[derive(Debug, thiserror::Error)]
pub enum MasterError {
    #[error(transparent)]
    StateDir(#[from] StateDirError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Queues(#[from] FileError),
    #[error(transparent)]
    Socket(#[from] SocketError),
    #[error("cannot listen on {0}: {1}\n  help: give an address of this host, and a free port")]
    Port(String, io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}
