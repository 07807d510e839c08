//! Everything that a worker needs to make any batch.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, Manifest, Pipeline, Result, manifest::short_hex};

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
    /// The pipeline, with everything that was to be inferred filled in.
    #[serde(with = "as_toml")]
    pub pipeline: Pipeline,
    /// The data.
    pub manifest: Manifest,
    /// The root of the order and of every random draw.
    pub seed: u64,
    /// The version of the pixel kernels. A worker with another one refuses the job.
    pub kernel_version: u32,
}

impl Job {
    /// The job's name, and its definition as the dispatcher sends it to workers.
    pub fn encode(&self) -> (JobId, Vec<u8>) {
        let definition = serde_json::to_vec(self).expect("a job has only string keys");
        (short_hex(Sha256::new_with_prefix(&definition)).as_str().into(), definition)
    }

    /// Reads a definition from [`Job::encode`].
    pub fn decode(definition: &[u8]) -> Result<Self> {
        serde_json::from_slice(definition).map_err(|error| {
            Error::pipeline(format!(
                "this worker cannot read the job's definition ({error}); run the same release of \
                 Forebay on the dispatcher and the workers"
            ))
        })
    }
}

/// JSON has no NaN or infinity, which arguments may hold.
mod as_toml {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use crate::Pipeline;

    pub fn serialize<S: Serializer>(pipeline: &Pipeline, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(&pipeline.to_toml())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Pipeline, D::Error> {
        Pipeline::from_toml(&String::deserialize(input)?).map_err(D::Error::custom)
    }
}
