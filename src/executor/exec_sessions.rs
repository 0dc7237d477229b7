//! `berth exec`: runs a further command for as long as one call lasts, and carries its streams.

use tokio::sync::{Semaphore, mpsc};
use tonic::{Status, Streaming};

use super::{
    exec_process::{ExecProcess, Init, failed},
    stdin_writer::StdinWriter,
};
use crate::rpc::pb;

const MAX_SESSIONS: usize = 64;

type Client = mpsc::Sender<Result<pb::ExecOutput, Status>>;

pub struct ExecSessions {
    /// One for each session that may still begin.
    permits: Semaphore,
}

impl ExecSessions {
    pub fn new() -> Self {
        Self { permits: Semaphore::new(MAX_SESSIONS) }
    }

    /// Runs one session. Its command is killed if the client leaves.
    pub async fn serve(&self, init: &Init, inputs: Streaming<pb::ExecInput>, client: Client) {
        let end = tokio::select! {
            end = self.run_command(init, inputs, &client) => end.unwrap_or_else(|end| end),
            () = client.closed() => return,
        };
        client.send(Ok(pb::ExecOutput { end: Some(end), ..Default::default() })).await.ok();
    }

    /// Waits until every session's command has ended.
    pub async fn until_all_ended(&self) {
        self.permits.acquire_many(MAX_SESSIONS as u32).await.ok();
    }

    async fn run_command(
        &self,
        init: &Init,
        mut inputs: Streaming<pb::ExecInput>,
        client: &Client,
    ) -> Result<pb::ExecEnd, pb::ExecEnd> {
        let too_many = |_| failed(format!("the task has {MAX_SESSIONS} such commands already"));
        let _permit = self.permits.try_acquire().map_err(too_many)?;
        let mut first = inputs.message().await.map_err(failed)?.unwrap_or_default();
        let process = ExecProcess::start(init, first.start.take().unwrap_or_default()).await?;
        // If this fails, the client has left, which `serve` notices.
        let send = |output| async { drop(client.send(Ok(output)).await) };
        tokio::select! {
            end = process.until_end(send) => Ok(end),
            () = copy_input(&process.stdin, first, inputs) => Err(failed("the connection broke")),
        }
    }
}

/// Returns when the client has left.
async fn copy_input(stdin: &StdinWriter, first: pb::ExecInput, mut rest: Streaming<pb::ExecInput>) {
    let mut next = Some(first);
    let mut offset = 0;
    while let Some(pb::ExecInput { data, last, resize, .. }) = next {
        let receipt = stdin.write(pb::InputChunk { offset, data, last, resize }).await;
        offset = receipt.map_or(offset, |receipt| receipt.offset);
        next = rest.message().await.ok().flatten();
    }
}
