//! The class names that `forebay pack` keeps beside its shards.

use forebay_plan::Manifest;
use forebay_storage::Storage;
use serde::Deserialize;

/// The file in which `forebay pack` describes a folder of shards.
pub const PACK_LEDGER: &str = "forebay-pack.json";

#[derive(Deserialize)]
struct Ledger {
    classes: Vec<String>,
    shards: Vec<Written>,
}

#[derive(Deserialize)]
struct Written {
    name: String,
    bytes: u64,
}

/// The classes of these shards, if `forebay pack` wrote them.
pub(crate) async fn classes(manifest: &Manifest, storage: &Storage) -> Option<Vec<String>> {
    let (root, first) = (manifest.root(), &manifest.shards.first()?.file);
    // Going by the name spares every other data set a request.
    let name = Some(&first.url[root.len()..]).filter(|name| name.starts_with("part-"))?;
    let ledger = storage.get(&format!("{root}{PACK_LEDGER}")).await.ok()??;
    let Ledger { classes, shards } = serde_json::from_slice(&ledger).ok()?;
    shards.iter().any(|shard| shard.name == name && shard.bytes == first.size).then_some(classes)
}
