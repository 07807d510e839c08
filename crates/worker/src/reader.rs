//! One reader's `Fetch` call.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use forebay_plan::{Error, Result};
use forebay_proto::{
    fetch::Requests,
    framing::{batch_frames, frame},
    v1::{self, fetch_request, fetch_response::Kind},
};
use futures::{StreamExt, stream, stream::BoxStream};
use tokio::{sync::mpsc, time::Instant};

use crate::{Shared, batches::Subscription};

/// A reader that has granted credit and then takes nothing for this long is dropped, which frees
/// its batch. One that was only suspended calls again.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Frames handed to the connection but not yet taken by it.
const FRAMES_IN_FLIGHT: usize = 4;

/// The response frames of a call.
pub(crate) fn serve(shared: &Arc<Shared>, requests: Requests) -> BoxStream<'static, Result<Bytes>> {
    let (frames, mut receiver) = mpsc::channel(FRAMES_IN_FLIGHT);
    let shared = Arc::clone(shared);
    shared.readers.send_modify(|open| *open += 1);
    tokio::spawn(async move {
        let result = converse(&shared, requests, &frames).await;
        shared.readers.send_modify(|open| *open -= 1);
        if let Err(error) = result {
            let _ = tokio::time::timeout(STALL_TIMEOUT, frames.send(Err(error))).await;
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

/// The frames still to be written.
#[derive(Default)]
struct Outbox {
    frames: VecDeque<Bytes>,
    /// How many of them it takes to finish the batch being sent, if there is one.
    batch_left: Option<usize>,
}

impl Outbox {
    fn push(&mut self, kind: Kind) {
        let frame = frame(&v1::FetchResponse::from(kind));
        // One pong answers any number of pings.
        if self.frames.back() != Some(&frame) {
            self.frames.push_back(frame);
        }
    }
}

async fn converse(
    shared: &Shared,
    mut requests: Requests,
    frames: &mpsc::Sender<Result<Bytes>>,
) -> Result<()> {
    let stalled = || Error::unavailable("the reader stalled for too long");
    let first =
        tokio::time::timeout(STALL_TIMEOUT, requests.next()).await.map_err(|_| stalled())??;
    let Some(fetch_request::Kind::Hello(hello)) = first else {
        return Err(Error::pipeline("the first request of a Fetch call must be `hello`"));
    };
    forebay_proto::check_version("trainer", hello.protocol_version)?;
    let job = shared.jobs.get(hello.job_id.as_str().into()).await?;
    let mut subscription = shared.batches.subscribe(job, !hello.reader_finishes);
    let (mut outbox, mut draining, mut told) = (Outbox::default(), shared.draining.clone(), false);
    outbox.push(Kind::Ready(v1::Ready {}));
    let mut written = Instant::now();
    let mut check = tokio::time::interval(STALL_TIMEOUT / 4);
    // Requests are read even while writing is held up: h2 closes a connection that buffers too
    // many small unread frames.
    loop {
        if outbox.frames.is_empty() {
            written = Instant::now();
        }
        tokio::select! {
            biased;
            permit = frames.reserve(), if !outbox.frames.is_empty() => {
                let (Ok(permit), Some(frame)) = (permit, outbox.frames.pop_front()) else { return Ok(()) };
                permit.send(Ok(frame));
                written = Instant::now();
                outbox.batch_left = outbox.batch_left.map(|left| left - 1);
                if outbox.batch_left.take_if(|left| *left == 0).is_some() {
                    subscription.update(|scheduler, reader| scheduler.handle_sent(reader));
                }
            }
            Some((id, batch)) = subscription.deliveries.recv() => {
                match batch {
                    Ok(batch) => outbox.frames.extend(batch_frames(batch)),
                    Err(error) => outbox.push(Kind::Failure(v1::BatchFailure { id, failure: Some((&error).into()) })),
                }
                outbox.batch_left = Some(outbox.frames.len());
            }
            request = requests.next() => match request? {
                Some(request) => handle(request, &subscription, &mut outbox)?,
                None => return Ok(()),
            },
            true = async { draining.wait_for(|draining| *draining).await.is_ok() }, if !told => {
                told = true;
                outbox.push(Kind::Draining(v1::Draining {}));
            }
            _ = check.tick() => {
                if !outbox.frames.is_empty() && written.elapsed() > STALL_TIMEOUT {
                    return Err(stalled());
                }
            }
        }
    }
}

fn handle(
    request: fetch_request::Kind,
    subscription: &Subscription,
    outbox: &mut Outbox,
) -> Result<()> {
    match request {
        fetch_request::Kind::Hello(_) => return Err(Error::pipeline("a call serves only one job")),
        fetch_request::Kind::Ping(_) => outbox.push(Kind::Pong(v1::Pong {})),
        fetch_request::Kind::Revoke(v1::Revoke { ids }) => {
            subscription.update(|scheduler, reader| {
                ids.into_iter().for_each(|id| scheduler.handle_revoke(reader, id));
            })
        }
        fetch_request::Kind::Wants(v1::Wants { wants }) => {
            subscription.update(|scheduler, reader| {
                wants.into_iter().try_for_each(|v1::Want { id, span, credit }| {
                    scheduler.handle_want(reader, id, span.unwrap_or_default().try_into()?, credit)
                })
            })?
        }
    }
    Ok(())
}
