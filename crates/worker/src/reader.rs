//! One reader's `Fetch` call.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use forebay_plan::{Error, Result};
use forebay_proto::{
    batch::Outgoing,
    fetch::Requests,
    framing::{batch_frames, frame},
    server::Principal,
    v1::{self, fetch_request, fetch_response::Kind},
};
use forebay_telemetry::traces::{Attribute, Parent, Span};
use futures::{StreamExt, stream, stream::BoxStream};
use tokio::{sync::mpsc, time::Instant};

use crate::{
    Shared,
    batches::{Delivery, Subscription},
    jobs::LoadedJob,
};

/// A reader that has granted credit and then takes nothing for this long is dropped, which frees
/// its batch. One that was only suspended calls again.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Frames handed to the connection but not yet taken by it.
const FRAMES_IN_FLIGHT: usize = 4;

/// The response frames of a call.
pub(crate) fn serve(shared: &Arc<Shared>, requests: Requests) -> BoxStream<'static, Result<Bytes>> {
    let (frames, mut receiver) = mpsc::channel(FRAMES_IN_FLIGHT);
    let shared = Arc::clone(shared);
    let is_admitted = shared.readers.send_if_modified(|open| {
        let has_room = *open < shared.max_streams;
        if has_room {
            *open += 1;
        }
        has_room
    });
    if !is_admitted {
        let full = format!(
            "it is at its limit of {} streams; add workers, or raise its --max-streams",
            shared.max_streams
        );
        return stream::iter([Err(Error::unavailable(full))]).boxed();
    }
    tokio::spawn(async move {
        let result = run_call(&shared, requests, &frames).await;
        shared.readers.send_modify(|open| *open -= 1);
        if let Err(error) = result {
            let _ = tokio::time::timeout(STALL_TIMEOUT, frames.send(Err(error))).await;
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

/// The frames still to be written.
#[derive(Default)]
struct FrameQueue {
    frames: VecDeque<Bytes>,
    /// How many of them it takes to finish the batch being sent, if there is one.
    frames_left_in_batch: Option<usize>,
    last_pong: Option<Bytes>,
}

impl FrameQueue {
    fn push(&mut self, kind: Kind) {
        let is_pong = matches!(kind, Kind::Pong(_));
        // One pong answers any number of pings.
        if is_pong && self.last_pong.is_some() && self.frames.back() == self.last_pong.as_ref() {
            return;
        }
        let frame = frame(&v1::FetchResponse::from(kind));
        if is_pong {
            self.last_pong = Some(frame.clone());
        }
        self.frames.push_back(frame);
    }

    fn push_batch(&mut self, id: u64, batch: Result<Outgoing>) {
        match batch {
            Ok(batch) => self.frames.extend(batch_frames(batch)),
            Err(error) => {
                self.push(Kind::Failure(v1::BatchFailure { id, failure: Some((&error).into()) }))
            }
        }
        self.frames_left_in_batch = Some(self.frames.len());
    }
}

/// Without a time, it never ends. One that has passed needs no timer, which would take a millisecond.
async fn sleep_until(time: Option<Instant>) {
    match time {
        Some(time) if time <= Instant::now() => {}
        Some(time) => tokio::time::sleep_until(time).await,
        None => std::future::pending().await,
    }
}

async fn run_call(
    shared: &Shared,
    mut requests: Requests,
    frames: &mpsc::Sender<Result<Bytes>>,
) -> Result<()> {
    let stalled = || Error::unavailable("the reader stalled for too long");
    let first =
        tokio::time::timeout(STALL_TIMEOUT, requests.next()).await.map_err(|_| stalled())??;
    let Some(fetch_request::Kind::Hello(hello)) = first.and_then(|request| request.kind) else {
        return Err(Error::pipeline("the first request of a Fetch call must be `hello`"));
    };
    forebay_proto::check_version("trainer", hello.protocol_version)?;
    let started = Instant::now();
    let job = shared.jobs.get(&hello.job_id).await?;
    let caller =
        requests.extensions.get::<Principal>().expect("the gate has identified the caller");
    if caller.team.as_ref().is_some_and(|team| team != job.team()) {
        let refusal = "a team's token reads only that team's jobs";
        forebay_telemetry::metrics::note_refusal(None, refusal);
        return Err(Error::access(refusal));
    }
    if let parent @ Some(_) = requests.extensions.get::<Parent>() {
        let attributes = vec![Attribute::new("forebay.job_id", hello.job_id)];
        Span {
            name: "load job",
            duration: started.elapsed(),
            parent,
            attributes,
            ..Span::default()
        }
        .record();
    }
    let mut subscription = shared.batches.subscribe(Arc::clone(&job), !hello.reader_finishes);
    let mut outbox = FrameQueue::default();
    let mut draining = shared.draining.clone();
    let mut has_sent_draining = false;
    outbox.push(Kind::Ready(v1::Ready {}));
    let mut last_written = Instant::now();
    let mut parcel_due: Option<Instant> = None;
    let mut stall_check = tokio::time::interval(STALL_TIMEOUT / 4);
    // Requests are read even while writing is held up: h2 closes a connection that buffers too
    // many small unread frames.
    loop {
        if outbox.frames.is_empty() {
            last_written = Instant::now();
        }
        tokio::select! {
            biased;
            permit = frames.reserve(), if !outbox.frames.is_empty() => {
                let (Ok(permit), Some(frame)) = (permit, outbox.frames.pop_front()) else { return Ok(()) };
                permit.send(Ok(frame));
                last_written = Instant::now();
                if let Some(left) = &mut outbox.frames_left_in_batch {
                    *left -= 1;
                    if *left == 0 {
                        outbox.frames_left_in_batch = None;
                        subscription.sent();
                    }
                }
            }
            Some(delivery) = subscription.deliveries.recv() => match delivery {
                Delivery::Batch(id, batch) => {
                    // Otherwise a run of large batches could hold an earlier small one back.
                    if parcel_due.take().is_some() {
                        outbox.frames.extend(subscription.take_parcel());
                    }
                    outbox.push_batch(id, batch);
                }
                Delivery::Parcel(wait) => {
                    let due = Instant::now() + wait;
                    parcel_due = Some(parcel_due.map_or(due, |earlier| earlier.min(due)));
                }
            },
            // A parcel stays where it is while the link is busy, and holds later batches back once full.
            () = sleep_until(parcel_due), if outbox.frames.is_empty() => {
                parcel_due = None;
                outbox.frames.extend(subscription.take_parcel());
            }
            request = requests.next() => match request? {
                Some(request) => handle_request(request, shared, &job, &subscription, &mut outbox)?,
                None => return Ok(()),
            },
            true = async { draining.wait_for(|draining| *draining).await.is_ok() }, if !has_sent_draining => {
                has_sent_draining = true;
                outbox.push(Kind::Draining(v1::Draining {}));
            }
            _ = stall_check.tick() => {
                if !outbox.frames.is_empty() && last_written.elapsed() > STALL_TIMEOUT {
                    return Err(stalled());
                }
            }
        }
    }
}

fn handle_request(
    request: v1::FetchRequest,
    shared: &Shared,
    job: &LoadedJob,
    subscription: &Subscription,
    outbox: &mut FrameQueue,
) -> Result<()> {
    use fetch_request::Kind::{Hello, Ping, Revoke, Wants};
    match request.kind {
        Some(Hello(_)) => return Err(Error::pipeline("a call serves only one job")),
        Some(Ping(_)) => outbox.push(Kind::Pong(v1::Pong {
            progress: job.unpacking_progress(),
            waiting_for: shared.jobs.storage.waiting_for().unwrap_or_default(),
        })),
        Some(Revoke(v1::Revoke { ids })) => subscription.revoke(ids),
        Some(Wants(v1::Wants { wants })) => {
            subscription.want(wants, &request.traceparents, shared.max_batch_bytes)?
        }
        None => {}
    }
    Ok(())
}
