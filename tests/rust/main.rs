//! Whole-system tests in Rust. They share one binary, as each binary costs a link.

mod client;
mod release;
mod simulation;
