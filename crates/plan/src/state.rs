//! A loader's position in its data, as saved in checkpoints.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    Cursor, Error, ListingMark, Manifest, MixedInputs, Order, Plan, Result, Resumption, Schedule,
    ShuffleSizes, cursors::Cursors, error::misfit, manifest::short_hex,
};

/// The newest version of the state format.
const VERSION: u64 = 1;
/// A longer description of the order is replaced by its hash, to keep the state small.
const MAX_ORDER_TEXT: usize = 200;
/// Why the same files may give other records than they gave in release 0.1.0.
const CORRECTED_SINCE_RELEASE: &str = "release 0.1.0 saved it, which took for records what is now \
    passed over, such as a Delta table's removed files, subfolders that begin with _, and notes \
    beside the data or inside a tar; if the files are the same, see docs/upgrading.md";

/// What gives a position its meaning. A state loads only where all of it is the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The manifest's fingerprint.
    pub fingerprint: String,
    /// The records that the last ordering stages get: those of the manifest, or of a view or a mix.
    pub records: u64,
    /// The seed.
    pub seed: u64,
    /// The stages that give positions their records, with their defaults filled in.
    pub order: String,
    /// A digest of how the shards are cut into blocks and groups, if the pipeline shuffles. States
    /// and dispatchers of release 0.1.0 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocks: Option<String>,
    /// If the pipeline is a `mix`: what a state needs to know of its inputs.
    #[serde(skip)]
    pub mixed: Option<MixedInputs>,
    /// Its files, if it has any. States and dispatchers of release 0.1.0 do not tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listing: Option<ListingMark>,
    /// The fingerprint in states of release 0.1.0, if [that is another](Manifest::signed_fingerprint).
    #[serde(skip)]
    pub signed_fingerprint: Option<String>,
}

impl Identity {
    /// The identity of an order over all records of `manifest`.
    pub fn new(order: &Order, manifest: &Manifest) -> Self {
        Self::of_view(order, manifest, "source", manifest.records())
    }

    /// The identity of an order over the `records` records that `source` describes.
    pub fn of_view(order: &Order, stored: &Manifest, source: &str, records: u64) -> Self {
        let (stages, blocks) = Self::of_order(order);
        let text = format!("{source}{stages}");
        Self { blocks, ..Self::described(stored.fingerprint(), records, order.seed, text) }
    }

    /// An order's stages as text, and its [`blocks`](Self::blocks).
    pub fn of_order(order: &Order) -> (String, Option<String>) {
        let ShuffleSizes { block, window } = order.sizes();
        let interleave = order.interleave().map(|count| format!(", interleave={count}"));
        let shuffle =
            format!(".shuffle({window}, block_size={block}{})", interleave.unwrap_or_default());
        (
            order.sequence.describe(&shuffle),
            order.sequence.is_shuffled().then(|| order.blocks_digest()),
        )
    }

    /// The identity of the `order` that this text describes.
    pub fn described(fingerprint: String, records: u64, seed: u64, mut order: String) -> Self {
        if order.len() > MAX_ORDER_TEXT {
            order = short_hex(Sha256::new_with_prefix(order));
        }
        Self {
            fingerprint,
            records,
            seed,
            order,
            blocks: None,
            mixed: None,
            listing: None,
            signed_fingerprint: None,
        }
    }
}

impl Plan {
    /// Its stages from the first `shuffle`, `take`, `skip` or `repeat` that no view follows, as text.
    pub fn describe_sequence(&self) -> String {
        self.arrangement.sequence.describe(".shuffle()")
    }

    /// Its `bucket` and the ordering stages after that, as text.
    pub fn describe_buckets(&self) -> String {
        let Some((index, after)) = &self.arrangement.bucket else { return String::new() };
        let crate::Stage::Bucket(bucket) = &self.stages[*index] else { return String::new() };
        format!(".bucket({:?}, {}){}", bucket.field, bucket.size, after.describe(""))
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

/// A position in an epoch. As JSON it is under 1 kB, plus up to 100 bytes for each input of a `mix`.
/// It is the same on every rank, unless the loader takes batches out of order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    version: u64,
    #[serde(flatten)]
    identity: Identity,
    epoch: u64,
    position: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unordered: Option<Unordered>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mix: Option<Cursors>,
}

impl State {
    #[doc(hidden)]
    pub fn new(identity: Identity, cursor: Cursor, unordered: Option<Unordered>) -> Self {
        let (Cursor { epoch, position }, identity) =
            (cursor, Identity { mixed: None, signed_fingerprint: None, ..identity });
        Self { version: VERSION, identity, epoch, position, unordered, mix: None }
    }

    /// The state of a loader of `plan`, which for a `mix` has each input's cursor.
    #[doc(hidden)]
    pub fn of_plan(
        plan: &Plan,
        identity: &Identity,
        cursor: Cursor,
        unordered: Option<Unordered>,
    ) -> Self {
        let mix = identity.mixed.as_ref().and_then(|mixed| Cursors::at(plan, mixed, cursor));
        Self { mix, ..Self::new(identity.clone(), cursor, unordered) }
    }

    /// The files that its loader had.
    #[doc(hidden)]
    pub fn listing(&self) -> Option<&ListingMark> {
        self.identity.listing.as_ref()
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

    /// Where a loader of `plan` resumes, and for a `mix`, how.
    #[doc(hidden)]
    pub fn resume_plan(
        &self,
        plan: &Plan,
        identity: &Identity,
        schedule: &Schedule,
    ) -> Result<Resumption> {
        let (cursor, received) = self.resume(identity, schedule)?;
        let resumption =
            Resumption { cursor, received: received.to_vec(), resumed: None, changes: Vec::new() };
        match self.mix.as_ref().zip(identity.mixed.as_ref()) {
            Some((cursors, mixed)) => cursors.resume(plan, mixed, resumption),
            None => Ok(resumption),
        }
    }

    /// Where a loader resumes, and the steps from there that it has to leave out.
    pub(crate) fn resume(
        &self,
        identity: &Identity,
        schedule: &Schedule,
    ) -> Result<(Cursor, &[u64])> {
        check_version(self.version)?;
        let (mut saved, mut differences) = (self.identity.clone(), Vec::new());
        if identity.signed_fingerprint.as_ref() == Some(&saved.fingerprint) {
            saved.fingerprint.clone_from(&identity.fingerprint);
        }
        let mut compare = |what: &str, saved: String, own: String| {
            if saved != own {
                differences.push(format!("its {what} is {saved}, but this loader's is {own}"));
            }
        };
        let data = |of: &Identity| format!("{} ({} records)", of.fingerprint, of.records);
        // A mixture may have other inputs than before, so its cursors compare them one by one.
        let is_mix = self.mix.is_some() && identity.mixed.is_some();
        if !is_mix {
            compare("data fingerprint", data(&saved), data(identity));
        }
        compare("seed", saved.seed.to_string(), identity.seed.to_string());
        // The shuffle's defaults follow the data, so with other data this would only distract.
        if saved.fingerprint == identity.fingerprint || is_mix {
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
            if let (Some(saved_files), Some(own)) = (&saved.listing, &identity.listing)
                && saved.fingerprint != identity.fingerprint
                && !is_mix
            {
                differences.push(saved_files.describe_change(own));
            }
            // Only states of release 0.1.0 say nothing of their files.
            if saved.listing.is_none()
                && identity.listing.is_some()
                && saved.fingerprint != identity.fingerprint
            {
                differences.push(CORRECTED_SINCE_RELEASE.to_owned());
            }
            return Err(misfit(differences.join("; ")));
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
