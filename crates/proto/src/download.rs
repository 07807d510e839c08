//! Calls whose replies are the chunks of one long value.

use std::time::Duration;

use bytes::Bytes;
use forebay_plan::{Error, ErrorOrigin, Result};
use tonic::{Status, Streaming};

use crate::from_status;

const MAX_SILENCE: Duration = Duration::from_secs(4);

/// Joins the chunks of the replies to a call to the dispatcher. It has to run on tokio.
pub async fn download<T>(
    call: impl Future<Output = Result<tonic::Response<Streaming<T>>, Status>>,
    chunk_of: impl Fn(T) -> Bytes,
) -> Result<Bytes> {
    let mut replies = wait_for_answer(call).await?.into_inner();
    let mut bytes = Vec::new();
    while let Some(reply) = wait_for_answer(replies.message()).await? {
        bytes.extend_from_slice(&chunk_of(reply));
    }
    Ok(bytes.into())
}

/// The dispatcher's answer, unless it is silent for too long.
pub async fn wait_for_answer<T>(answer: impl Future<Output = Result<T, Status>>) -> Result<T> {
    match tokio::time::timeout(MAX_SILENCE, answer).await {
        Ok(answer) => answer.map_err(from_status),
        Err(elapsed) => Err(Error::unavailable("the dispatcher does not answer")
            .with_origin(ErrorOrigin::Network)
            .caused_by(elapsed)),
    }
}
