//! Ranged reads: merged where they are close, split where they are long, resumed where they break,
//! and sent again where they are slow.

use std::{ops::Range, sync::atomic::Ordering::Relaxed, time::Instant};

use forebay_columns::Buffer;
use forebay_plan::{File, Result};
use futures::{StreamExt, stream, stream::FuturesUnordered};

use super::{Endpoint, Fault, pacing::MIN_HEDGE_DELAY, tries::Tries};
use crate::{Request, Sink, Storage, task::Task};

/// The most bytes in one request.
const MAX_REQUEST: u64 = 8 << 20;
/// The requests in flight for one long range.
const MAX_PARTS: usize = 8;
/// Merging may fetch one unwanted byte for this many wanted ones.
const WANTED_PER_WASTED: u64 = 20;

/// Serves `requests[number]` for each of `numbers`.
pub(crate) async fn read_each(
    storage: &Storage,
    requests: &[Request<'_>],
    mut numbers: Vec<usize>,
    sink: Sink<'_>,
) -> Result<()> {
    let start = Instant::now();
    numbers.sort_by_key(|&number| {
        (std::ptr::from_ref(requests[number].file), requests[number].range.start)
    });
    let mut fetches = FuturesUnordered::new();
    let mut rest = &numbers[..];
    while !rest.is_empty() {
        let (count, span) = merge(rest.iter().map(|&number| &requests[number]));
        let members = &rest[..count];
        rest = &rest[count..];
        let task = fetch(storage, requests[members[0]].file, span.clone());
        fetches.push(async move { (members, span.start, task.await) });
    }
    while let Some((members, offset, buffer)) = fetches.next().await {
        let buffer = buffer??;
        if let [number] = members {
            sink(*number, buffer)?;
            continue;
        }
        for &number in members {
            let Range { start, end } = requests[number].range;
            sink(
                number,
                Buffer::copy_of(&buffer[(start - offset) as usize..(end - offset) as usize]),
            )?;
        }
    }
    storage.count_wait(start);
    Ok(())
}

/// How many of these sorted requests to make as one, and the range that covers those.
fn merge<'a>(mut requests: impl Iterator<Item = &'a Request<'a>>) -> (usize, Range<u64>) {
    let first = requests.next().expect("there is a request");
    let (mut count, mut span, mut wasted) = (1, first.range.clone(), 0);
    for Request { file, range } in requests {
        wasted += range.start.saturating_sub(span.end);
        let len = range.end.max(span.end) - span.start;
        if !std::ptr::eq(*file, first.file)
            || len > MAX_REQUEST
            || wasted * (WANTED_PER_WASTED + 1) > len
        {
            break;
        }
        count += 1;
        span.end = span.start + len;
    }
    (count, span)
}

/// Starts to read a range on the IO runtime.
pub(crate) fn fetch(storage: &Storage, file: &File, range: Range<u64>) -> Task<Result<Buffer>> {
    let (endpoint, file) = (storage.0.remote.endpoint(&file.url), file.clone());
    storage.count_own(range.end - range.start);
    storage.spawn(async move {
        let endpoint = endpoint?;
        if range.end - range.start <= MAX_REQUEST {
            return resume(&endpoint, &file, range).await;
        }
        let mut whole = Buffer::with_capacity((range.end - range.start) as usize);
        let part = |start: u64| resume(&endpoint, &file, start..range.end.min(start + MAX_REQUEST));
        let starts = stream::iter(range.clone().step_by(MAX_REQUEST as usize));
        let mut parts = starts.map(part).buffered(MAX_PARTS);
        while let Some(part) = parts.next().await {
            whole.extend_from_slice(&part?);
        }
        Ok(whole)
    })
}

/// Reads a range, asking after each fault only for what is still missing.
async fn resume(endpoint: &Endpoint, file: &File, range: Range<u64>) -> Result<Buffer> {
    let len = (range.end - range.start) as usize;
    let (mut tries, mut buffer) = (Tries::new(endpoint, &file.url), Buffer::default());
    while buffer.len() < len {
        let (slot, before) = (tries.begin().await, buffer.len());
        if before == 0 {
            buffer = Buffer::with_capacity(len);
        }
        let (start, rest) = (Instant::now(), range.start + before as u64..range.end);
        let outcome = hedged(endpoint, file, rest, &mut buffer).await;
        endpoint.counters.timed(start);
        match outcome {
            Ok(()) => {
                endpoint.pacing.timed((len - before) as u64, slot.since.elapsed());
                slot.succeeded();
            }
            Err(fault) => {
                if buffer.len() > before {
                    tries.progressed();
                }
                tries.failed(slot, fault).await?;
            }
        }
    }
    Ok(buffer)
}

/// Appends `range` to `out`, from whichever of a request and its late copies finishes first.
async fn hedged(
    endpoint: &Endpoint,
    file: &File,
    range: Range<u64>,
    out: &mut Buffer,
) -> Result<(), Fault> {
    let (before, len) = (out.len(), range.end - range.start);
    let hedge = async {
        // A copy may fail or stall too. Each gets more time than the last, in case the link is slow.
        let (start, mut copies) = (Instant::now(), 0);
        loop {
            // The delay is looked up afresh, since the first requests start before any is timed.
            tokio::time::sleep(MIN_HEDGE_DELAY).await;
            let delay = endpoint.pacing.hedge_delay(len) * (1 << copies.min(10));
            if start.elapsed() < delay || !endpoint.pacing.take_hedge() {
                continue;
            }
            copies += 1;
            endpoint.counters.hedges.fetch_add(1, Relaxed);
            endpoint.counters.read(1, 0);
            let mut copy = Buffer::with_capacity(len as usize);
            // Boxed, since few requests get this far and each would carry the room for it.
            let read = Box::pin(endpoint.read(file, range.clone(), &mut copy));
            if let Ok(Ok(())) = tokio::time::timeout(2 * delay, read).await {
                break copy;
            }
        }
    };
    let copy = tokio::select! {
        biased;
        outcome = Box::pin(endpoint.read(file, range.clone(), out)) => return outcome,
        copy = hedge => copy,
    };
    out.truncate(before);
    out.extend_from_slice(&copy);
    Ok(())
}
