//! What `forebay pack` notes beside its shards.

use forebay_plan::Manifest;
use forebay_storage::Storage;
use serde::Deserialize;

/// The file in which `forebay pack` describes a folder of shards.
pub const PACK_LEDGER: &str = "forebay-pack.json";

#[derive(Deserialize)]
struct Ledger {
    complete: bool,
    classes: Vec<String>,
    shards: Vec<Written>,
}

#[derive(Deserialize)]
struct Written {
    name: String,
    bytes: u64,
}

/// Adds the class names, and any warning, if `forebay pack` wrote these shards.
pub(crate) async fn annotate(manifest: &mut Manifest, storage: &Storage) {
    let Some(ledger) = ledger(manifest, storage).await else { return };
    manifest.classes = ledger.classes;
    if !ledger.complete {
        manifest.warnings.push(format!(
            "packing is unfinished, so {} holds only part of the data; run the same `forebay pack` \
             again",
            manifest.root()
        ));
    }
}

async fn ledger(manifest: &Manifest, storage: &Storage) -> Option<Ledger> {
    let (root, first) = (manifest.root(), &manifest.shards.first()?.file);
    // Going by the name spares every other data set a request.
    let name = Some(&first.url[root.len()..]).filter(|name| name.starts_with("part-"))?;
    let ledger = storage.get(&format!("{root}{PACK_LEDGER}")).await.ok()??;
    let ledger: Ledger = serde_json::from_slice(&ledger).ok()?;
    let lists = ledger.shards.iter().any(|shard| shard.name == name && shard.bytes == first.size);
    (lists || !ledger.complete).then_some(ledger)
}
