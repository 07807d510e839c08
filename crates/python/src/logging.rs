//! Passes Forebay's log lines to Python's `logging`.
//!
//! They queue until a Python thread calls in: a background thread that took the GIL could deadlock
//! with an interpreter that is shutting down.

use std::{fmt::Debug, sync::Once};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

const MAX_QUEUED: usize = 1000;
const LOCK_PATIENCE: std::time::Duration = std::time::Duration::from_millis(10);

static QUEUE: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

struct Queueing;

impl<S: Subscriber> Layer<S> for Queueing {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                message = format!("{value:?}");
            }
        });
        // A forked child may have inherited the lock held.
        if let Some(mut queue) = QUEUE.try_lock_for(LOCK_PATIENCE)
            && queue.len() < MAX_QUEUED
        {
            queue.push((*event.metadata().level(), message));
        }
    }
}

pub(crate) fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let filter = Targets::new().with_target("forebay", Level::INFO);
        let _ = tracing_subscriber::registry().with(Queueing.with_filter(filter)).try_init();
    });
}

/// Logs the queued lines, unless another thread is busy with the queue.
pub(crate) fn flush(py: Python<'_>) -> PyResult<()> {
    let lines = match QUEUE.try_lock() {
        Some(mut queue) => std::mem::take(&mut *queue),
        None => return Ok(()),
    };
    for (level, message) in lines {
        let method = match level {
            Level::ERROR => "error",
            Level::WARN => "warning",
            _ => "info",
        };
        py.import("logging")?
            .call_method1("getLogger", ("forebay",))?
            .call_method1(method, ("%s", message))?;
    }
    Ok(())
}
