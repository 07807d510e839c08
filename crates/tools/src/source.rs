//! The data that a command is pointed at.

use std::{pin::pin, time::Duration};

use forebay_client::{LoaderOptions, LocalOpener};
use forebay_formats::ScanProgress;
use forebay_plan::{Args, Error, Job, Pipeline, Plan, Result, StageCall};
use forebay_storage::{Storage, absolute};

use crate::{
    progress::Progress,
    recognise::{self, Format},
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
        let is_toml = |path: &str| path.to_ascii_lowercase().ends_with(".toml");
        self.format.is_none() && matches!(&self.paths[..], [path] if is_toml(path))
    }

    /// The file's pipeline, or one that only reads the paths.
    pub async fn pipeline(&self, storage: &Storage) -> Result<Pipeline> {
        if self.is_pipeline_file() {
            return Ok(forebay_client::load(&self.paths[0])?.definition().clone());
        }
        Ok(recognise::source(&self.paths, self.format, storage).await?.to_pipeline())
    }
}

/// The options of the only rank, in this process. `index` is where indexes and measurements are kept.
pub(crate) fn options(index: Option<&str>) -> LoaderOptions {
    let options = LoaderOptions::new().service("").rank(0, 1);
    match index {
        Some(index) => options.index(index),
        None => options,
    }
}

/// Lists, indexes and measures a pipeline's data, showing progress.
pub(crate) async fn open(
    pipeline: Pipeline,
    options: &LoaderOptions,
    storage: &Storage,
) -> Result<Job> {
    let plan = Plan::new(pipeline.clone())?.map_paths(absolute)?;
    let pipeline = &forebay_client::Pipeline::from_parts(pipeline, None);
    let (scanner, progress) = (&forebay_client::default_scanner(storage), &ScanProgress::default());
    let opener = LocalOpener { pipeline, options, storage, scanner, progress };
    let mut opening = pin!(opener.open(plan));
    let (scan_bar, mut measuring_bar) = (Progress::new("indexing", "byte", 0), None);
    loop {
        if let Ok(job) = tokio::time::timeout(PROGRESS_INTERVAL, &mut opening).await {
            return job;
        }
        let counts = progress.counts();
        if counts.records_to_measure == 0 {
            scan_bar.set_described(counts.bytes_scanned, counts.bytes, || counts.to_string());
        } else {
            let bar = measuring_bar.get_or_insert_with(|| {
                Progress::new("measuring", "record", counts.records_measured)
            });
            bar.set(counts.records_measured, counts.records_to_measure);
        }
    }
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
