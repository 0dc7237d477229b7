//! One rank of a step: a command that outlives its client's calls. Its output is kept until the
//! client has acknowledged it, so a new call can go on where a broken one stopped.

use std::{collections::VecDeque, future::pending, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tonic::{Status, Streaming};

use super::exec_process::{ExecProcess, Init};
use crate::rpc::{
    pb,
    tunnel::{MAX_INPUT_CHUNK_BYTES, MAX_RANK_SIGNALS},
};

/// With this much output unacknowledged, the command's writes block. It is the executor's memory,
/// which no limit of the task's covers.
const MAX_BUFFERED_BYTES: usize = 1 << 20;

pub type Client = mpsc::Sender<Result<pb::StepReply, Status>>;

#[derive(Default)]
pub struct Rank(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// The outputs that follow the acknowledged ones.
    unacknowledged: VecDeque<pb::ExecOutput>,
    acknowledged: u64,
    buffered_bytes: usize,
    /// The chunk to write next.
    input: Option<pb::InputChunk>,
    receipt: pb::InputReceipt,
    /// How many signals the client has asked for.
    signal_count: usize,
    /// The signals that have yet to be sent, also those of `TaskService.Signal`.
    due_signals: VecDeque<i32>,
    /// A broken call may still count when its successor arrives.
    calls: usize,
    is_released: bool,
}

impl State {
    fn output_numbered(&self, number: u64) -> Option<&pb::ExecOutput> {
        self.unacknowledged.get(number.checked_sub(self.acknowledged)? as usize)
    }

    /// A request that is repeated changes nothing.
    fn on_request(&mut self, request: pb::StepRequest) {
        while self.acknowledged < request.acknowledged
            && let Some(output) = self.unacknowledged.pop_front()
        {
            self.acknowledged += 1;
            self.buffered_bytes -= size_in_memory(&output);
        }
        if request.input.is_some() {
            self.input = request.input;
        }
        self.due_signals.extend(request.signals.iter().skip(self.signal_count));
        self.signal_count = self.signal_count.max(request.signals.len());
        self.is_released |= request.release;
    }
}

/// A rank keeps its signals and its next input in the executor's memory.
pub fn check_limits(request: &pb::StepRequest) -> Result<(), Status> {
    let input_bytes = request.input.as_ref().map_or(0, |chunk| chunk.data.len());
    let problem = if request.signals.len() > MAX_RANK_SIGNALS {
        format!("a rank takes {MAX_RANK_SIGNALS} signals at most\n  help: start another step")
    } else if input_bytes > MAX_INPUT_CHUNK_BYTES {
        format!("a chunk of input has over {MAX_INPUT_CHUNK_BYTES} bytes\n  help: split it")
    } else {
        return Ok(());
    };
    Err(Status::invalid_argument(problem))
}

fn size_in_memory(output: &pb::ExecOutput) -> usize {
    size_of_val(output) + output.stdout.len() + output.stderr.len()
}

impl Rank {
    /// Returns once the client has released the rank, or has been away for `reconnect_timeout`. If
    /// the command still runs then, it is killed.
    pub async fn run(&self, init: &Init, start: pb::ExecStart, reconnect_timeout: Duration) {
        let run = async {
            let end = match ExecProcess::start(init, start).await {
                Ok(process) => tokio::select! {
                    end = process.until_end(|output| self.push(output)) => end,
                    never = self.feed_input(&process) => never,
                    never = self.deliver_signals(&process) => never,
                },
                Err(end) => end,
            };
            self.push(pb::ExecOutput { end: Some(end), ..Default::default() }).await;
            pending().await
        };
        tokio::select! {
            biased;
            () = self.until(|state| state.is_released) => {}
            () = self.until_abandoned(reconnect_timeout) => {}
            () = run => {}
        }
    }

    /// As in the kernel, a signal that is still due is not queued again.
    pub fn signal(&self, number: i32) {
        self.0.send_modify(|State { due_signals, .. }| {
            due_signals.extend((!due_signals.contains(&number)).then_some(number))
        });
    }

    /// Serves one call, and returns `Ok` once the rank has been released.
    pub async fn serve(
        &self,
        first: pb::StepRequest,
        mut rest: Streaming<pb::StepRequest>,
        client: &Client,
    ) -> Result<(), Status> {
        let next_output = first.acknowledged;
        self.0.send_modify(|state| {
            state.calls += 1;
            state.on_request(first);
        });
        let receive = async {
            while let Ok(Some(request)) = rest.message().await {
                check_limits(&request)?;
                self.0.send_modify(|state| state.on_request(request));
            }
            Ok::<(), Status>(())
        };
        let refusal = tokio::select! {
            biased;
            () = self.until(|state| state.is_released) => None,
            received = receive => received.err(),
            () = self.send_replies(next_output, client) => None,
            () = client.closed() => None,
        };
        self.0.send_modify(|state| state.calls -= 1);
        match self.0.borrow().is_released {
            true => Ok(()),
            false => Err(refusal.unwrap_or_else(|| Status::unavailable("the connection broke"))),
        }
    }

    /// Returns if the client has left.
    async fn send_replies(&self, mut next_output: u64, client: &Client) {
        let mut sent_receipt = None;
        loop {
            self.until(|state| {
                state.output_numbered(next_output).is_some() || sent_receipt != Some(state.receipt)
            })
            .await;
            let reply = {
                let state = self.0.borrow();
                let output = state.output_numbered(next_output).cloned();
                pb::StepReply { output, receipt: Some(state.receipt) }
            };
            next_output += u64::from(reply.output.is_some());
            sent_receipt = reply.receipt;
            if client.send(Ok(reply)).await.is_err() {
                return;
            }
        }
    }

    async fn push(&self, output: pb::ExecOutput) {
        self.until(|state| state.buffered_bytes < MAX_BUFFERED_BYTES).await;
        self.0.send_modify(|state| {
            state.buffered_bytes += size_in_memory(&output);
            state.unacknowledged.push_back(output);
        });
    }

    /// Never returns. A command that does not read must not hold up acknowledgements and signals,
    /// so no call writes to it.
    async fn feed_input<T>(&self, process: &ExecProcess) -> T {
        loop {
            self.until(|state| state.input.is_some()).await;
            let mut chunk = None;
            self.0.send_modify(|state| chunk = state.input.take());
            let written = process.stdin.write(chunk.unwrap_or_default()).await;
            self.0.send_modify(|state| match written {
                Ok(receipt) => state.receipt = receipt,
                Err(_) => state.receipt.closed = true,
            });
        }
    }

    /// Never returns.
    async fn deliver_signals<T>(&self, process: &ExecProcess) -> T {
        loop {
            self.until(|state| !state.due_signals.is_empty()).await;
            self.0.send_modify(|state| {
                state.due_signals.pop_front().into_iter().for_each(|number| process.signal(number))
            });
            // A long list must not keep the executor from its other work.
            tokio::task::yield_now().await;
        }
    }

    async fn until_abandoned(&self, reconnect_timeout: Duration) {
        loop {
            self.until(|state| state.calls == 0).await;
            if timeout(reconnect_timeout, self.until(|state| state.calls > 0)).await.is_err() {
                return;
            }
        }
    }

    async fn until(&self, is_met: impl Fn(&State) -> bool) {
        self.0.subscribe().wait_for(is_met).await.ok();
    }
}
