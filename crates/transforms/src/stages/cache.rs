//! `cache`: marks where records may be kept. The engine keeps them.

use forebay_plan::{Error, Pipeline, Result, Stage};
use serde::Deserialize;

use crate::{args::ensure, op::Op, scope::Scope};

/// The `cache` stage.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cache {
    /// The folder or URL that holds the entries. With none they stay in memory.
    pub path: Option<String>,
    /// The user's name for what Forebay cannot see: the code of the functions before it.
    pub version: Option<Version>,
    /// Its place in the pipeline, from 0.
    #[serde(skip)]
    pub stage: usize,
}

/// The `version` of a cache.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "version must be a string or a whole number")]
#[allow(missing_docs)]
pub enum Version {
    Text(String),
    Number(i64),
}

pub(super) fn plan(stage: &Stage, _: &mut Scope) -> Result<Op> {
    let Cache { path, .. } = stage.args()?;
    ensure(path.as_deref() != Some(""), "path is empty; leave it out to cache in memory")?;
    Ok(Op::Nothing)
}

impl Cache {
    /// The pipeline's cache, if it has one that could change no byte.
    pub fn of(pipeline: &Pipeline) -> Result<Option<Self>> {
        let stages = pipeline.stages.iter().enumerate();
        let mut caches = stages.filter(|(_, stage)| stage.kind == "cache");
        let Some((index, stage)) = caches.next() else { return Ok(None) };
        if let Some((index, second)) = caches.next() {
            return Err(second.blame(index, Error::pipeline("one is enough; keep the later one")));
        }
        let cache = stage.args().map(|cache| Self { stage: index, ..cache });
        let cache = cache.and_then(|cache| cache.check(pipeline).map(|()| cache));
        cache.map(Some).map_err(|error| stage.blame(index, error))
    }

    fn check(&self, pipeline: &Pipeline) -> Result<()> {
        let unversioned = self.path.is_some() && self.version.is_none();
        let mut batched = false;
        for (index, Stage { kind, .. }) in pipeline.stages[..self.stage].iter().enumerate() {
            batched |= kind == "batch";
            let problem = match kind.as_str() {
                kind if super::RANDOM.contains(&kind) => return Err(frozen(kind, index)),
                "map" if batched => "gets batches, and a cache holds records; move cache before it",
                "map" if unversioned => {
                    "runs code whose changes Forebay cannot see; pass version=, and change that \
                     whenever the function changes"
                }
                _ => continue,
            };
            return Err(Error::pipeline(format!("{kind} (stage {}) {problem}", index + 1)));
        }
        ensure(
            !unversioned || pipeline.source.kind != "from_arrays",
            "arrays have no version tag; pass version=, and change that whenever they change",
        )
    }
}

/// The error for a cache that follows a random stage.
pub(crate) fn frozen(kind: &str, index: usize) -> Error {
    Error::pipeline(format!(
        "{kind} (stage {}) is random, so every epoch would get the same draws; move cache before it",
        index + 1
    ))
}
