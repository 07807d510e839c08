//! The two directions of a streaming call.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use forebay_cores::dispatcher::{ConnectionId, MAX_READER_SILENCE, silence_error};
use forebay_plan::{Error, Result};
use forebay_proto::{from_status, to_status};
use futures::{StreamExt, stream, stream::BoxStream};
use tokio::{sync::mpsc, time::timeout};
use tonic::{Response, Status, Streaming};

const MAX_QUEUED_REPLIES: usize = 16;

pub(crate) type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// The caller has hung up, or has stopped taking replies.
pub(crate) struct HungUp;

impl From<HungUp> for Error {
    fn from(_: HungUp) -> Self {
        silence_error()
    }
}

/// The sending half of a call.
pub(crate) struct Caller<T> {
    pub connection: ConnectionId,
    sender: mpsc::Sender<Result<T, Status>>,
}

impl<T: Send + 'static> Caller<T> {
    /// Runs `serve` as a task, which is never cancelled. If it fails, the call ends with its error.
    pub fn spawn<F>(serve: impl FnOnce(Self) -> F) -> Response<Replies<T>>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        static NEXT_CONNECTION: AtomicU64 = AtomicU64::new(0);
        let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_REPLIES);
        let connection = ConnectionId(NEXT_CONNECTION.fetch_add(1, Relaxed));
        let serving = serve(Self { connection, sender: sender.clone() });
        tokio::spawn(async move {
            if let Err(error) = serving.await {
                let _ = timeout(MAX_READER_SILENCE, sender.send(Err(to_status(error)))).await;
            }
        });
        Response::new(stream::poll_fn(move |context| receiver.poll_recv(context)).boxed())
    }

    pub async fn send(&self, reply: impl Into<T>) -> Result<(), HungUp> {
        match timeout(MAX_READER_SILENCE, self.sender.send(Ok(reply.into()))).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(HungUp),
        }
    }
}

/// The next request, or `None` if the caller has sent its last.
pub(crate) async fn receive<T>(
    requests: &mut Streaming<T>,
    max_silence: Duration,
) -> Result<Option<T>> {
    match timeout(max_silence, requests.message()).await {
        Ok(request) => request.map_err(from_status),
        Err(elapsed) => Err(silence_error().caused_by(elapsed)),
    }
}
