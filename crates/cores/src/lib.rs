//! The decisions of the dispatcher, the worker and the reader.
//!
//! Each core is a plain state machine: events go in through `handle_*` methods, and actions come
//! out. This crate has no sockets, threads or clock, so a simulation can drive all three.

pub mod dispatcher;
pub mod reader;
pub mod worker;
