//! Runs the work behind a streaming reply, within the limit on one user's open streams.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};

use super::{Answer, Master, Sender};
use crate::rpc::{CodedError, ErrorCode, transport::Replies};

impl Master {
    /// Streams what `produce` sends, and then its error if it has one.
    pub fn stream<T, F>(
        &self,
        uid: Option<u32>,
        produce: impl FnOnce(Sender<T>) -> F,
    ) -> Answer<Replies<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let too_many = || CodedError::from(ErrorCode::TooManyStreams);
        let permit = uid.and_then(|uid| self.streams.take(uid)).ok_or_else(too_many)?;
        let (client, replies) = mpsc::channel(4);
        let work = produce(client.clone());
        tokio::spawn(async move {
            if let Err(status) = work.await {
                client.send(Err(status)).await.ok();
            }
            drop(permit);
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(replies))))
    }
}

/// Streams what is at hand already.
pub fn all_of<T: Send + 'static>(items: Vec<T>) -> Answer<Replies<T>> {
    Ok(Response::new(Box::pin(tokio_stream::iter(items.into_iter().map(Ok)))))
}
