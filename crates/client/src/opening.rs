//! Starts a loader's feed, embedded or remote, and waits until its data is open.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use forebay_plan::{Plan, Result, Schedule};
use futures::task::AtomicWaker;
use tokio::runtime::Handle;

use crate::{
    LoaderOptions, Pipeline, Steps,
    embedded::Embedded,
    feed::{Feed, Opened},
    remote::Remote,
    waiting::Wait,
};

/// The dispatcher that a loader reads from, unless it runs embedded.
pub(crate) fn service_for<'a>(pipeline: &Pipeline, options: &'a LoaderOptions) -> Option<&'a str> {
    options.service.as_deref().filter(|_| pipeline.arrays.is_empty())
}

/// The feed replaces `schedule` once it knows the number of records.
pub(crate) fn start_feed(
    pipeline: &Pipeline,
    plan: &Plan,
    options: &LoaderOptions,
    schedule: Schedule,
    io: &Handle,
    waker: Arc<AtomicWaker>,
) -> Result<Box<dyn Feed>> {
    let steps = Steps::new(schedule, options.deterministic, options.prefetch);
    if let Some(address) = service_for(pipeline, options) {
        return Ok(Box::new(Remote::start(address, pipeline, plan, options, steps, io, waker)?));
    }
    if let Some(address) = &options.service {
        tracing::warn!("from_arrays runs in this process, so the service at {address} is not used");
    }
    Ok(Box::new(Embedded::start(pipeline, plan.clone(), options.clone(), steps, io, waker)?))
}

pub(crate) async fn wait_until_open(
    feed: &dyn Feed,
    waker: &AtomicWaker,
    timeout: Duration,
) -> Result<Opened> {
    let mut wait = Wait::new(timeout);
    poll_fn(|context| {
        waker.register(context.waker());
        if let Some(opened) = feed.opened() {
            return Poll::Ready(Ok(opened));
        }
        match wait.check(feed) {
            Ok(()) => Poll::Pending,
            Err(error) => Poll::Ready(Err(error)),
        }
    })
    .await
}
