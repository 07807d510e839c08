//! The loader, embedded or reading from a service.
//!
//! [`Loader`] knows epochs, states and waiting. It takes batches from [`Steps`], which one of two
//! feeds fills: an engine in this process, or workers as [`remote::Core`] directs.

mod arrays;
mod embedded;
mod feed;
mod loader;
mod options;
mod pipeline;
mod prefetch;
pub mod remote;
mod runtime;
pub mod sources;
mod stages;
mod steps;
mod waiting;

pub use loader::{Batch, Epoch, Loader, Stats};
pub use options::LoaderOptions;
pub use pipeline::{Pipeline, load};
pub use stages::{Feature, Size};
pub use steps::Steps;
