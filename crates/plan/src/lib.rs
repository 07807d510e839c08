//! What an epoch is, as pure functions of plain data. Nothing here does IO.
//!
//! A [`Pipeline`] is what a user wrote, and a [`Plan`] is the same parsed into types. A plan and a
//! [`Manifest`] give an [`Order`], which maps positions to records. A [`Schedule`] cuts the
//! positions into each rank's batches, and a [`State`] is one of those positions, saved.
//!
//! A [`View`] may narrow the records before they are ordered, and a [`Sampler`] combines several
//! orders into one.

mod arguments;
mod arrangement;
mod assets;
mod branches;
mod buckets;
mod bundles;
mod cache_rules;
mod causes;
mod cursors;
mod dealer;
mod draws;
mod encoding;
mod error;
mod group;
mod job;
mod listing;
mod manifest;
mod mix_options;
mod mixing;
mod mixture;
mod order;
mod permutation;
mod pipeline;
mod plan;
mod recent;
mod runs;
mod sampler;
mod schedule;
mod schema;
mod sequence;
mod shuffle_sizes;
mod signatures;
pub mod sources;
mod stage_order;
mod stage_place;
pub mod stages;
mod state;
mod text;
pub mod view;
mod weights;
mod window;

pub use arguments::{Args, Argument, Arguments, Signature};
pub use arrangement::ViewStage;
pub use assets::{Asset, Assets};
pub use branches::Branch;
pub use bundles::Bundle;
pub use causes::causes;
pub use cursors::{MixedInputs, Resumption};
pub use draws::{Draws, RecordId, StageKey};
pub use encoding::{DecodedText, decode_text, strip_byte_order_mark};
pub use error::{Error, ErrorKind, ErrorOrigin, Result};
pub use job::{Data, Job, JobId, ServiceTerms, as_toml, decode_definition};
pub use listing::{ListingMark, name_hash};
pub use manifest::{Block, File, Manifest, Shard, Summary, digest};
pub use mixing::Mixing;
pub use mixture::Mixture;
pub use order::Order;
pub use pipeline::{InputCall, MAX_STAGES, Pipeline, SourceCall, StageCall};
pub use plan::{Input, Plan, allows_module};
pub use sampler::{Buckets, InputOrder, InputPosition, Sampler, Sizes, pool_around};
pub use schedule::{Cursor, Layout, Schedule, Span};
pub use schema::{DType, Field, Schema, Shape};
pub use sequence::Sequence;
pub use shuffle_sizes::ShuffleSizes;
pub use signatures::{hide_secrets, shown_url, unsigned_url};
pub use sources::Source;
pub use stage_place::StagePlace;
pub use stages::Stage;
pub use state::{Identity, State, Unordered};
pub use text::{human_bytes, parse_bytes};
pub use view::View;
pub use weights::{Resumed, Weights};
pub use window::{Piece, Slot, Unit, Window, WindowId};

#[cfg(test)]
mod properties;
