//! Everything that a worker needs to make any batch.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Error, Manifest, Plan, Result, digest};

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

/// A pipeline, its data and a seed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The pipeline. Everything that was to be inferred is filled in before a job runs.
    #[serde(rename = "pipeline", with = "as_toml")]
    pub plan: Plan,
    /// The data.
    pub manifest: Arc<Manifest>,
    /// The root of the order and of every random draw.
    pub seed: u64,
    /// The version of the pixel kernels. A worker with another one refuses the job.
    pub kernel_version: u32,
}

impl Job {
    /// The job's name. It is the same however the pipeline is spelled.
    pub fn id(&self) -> JobId {
        let pipeline = self.plan.normalized().to_toml();
        digest(&(pipeline, &self.manifest, self.seed, self.kernel_version)).as_str().into()
    }

    /// The name that release 0.1.0 gave the job, which depends on the spelling. Pack ledgers
    /// hold this, and so does a reader whose dispatcher is upgraded while it runs.
    pub fn legacy_id(&self) -> JobId {
        digest(self).as_str().into()
    }

    /// The job's definition, as the dispatcher sends it to workers.
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a job has only string keys")
    }

    /// Reads a definition from [`Job::encode`].
    pub fn decode(definition: &[u8]) -> Result<Self> {
        serde_json::from_slice(definition).map_err(|error| {
            Error::pipeline(format!(
                "this worker cannot read the job's definition ({error}); run the same release of \
                 Forebay on the dispatcher and the workers"
            ))
            .caused_by(error)
        })
    }
}

/// JSON has no NaN or infinity, which arguments may hold.
mod as_toml {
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
        Job { plan: Plan::from_toml(&text).unwrap(), manifest, seed, kernel_version: 1 }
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
