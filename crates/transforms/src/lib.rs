//! What happens to records: every per-record stage, the type checks and the planner.
//!
//! [`check`] finds a plan's mistakes with no IO. [`Program::compile`] rewrites it into passes
//! that give the same bytes for less work. A batch is made by [`Program::run`] on each of its
//! parts, then [`Program::collate`], then [`Program::finish`] on the trainer.
//!
//! `forebay_plan::stages` declares each stage, and a file in `stages/` carries it out.

mod args;
mod batch;
mod checker;
mod context;
mod convert;
mod cost;
mod example;
mod flat;
mod ids;
mod image;
mod literal;
mod measurement;
mod op;
mod planner;
mod program;
mod rows;
mod scope;
mod section;
mod stages;
#[cfg(test)]
mod tests;
mod timings;
mod token_fields;
mod token_rows;
mod tokenizers;

pub use checker::{check, check_names, fields_need_measuring};
pub use context::Context;
pub use convert::Lookup;
pub use cost::Cost;
pub use example::infer_features;
pub use forebay_image::KERNEL_VERSION;
pub use measurement::{MeasurementBuilder, too_many_classes};
pub use program::{Leg, Phase, Program};
pub use stages::{
    load_file::Load,
    lookup::check_vocabulary,
    map::{Fault, Functions, Map, Purpose},
    pack_sequences::{Cut, list_len},
    sliding_window::slide,
};
pub use timings::timed_stages;
pub use tokenizers::tokenizer;

/// The most bytes that a stage may make of one field of one record.
pub const MAX_VALUE_BYTES: usize = 1 << 30;
