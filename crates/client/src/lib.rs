//! The loader, embedded or reading from a service.
//!
//! [`Loader`] knows epochs, states and waiting. It takes batches from [`Steps`], which one of two
//! feeds fills: an engine in this process, or workers as a
//! [`ReaderCore`](forebay_cores::reader::ReaderCore) directs.

mod arrays;
mod embedded;
mod epochs;
mod explain;
mod feed;
mod loader;
mod local_opener;
mod local_ranks;
mod look;
mod opening;
mod options;
mod pace;
mod pipeline;
mod python;
mod receipts;
mod remote;
mod report;
mod run_name;
mod runtime;
mod skipped;
pub mod sources;
mod stages;
mod stats;
mod waiting;

use forebay_cores::reader::Steps;

pub use embedded::default_scanner;
pub use epochs::Ticket;
pub use loader::{Batch, Epoch, Loader, Peeked};
pub use local_opener::LocalOpener;
pub use look::{FieldSummary, Look, Number};
pub use options::LoaderOptions;
pub use pipeline::{Pipeline, load};
pub use stages::{Feature, Size};
pub use stats::{Limit, Stats};
