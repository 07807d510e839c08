//! The tokenizers of this process, each loaded once for all the programs that use it.

use std::sync::{Arc, Weak};

use forebay_plan::{Asset, Error, Result};
use forebay_text::Tokenizer;
use parking_lot::Mutex;

static LOADED: Mutex<Loaded> = Mutex::new(Loaded { by_digest: Vec::new(), latest: None });

struct Loaded {
    by_digest: Vec<(String, Weak<Tokenizer>)>,
    /// Opening a job compiles and drops several programs, so this one outlives them.
    latest: Option<Arc<Tokenizer>>,
}

/// The tokenizer whose files are in `asset`.
pub fn tokenizer(asset: &Asset) -> Result<Arc<Tokenizer>> {
    let known = {
        let loaded = LOADED.lock();
        let mut same = loaded.by_digest.iter().filter(|(digest, _)| digest == asset.digest());
        same.find_map(|(_, tokenizer)| tokenizer.upgrade())
    };
    if let Some(tokenizer) = known {
        return Ok(tokenizer);
    }
    // This takes up to seconds, so it holds no lock.
    let tokenizer = Arc::new(Tokenizer::load(asset.files()).map_err(Error::pipeline)?);
    let mut loaded = LOADED.lock();
    loaded.by_digest.retain(|(_, tokenizer)| tokenizer.strong_count() > 0);
    loaded.by_digest.push((asset.digest().to_owned(), Arc::downgrade(&tokenizer)));
    let _replaced = loaded.latest.replace(Arc::clone(&tokenizer));
    drop(loaded);
    Ok(tokenizer)
}
