//! `forebay-pack.json`: what a folder of packed shards holds, and how far packing has got.

use forebay_plan::{Error, ErrorKind, Field, Manifest, Result, Shape};
use forebay_storage::Storage;
use serde::{Deserialize, Serialize};

/// The ledger's name, in the folder of its shards.
pub const NAME: &str = "forebay-pack.json";
const VERSION: u64 = 1;

/// Rewritten after each shard, so it never lists one that is not whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// The version of this format.
    pub version: u64,
    /// Whether every record has been written.
    pub complete: bool,
    /// An image folder's labels, by number.
    pub classes: Vec<String>,
    /// Empty if the records were copied as they were.
    pub fields: Vec<StoredField>,
    /// Names the source, every setting that has a say in the shards' bytes, and the kind of shuffle.
    pub recipe: String,
    /// Where an unfinished run goes on.
    pub next: ResumePoint,
    /// The shards so far, in order.
    pub shards: Vec<WrittenShard>,
}

/// How a field is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredField {
    /// The field as it was before packing.
    #[serde(flatten)]
    pub field: Field,
    /// Whether its numbers are one string of little-endian bytes.
    pub raw: bool,
    /// Whether some record lacks it.
    pub missing: bool,
}

/// A point between two packed records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResumePoint {
    /// The position from which a run reads to get there.
    pub position: u64,
    /// How many of the records that it then makes come before the point.
    pub taken: usize,
}

/// A shard that is whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WrittenShard {
    /// Its file's name.
    pub name: String,
    /// The records in it.
    pub records: u64,
    /// Its file's size.
    pub bytes: u64,
}

impl StoredField {
    /// The feature that holds each record's dimensions, if the schema does not tell them.
    pub fn shape_feature(&self) -> Option<String> {
        shape_feature(&self.field)
    }
}

pub(super) fn shape_feature(Field { name, shape, .. }: &Field) -> Option<String> {
    let is_plain_list = matches!(shape, Shape::Ragged(item) if item.is_empty());
    (shape.dims().is_none() && !is_plain_list).then(|| format!("{name}.shape"))
}

impl Ledger {
    /// The ledger of a run that has written nothing yet.
    pub fn new(recipe: String, classes: Vec<String>, fields: Vec<StoredField>) -> Self {
        let (next, shards) = (ResumePoint::default(), Vec::new());
        Self { version: VERSION, complete: false, classes, fields, recipe, next, shards }
    }

    /// The ledger of a data set's shards, if `pack` wrote them or is writing them.
    pub async fn of(manifest: &Manifest, storage: &Storage) -> Result<Option<Self>> {
        let Some(first) = manifest.shards.first().map(|shard| &shard.file) else { return Ok(None) };
        let root = manifest.root();
        let name = &first.url[root.len()..];
        // Going by the name spares every other data set a request.
        if !name.starts_with("part-") {
            return Ok(None);
        }
        let ledger = Self::load(root.trim_end_matches('/'), storage).await?;
        let is_first = |shard: &WrittenShard| shard.name == name && shard.bytes == first.size;
        Ok(ledger.filter(|ledger| !ledger.complete || ledger.shards.iter().any(is_first)))
    }

    /// The ledger in `folder`, if there is one.
    pub async fn load(folder: &str, storage: &Storage) -> Result<Option<Self>> {
        let url = format!("{folder}/{NAME}");
        let bytes = storage.get(&url).await?;
        bytes.map(|bytes| Self::decode(&bytes).map_err(|error| error.in_file(url))).transpose()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged = |error: serde_json::Error| {
            let message = format!("this is damaged ({error}); pack again with --overwrite");
            Error::data(message).caused_by(error)
        };
        let json: serde_json::Value = serde_json::from_slice(bytes).map_err(damaged)?;
        if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION) {
            return Err(Error::data(format!("version {version} is unknown; upgrade Forebay")));
        }
        serde_json::from_value(json).map_err(damaged)
    }

    /// The text of its file.
    pub fn encode(&self) -> String {
        serde_json::to_string_pretty(self).expect("a ledger has only string keys") + "\n"
    }
}

/// Adds the class names, and any warning, if `forebay pack` wrote these shards.
pub async fn annotate(manifest: &mut Manifest, storage: &Storage) {
    match Ledger::of(manifest, storage).await {
        Ok(Some(ledger)) => {
            manifest.classes = ledger.classes;
            if !ledger.complete {
                manifest.warnings.push(format!(
                    "packing is unfinished, so {} holds only part of the data; run the same \
                     `forebay pack` again",
                    manifest.root()
                ));
            }
        }
        Err(error) if error.kind() == ErrorKind::Data => manifest.warnings.push(error.to_string()),
        // A store may refuse to say that there is no such file.
        Ok(None) | Err(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_stays() {
        let text = include_str!("../../fixtures/pack-v1.json");
        let ledger = Ledger::decode(text.as_bytes()).unwrap();
        assert_eq!(ledger.encode(), text, "raise VERSION along with any change");
        assert_eq!(ledger.classes, ["cat", "dog"]);
        let newer = Ledger::decode(br#"{"version": 2}"#).unwrap_err();
        assert!(newer.message().contains("upgrade"), "{newer}");
    }
}
