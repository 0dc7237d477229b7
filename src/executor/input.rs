//! Feeds the task's standard input, each byte once, however often it is sent.

use std::{io, os::fd::OwnedFd, sync::Arc};

use tokio::{io::AsyncWriteExt, net::unix::pipe, sync::Mutex};
use tonic::Status;

use crate::rpc::pb;

#[derive(Clone)]
pub struct Input(Arc<Mutex<State>>);

struct State {
    pipe: Option<pipe::Sender>,
    offset: u64,
}

impl Input {
    pub fn new(pipe: Option<OwnedFd>) -> io::Result<Self> {
        let pipe = pipe.map(pipe::Sender::from_owned_fd).transpose()?;
        Ok(Self(Arc::new(Mutex::new(State { pipe, offset: 0 }))))
    }

    /// Waits while the pipe is full. If cancelled, the offset still counts what was written.
    pub async fn feed(&self, chunk: pb::InputChunk) -> Result<pb::InputReceipt, Status> {
        let State { pipe, offset } = &mut *self.0.lock().await;
        while let Some(open) = pipe {
            let given = offset.checked_sub(chunk.offset).ok_or_else(|| {
                Status::invalid_argument(format!("the input must go on at offset {offset}"))
            })?;
            let rest = chunk.data.get(given as usize..).unwrap_or_default();
            if rest.is_empty() {
                break;
            }
            match open.write(rest).await {
                Ok(written) => *offset += written as u64,
                // The task has closed its end.
                Err(_) => *pipe = None,
            }
        }
        pipe.take_if(|_| chunk.last);
        Ok(pb::InputReceipt { offset: *offset, closed: pipe.is_none() })
    }
}
