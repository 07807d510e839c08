//! The commands that look at data and rewrite it. Each is a file with its arguments and a `run`.

mod bench;
mod index;
mod inspect;
mod pack;
mod preview;
mod progress;
mod recognise;
mod source;
mod text;
mod views;

use forebay_plan::Result;
use forebay_storage::Storage;
use futures::future::LocalBoxFuture;

/// One of these commands.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what is in a data set, and a pipeline to start from
    Inspect(inspect::Arguments),
    /// Index a data set, and count what its pipeline keeps, so that training starts at once
    Index(index::Arguments),
    /// Rewrite a data set as large TFRecord shards
    Pack(pack::Arguments),
    /// Show what the model will see: a grid of images, or tokens as text
    Preview(preview::Arguments),
    /// Run a pipeline alone, and show its rate and what limits it
    Bench(bench::Arguments),
}

impl Command {
    /// Runs it, and returns its exit status.
    pub fn run(self) -> LocalBoxFuture<'static, Result<u8>> {
        Box::pin(async move {
            let storage = Storage::new(tokio::runtime::Handle::current());
            match self {
                Self::Inspect(arguments) => inspect::run(arguments, &storage).await?,
                Self::Index(arguments) => index::run(arguments, &storage).await?,
                Self::Pack(arguments) => pack::run(arguments, &storage).await?,
                Self::Preview(arguments) => preview::run(arguments, &storage).await?,
                Self::Bench(arguments) => bench::run(arguments, &storage).await?,
            }
            Ok(0)
        })
    }
}
