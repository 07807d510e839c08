//! What an epoch is, as pure functions of plain data. Nothing here does IO.
//!
//! A [`Pipeline`] and a [`Manifest`] give an [`Order`], which maps positions to records. A
//! [`Schedule`] cuts the positions into each rank's batches, and a [`State`] is a place among them.

mod draws;
mod error;
mod grain;
mod group;
mod job;
mod manifest;
mod order;
mod permutation;
mod pipeline;
mod schedule;
mod schema;
mod sequence;
mod state;
mod text;

pub use draws::{Draws, RecordId, StageKey};
pub use error::{Error, ErrorKind, Result};
pub use grain::Grain;
pub use job::{Job, JobId};
pub use manifest::{Block, File, Manifest, Shard, Summary};
pub use order::{Order, Piece, Window, WindowId};
pub use pipeline::{Args, MAX_STAGES, Pipeline, Source, Stage};
pub use schedule::{Cursor, Layout, Schedule, Span};
pub use schema::{DType, Field, Schema, Shape};
pub use sequence::{Batching, Sequence};
pub use state::{Identity, State, Unordered};
pub use text::{human_bytes, parse_bytes};

#[cfg(test)]
mod properties;
