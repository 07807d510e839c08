//! Where the hub or a web server said that each file is.

use std::{collections::HashMap, sync::Arc};

use forebay_plan::File;
use parking_lot::Mutex;
use reqwest::Url;

/// A signed URL takes a kilobyte or two, so two generations of this many take some tens of MB.
const GENERATION: usize = 16_384;

/// A file's URL, once it is known. Whoever resolves the file holds the lock meanwhile.
type Slot = Arc<tokio::sync::Mutex<Option<Url>>>;

/// The slots of the files that were read most recently.
#[derive(Default)]
pub(super) struct Redirects(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    newer: HashMap<File, Slot>,
    older: HashMap<File, Slot>,
}

impl Redirects {
    pub fn slot(&self, file: &File) -> Slot {
        let Generations { newer, older } = &mut *self.0.lock();
        if let Some(slot) = newer.get(file) {
            return slot.clone();
        }
        let slot = older.remove(file).unwrap_or_default();
        if newer.len() >= GENERATION {
            *older = std::mem::take(newer);
        }
        newer.insert(file.clone(), slot.clone());
        slot
    }
}
