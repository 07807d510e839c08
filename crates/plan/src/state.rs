//! A loader's position in its data, as saved in checkpoints.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    Cursor, Error, Manifest, Order, Result, Schedule, ShuffleSizes, manifest::short_hex,
    sequence::Slice,
};

/// The newest version of the state format.
const VERSION: u64 = 1;
/// A longer description of the order is replaced by its hash, to keep the state small.
const MAX_ORDER_TEXT: usize = 200;

/// What gives a position its meaning. A state loads only where all of it is the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The manifest's fingerprint.
    pub fingerprint: String,
    /// The records in the manifest.
    pub records: u64,
    /// The seed.
    pub seed: u64,
    /// The stages that give positions their records, with their defaults filled in.
    pub order: String,
    /// A digest of how the shards are cut into blocks and groups, if the pipeline shuffles. States
    /// and dispatchers of release 0.1.0 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocks: Option<String>,
}

impl Identity {
    /// The identity of an order over `manifest`.
    pub fn new(of: &Order, manifest: &Manifest) -> Self {
        let slice = |Slice { skip, take }| {
            let skip = if skip > 0 { format!(".skip({skip})") } else { String::new() };
            skip + &take.map(|take| format!(".take({take})")).unwrap_or_default()
        };
        let sequence = &of.sequence;
        let mut order = format!("source{}", slice(sequence.subset));
        if sequence.is_shuffled() {
            let ShuffleSizes { block, window } = of.sizes();
            order += &format!(".shuffle({window}, block_size={block}");
            if let Some(interleave) = of.interleave() {
                order += &format!(", interleave={interleave}");
            }
            order += &format!("){}", slice(sequence.pass));
        }
        for repeat in &sequence.repeats {
            let count = repeat.count.map(|count| count.to_string()).unwrap_or_default();
            order += &format!(".repeat({count}){}", slice(repeat.slice));
        }
        if let Some(rounds) = sequence.rounds {
            order += &format!(
                ".batch().repeat({})",
                rounds.count.map(|count| count.to_string()).unwrap_or_default()
            );
        }
        if order.len() > MAX_ORDER_TEXT {
            order = short_hex(Sha256::new_with_prefix(order));
        }
        Self {
            fingerprint: manifest.fingerprint(),
            records: manifest.records(),
            seed: of.seed,
            order,
            blocks: sequence.is_shuffled().then(|| of.blocks_digest()),
        }
    }
}

/// What a loader that takes batches out of order has to remember besides.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unordered {
    rank: u64,
    world_size: u64,
    batch_size: u64,
    /// The steps already received, counted from the state's position.
    received: Vec<u64>,
}

impl Unordered {
    /// The steps `received` under this schedule.
    pub fn new(schedule: &Schedule, received: Vec<u64>) -> Self {
        let layout = schedule.layout();
        let batch_size = schedule.batch_size();
        Self { rank: layout.rank, world_size: layout.world_size, batch_size, received }
    }
}

/// A position in an epoch. It is under 1 kB as JSON, and the same on every rank unless the loader
/// takes batches out of order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    version: u64,
    #[serde(flatten)]
    identity: Identity,
    epoch: u64,
    position: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unordered: Option<Unordered>,
}

impl State {
    #[doc(hidden)]
    pub fn new(identity: Identity, cursor: Cursor, unordered: Option<Unordered>) -> Self {
        Self {
            version: VERSION,
            identity,
            epoch: cursor.epoch,
            position: cursor.position,
            unordered,
        }
    }

    /// The state as JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a state has only string keys")
    }

    /// Reads a state saved by this release or an earlier one.
    pub fn from_json(text: &str) -> Result<Self> {
        let invalid =
            |error| Error::state(format!("this is not a Forebay loader's state: {error}"));
        let value: serde_json::Value = serde_json::from_str(text).map_err(invalid)?;
        if let Some(version) = value["version"].as_u64() {
            check_version(version)?;
        }
        serde_json::from_value(value).map_err(invalid)
    }

    /// Where a loader resumes, and the steps from there that it has to leave out.
    #[doc(hidden)]
    pub fn resume(&self, identity: &Identity, schedule: &Schedule) -> Result<(Cursor, &[u64])> {
        check_version(self.version)?;
        let (saved, mut differences) = (&self.identity, Vec::new());
        let mut compare = |what: &str, saved: String, own: String| {
            if saved != own {
                differences.push(format!("its {what} is {saved}, but this loader's is {own}"));
            }
        };
        let data = |of: &Identity| format!("{} ({} records)", of.fingerprint, of.records);
        compare("data fingerprint", data(saved), data(identity));
        compare("seed", saved.seed.to_string(), identity.seed.to_string());
        // The shuffle's defaults follow the data, so with other data this would only distract.
        if saved.fingerprint == identity.fingerprint {
            compare("order", saved.order.clone(), identity.order.clone());
        }
        if let Some(saved) = &self.unordered {
            let layout = |of: &Unordered| {
                format!("rank {} of {} with batches of {}", of.rank, of.world_size, of.batch_size)
            };
            let own = Unordered::new(schedule, Vec::new());
            compare("layout, which deterministic=False fixes,", layout(saved), layout(&own));
        }
        if let (Some(saved), Some(own)) = (&saved.blocks, &identity.blocks)
            && saved != own
            && differences.is_empty()
        {
            differences.push(
                "its order is another, because the shards were cut into other blocks or groups; \
                 read the same columns from files with the same row groups and compression"
                    .to_owned(),
            );
        }
        if !differences.is_empty() {
            let differences = differences.join("; ");
            return Err(Error::state(format!("the state does not fit this loader: {differences}")));
        }
        let received = self.unordered.as_ref().map_or(&[][..], |unordered| &unordered.received);
        Ok((Cursor { epoch: self.epoch, position: self.position }, received))
    }
}

fn check_version(version: u64) -> Result<()> {
    if (1..=VERSION).contains(&version) {
        return Ok(());
    }
    Err(Error::state(format!(
        "state version {version} is unknown; this release reads up to {VERSION}, so upgrade Forebay"
    )))
}
