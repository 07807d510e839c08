//! The decisions of the dispatcher, the worker, the worker's peers and the reader.
//!
//! Each core is a plain state machine: events go in through `handle_*` methods, and actions come
//! out. This crate has no sockets, threads or clock, so a simulation can drive them all.

pub mod dispatcher;
pub mod peers;
pub mod reader;
pub mod worker;
