//! `forebay-pack.json`: what a folder of packed shards holds, and how far packing has got.

use forebay_plan::{Args, DType, Error, Field, Result, Shape, Shard, StageCall, stages};
use forebay_storage::Storage;
use serde::{Deserialize, Serialize};

use crate::source::{shape, stage, table};

pub(super) const NAME: &str = forebay_open::PACK_LEDGER;
const VERSION: u64 = 1;

/// Rewritten after each shard, so it never lists one that is not whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    pub(super) version: u64,
    pub complete: bool,
    /// An image folder's labels, by number.
    pub classes: Vec<String>,
    /// Empty if the records were copied as they were.
    pub(super) fields: Vec<Stored>,
    /// Names the source and every setting that has a say in the shards' bytes.
    pub(super) recipe: String,
    pub(super) next: Place,
    pub(super) shards: Vec<Written>,
}

/// How a field is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Stored {
    #[serde(flatten)]
    pub field: Field,
    /// Whether its numbers are one string of little-endian bytes.
    pub raw: bool,
    /// Whether some record lacks it.
    pub missing: bool,
}

/// Where to go on from: after `taken` records of the chunk that begins at `position`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Place {
    pub position: u64,
    pub taken: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Written {
    pub name: String,
    pub records: u64,
    pub bytes: u64,
}

impl Stored {
    /// The feature that holds each record's dimensions, if the schema does not tell them.
    pub fn shape_feature(&self) -> Option<String> {
        let Field { name, shape, .. } = &self.field;
        let is_plain_list = matches!(shape, Shape::Ragged(item) if item.is_empty());
        (shape.dims().is_none() && !is_plain_list).then(|| format!("{name}.shape"))
    }
}

impl Ledger {
    pub(super) fn new(recipe: String, classes: Vec<String>, fields: Vec<Stored>) -> Self {
        let (next, shards) = (Place::default(), Vec::new());
        Self { version: VERSION, complete: false, classes, fields, recipe, next, shards }
    }

    /// The ledger that lists these shards, if `pack` wrote them.
    pub async fn beside(shards: &[Shard], storage: &Storage) -> Option<Self> {
        let (folder, name) = shards.first()?.file.url.rsplit_once('/')?;
        let is_ours = |shard: &Shard| {
            let name = shard.file.url.strip_prefix(folder).and_then(|rest| rest.strip_prefix('/'));
            name.is_some_and(super::folder::is_shard_name)
        };
        if !shards.iter().all(is_ours) {
            return None;
        }
        let ledger = Self::load(folder, storage).await;
        let ledger = ledger.inspect_err(|error| tracing::warn!("{error}")).ok()??;
        ledger.shards.iter().any(|shard| shard.name == name).then_some(ledger)
    }

    pub(super) async fn load(folder: &str, storage: &Storage) -> Result<Option<Self>> {
        let url = format!("{folder}/{NAME}");
        let bytes = storage.get(&url).await?;
        bytes.map(|bytes| Self::decode(&bytes).map_err(|error| error.in_file(url))).transpose()
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged =
            |error| Error::data(format!("this is damaged ({error}); pack again with --overwrite"));
        let json: serde_json::Value = serde_json::from_slice(bytes).map_err(damaged)?;
        if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION) {
            return Err(Error::data(format!("version {version} is unknown; upgrade Forebay")));
        }
        serde_json::from_value(json).map_err(damaged)
    }

    pub(super) fn encode(&self) -> String {
        serde_json::to_string_pretty(self).expect("a ledger has only string keys") + "\n"
    }

    /// The stages that bring the fields back with their types, where the ledger knows them.
    pub fn parsing(&self) -> Option<Vec<StageCall>> {
        let (mut features, mut after) = (Args::new(), Vec::new());
        let list = |kind: &str| table([("dtype", kind.into()), ("ragged", true.into())]);
        for stored @ Stored { field, raw, missing } in &self.fields {
            let (name, dtype) = (("field", field.name.as_str().into()), field.dtype);
            let kind = match dtype.size() {
                Some(_) if dtype.is_float() && !raw => DType::F32,
                Some(_) if !raw => DType::I64,
                _ => DType::Bytes,
            };
            let dims = field.shape.dims();
            let mut spec = table([("dtype", kind.name().into())]);
            match &dims {
                _ if *raw && !missing => {
                    let dims = dims.as_deref().map_or(vec![-1].into(), shape);
                    let dtype = ("dtype", dtype.name().into());
                    after.push(stage(stages::DecodeRaw::KIND, [name, dtype, ("shape", dims)]));
                }
                Some(dims) if !missing => {
                    spec.extend((!dims.is_empty()).then(|| ("shape".into(), shape(dims))));
                    if dtype != kind && !matches!(dtype, DType::Str | DType::F64) {
                        after.push(stage(
                            stages::Cast::KIND,
                            [name, ("dtype", dtype.name().into())],
                        ));
                    }
                }
                _ => spec = list(kind.name()),
            }
            features.insert(field.name.clone(), spec.into());
            features.extend(stored.shape_feature().map(|name| (name, list("int64").into())));
        }
        let parse = (!features.is_empty())
            .then(|| stage(stages::ParseExample::KIND, [("features", features.into())]))?;
        Some([vec![parse], after].concat())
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
        assert_eq!(ledger.parsing().unwrap().len(), 1);
        let newer = Ledger::decode(br#"{"version": 2}"#).unwrap_err();
        assert!(newer.message().contains("upgrade"), "{newer}");
    }
}
