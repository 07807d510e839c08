//! Feeds a loader from a service.
//!
//! [`ReaderCore`](forebay_cores::reader::ReaderCore) makes every decision, and has no sockets or
//! clock. The driver here tells it what happens on real connections, and carries out its actions.

mod driver;
mod finisher;
mod local_threads;
mod traces;

pub(crate) use driver::Remote;
