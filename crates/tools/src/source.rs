//! The data that a command is pointed at.

use std::{pin::pin, time::Duration};

use forebay_formats::{IndexStore, ScanProgress};
use forebay_open::Indexer;
use forebay_plan::{Args, Error, Job, Pipeline, Plan, Result, Source, StageCall};
use forebay_storage::{Allow, Storage, absolute, is_local};

use crate::{
    progress::Progress,
    recognise::{Format, recognise},
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Paths or a pipeline file.
#[derive(clap::Args)]
pub(crate) struct Data {
    /// Files, folders, globs or URLs, or one pipeline file ending in .toml
    #[arg(required = true, value_name = "PATHS")]
    paths: Vec<String>,
    /// How to read the paths [default: recognised from their names or content]
    #[arg(long)]
    format: Option<Format>,
}

impl Data {
    pub fn is_pipeline_file(&self) -> bool {
        let is_toml = |path: &str| is_local(path) && path.to_ascii_lowercase().ends_with(".toml");
        self.format.is_none() && matches!(&self.paths[..], [path] if is_toml(path))
    }

    /// The file's pipeline, or one that only reads the paths.
    pub async fn pipeline(&self, storage: &Storage) -> Result<Pipeline> {
        if self.is_pipeline_file() {
            return Ok(forebay_client::load(&self.paths[0])?.definition().clone());
        }
        let format = match self.format {
            Some(format) => format,
            None => recognise(&self.paths, storage).await?,
        };
        let source = Source { paths: self.paths.clone(), format: format.into(), skip_errors: None };
        Ok(source.to_pipeline())
    }
}

/// Lists and indexes a pipeline's data, showing progress.
pub(crate) async fn open(
    mut pipeline: Pipeline,
    seed: u64,
    storage: &Storage,
    indexes: &IndexStore,
) -> Result<Job> {
    for path in &mut pipeline.source.paths {
        *path = absolute(path)?;
    }
    let plan = Plan::new(pipeline)?;
    let files = forebay_open::list(&plan, storage, &Allow::all()).await?;
    let (scanner, progress) = (forebay_client::default_scanner(storage), ScanProgress::default());
    let indexer = Indexer { storage, indexes, scanner: &scanner, progress: &progress };
    let mut opening = pin!(indexer.open(plan, files, seed));
    let bar = Progress::new("indexing", "byte", 0);
    loop {
        if let Ok(job) = tokio::time::timeout(PROGRESS_INTERVAL, &mut opening).await {
            return job;
        }
        let counts = progress.counts();
        bar.set_described(counts.bytes_scanned, counts.bytes, || counts.to_string());
    }
}

/// The pipeline without the stages that have no say in how its files are indexed.
pub(crate) fn source_only(pipeline: &Pipeline) -> Result<Pipeline> {
    Ok(Plan::new(pipeline.clone())?.source().to_pipeline())
}

pub(crate) fn stage<const N: usize>(kind: &str, args: [(&str, toml::Value); N]) -> StageCall {
    StageCall { kind: kind.into(), args: table(args) }
}

pub(crate) fn table<const N: usize>(entries: [(&str, toml::Value); N]) -> Args {
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// Dimensions, as a stage takes them.
pub(crate) fn shape(dims: &[usize]) -> toml::Value {
    dims.iter().map(|&dim| dim as i64).collect::<Vec<_>>().into()
}

/// The error for a local file that cannot be written.
pub(crate) fn unwritable(path: impl AsRef<std::path::Path>, error: std::io::Error) -> Error {
    Error::unavailable(format!("cannot write: {error}")).in_file(path.as_ref().to_string_lossy())
}
