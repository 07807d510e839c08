//! Everything that a worker needs to make any batch.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Assets, Error, Manifest, Plan, Result, View, digest};

/// The hash of a [`Job`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(Arc<str>);

impl From<&str> for JobId {
    fn from(id: &str) -> Self {
        Self(id.into())
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The data of one [branch](Plan::branches).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Data {
    /// The stored records.
    pub manifest: Arc<Manifest>,
    /// What the branch's stages keep of them.
    #[serde(default, skip_serializing_if = "View::is_empty")]
    pub view: Arc<View>,
}

impl From<Arc<Manifest>> for Data {
    fn from(manifest: Arc<Manifest>) -> Self {
        Self { manifest, view: Arc::default() }
    }
}

/// What a dispatcher adds to a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceTerms {
    /// If the job reads the files that records name: the prefixes that those have to lie under.
    pub allow: Option<Vec<String>>,
    /// A digest of the trainer's Python modules, so that other code makes another job.
    pub code: Option<String>,
    /// The team whose token opened it. Teams never share a job.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub team: String,
}

impl ServiceTerms {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A pipeline, its data and a seed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "Definition", from = "Definition")]
pub struct Job {
    /// The pipeline. Everything that was to be inferred is filled in before a job runs.
    pub plan: Plan,
    /// The data of each of its branches.
    pub data: Vec<Data>,
    /// The root of the order and of every random draw.
    pub seed: u64,
    /// The version of the pixel kernels. A worker with another one refuses the job.
    pub kernel_version: u32,
    /// Empty unless it runs on a service.
    pub terms: ServiceTerms,
}

/// A job on the wire. For one source with no view, this is as release 0.1.0 had it.
#[derive(Serialize, Deserialize)]
struct Definition {
    #[serde(with = "as_toml")]
    pipeline: Plan,
    manifest: Arc<Manifest>,
    seed: u64,
    kernel_version: u32,
    #[serde(default, skip_serializing_if = "View::is_empty")]
    view: Arc<View>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_branches: Vec<Data>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    assets: Assets,
    #[serde(default, skip_serializing_if = "ServiceTerms::is_empty")]
    terms: ServiceTerms,
}

impl From<Job> for Definition {
    fn from(Job { plan, mut data, seed, kernel_version, terms }: Job) -> Self {
        let Data { manifest, view } = data.remove(0);
        let assets = Arc::clone(plan.assets());
        Self {
            pipeline: plan,
            manifest,
            seed,
            kernel_version,
            view,
            other_branches: data,
            assets,
            terms,
        }
    }
}

impl From<Definition> for Job {
    fn from(definition: Definition) -> Self {
        let Definition { pipeline, manifest, seed, kernel_version, view, terms, .. } = definition;
        let mut data = definition.other_branches;
        data.insert(0, Data { manifest, view });
        Self { plan: pipeline.with_assets(definition.assets), data, seed, kernel_version, terms }
    }
}

impl Job {
    /// A job over all the records of one source.
    pub fn new(plan: Plan, manifest: Arc<Manifest>, seed: u64, kernel_version: u32) -> Self {
        Self {
            plan,
            data: vec![manifest.into()],
            seed,
            kernel_version,
            terms: ServiceTerms::default(),
        }
    }

    /// The stored records of its first branch, which is the only one unless it combines inputs.
    pub fn manifest(&self) -> &Arc<Manifest> {
        &self.data[0].manifest
    }

    /// The deepest folder that holds every shard of every branch.
    pub fn root(&self) -> &str {
        crate::manifest::common_folder(self.data.iter().map(|data| data.manifest.root()))
    }

    /// The stored records of each branch.
    pub fn record_counts(&self) -> Vec<u64> {
        self.data.iter().map(|data| data.manifest.records()).collect()
    }

    /// The job's name. It is the same however the pipeline is spelled. A URL that is signed again
    /// makes another job, or workers would go on with the signature that has expired.
    pub fn id(&self) -> JobId {
        let mut pipeline = self.plan.normalized().to_toml();
        pipeline.extend(self.plan.assets().values().map(|asset| asset.digest()));
        pipeline.extend(self.terms.code.as_deref());
        if !self.terms.team.is_empty() {
            pipeline += &format!("\nteam {}", self.terms.team);
        }
        digest(&(pipeline, self.unpinned_data(), self.seed, self.kernel_version)).as_str().into()
    }

    /// The name that release 0.1.0 gave the job, which depends on the spelling. Pack ledgers
    /// hold this, and so does a reader whose dispatcher is upgraded while it runs.
    pub fn legacy_id(&self) -> JobId {
        digest(&Self { data: self.unpinned_data(), ..self.clone() }).as_str().into()
    }

    /// A commit that leaves a job's files alone must not rename it, or its readers could not open
    /// it again after the dispatcher restarts.
    fn unpinned_data(&self) -> Vec<Data> {
        let unpin = |data: &Data| Data { manifest: data.manifest.unpinned(), ..data.clone() };
        self.data.iter().map(unpin).collect()
    }

    /// The job's definition, as the dispatcher sends it to workers.
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a job has only string keys")
    }

    /// Reads a definition from [`Job::encode`].
    pub fn decode(definition: &[u8]) -> Result<Self> {
        decode_definition(definition)
    }
}

/// Reads the JSON of something that the dispatcher gives a worker to do.
pub fn decode_definition<T: DeserializeOwned>(definition: &[u8]) -> Result<T> {
    serde_json::from_slice(definition).map_err(|error| {
        Error::pipeline(format!(
            "this worker cannot read the job's definition ({error}); run the same release of \
             Forebay on the dispatcher and the workers"
        ))
        .caused_by(error)
    })
}

/// Serialises a plan as a pipeline file, since JSON has no NaN or infinity, which arguments may hold.
#[allow(missing_docs)]
pub mod as_toml {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use crate::Plan;

    pub fn serialize<S: Serializer>(plan: &Plan, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(&plan.pipeline().to_toml())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Plan, D::Error> {
        Plan::from_toml(&String::deserialize(input)?).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(decode_image: &str, seed: u64) -> Job {
        let text = format!(
            "source = {{ kind = 'read_files', paths = 'a' }}\n\
             stage = [{{ kind = 'decode_image', {decode_image} }}]"
        );
        let manifest = Arc::new(Manifest::of_counts(&[1, 1], 10));
        Job::new(Plan::from_toml(&text).unwrap(), manifest, seed, 1)
    }

    #[test]
    fn the_id_follows_the_meaning_and_not_the_spelling() {
        let id = job("field = 'data'", 0).id();
        assert_eq!(job("mode = 'rgb', field = 'data'", 0).id(), id);
        assert_ne!(job("field = 'data', mode = 'gray'", 0).id(), id);
        assert_ne!(job("field = 'data'", 1).id(), id);
        assert_eq!(Job::decode(&job("field = 'data'", 0).encode()).unwrap().id(), id);
    }
}
