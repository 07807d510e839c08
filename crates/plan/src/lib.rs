//! What an epoch is, as pure functions of plain data. Nothing here does IO.
//!
//! A [`Pipeline`] and a [`Manifest`] give an [`Order`], which maps positions to records. A
//! [`Schedule`] cuts the positions into each rank's batches, and a [`State`] is a place among them.

mod draws;
mod error;
mod job;
mod manifest;
mod pipeline;
mod schema;
mod sequence;
mod text;

pub use draws::{Draws, RecordId, StageKey};
pub use error::{Error, ErrorKind, Result};
pub use job::{Job, JobId};
pub use manifest::{Block, File, Manifest, Shard, Summary};
pub use pipeline::{Args, MAX_STAGES, Pipeline, Source, Stage};
pub use schema::{DType, Field, Schema, Shape};
pub use sequence::{Batching, Sequence};
pub use text::{human_bytes, parse_bytes};
