//! Whole-system tests in Rust. They share one binary, as each binary costs a link.

mod client;
mod composed;
mod look;
mod release;
mod simulation;
