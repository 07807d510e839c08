//! Forebay keeps accelerators fed. This crate is its Rust client, and mirrors the Python API.
//!
//! A [`Pipeline`] describes the data and what happens to it. A [`Loader`] reads one, in this
//! process or from a service, as a [`Stream`](Epoch) of batches for each epoch.
//!
//! ```
//! use forebay::{Loader, LoaderOptions, columns::Dense};
//!
//! # futures::executor::block_on(async {
//! let labels = Dense::copy_of(&[0_i64, 1, 2, 3, 4]);
//! let pipeline = forebay::from_arrays([("label", labels)]).shuffle().batch(2);
//! let mut loader = Loader::open(&pipeline, LoaderOptions::new().seed(7)).await?;
//! assert_eq!(loader.len(), Some(3));
//!
//! let (mut epoch, mut sum) = (loader.epoch(), 0);
//! while let Some(batch) = epoch.next().await {
//!     sum += batch?.values::<i64>("label")?.iter().sum::<i64>();
//! }
//! assert_eq!(sum, 10);
//! # Ok::<(), forebay::Error>(())
//! # }).unwrap();
//! ```

pub use forebay_client::sources::*;
pub use forebay_client::{
    Batch, Epoch, Feature, FieldSummary, Limit, Loader, LoaderOptions, Number, Pipeline, Size,
    Stats, load,
};
pub use forebay_plan::{DType, Error, ErrorKind, ErrorOrigin, Field, Result, Schema, Shape, State};

/// The columns of a [`Batch`].
pub mod columns {
    pub use forebay_columns::{Buffer, Column, Dense, Element, Ragged, Strings, Values, Views};
}
