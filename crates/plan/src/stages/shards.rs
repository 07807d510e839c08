//! The stage that `forebay pack --service` adds. Only workers carry it out.

use super::{Declaration, Role};
use crate::arguments::arguments;

arguments! {
    /// Writes each batch as a shard, and gives a receipt in its place.
    pub struct WriteShards {
        /// The command's options, as JSON.
        settings: String,
        /// The folder. With `None` nothing is written, and the receipts serve as a sample.
        path: Option<String> = None,
        /// That of the unfinished ledger which the folder has to hold.
        recipe: String = String::new(),
    }
}

impl WriteShards {
    /// The stage's name.
    pub const KIND: &str = "pack";
}

impl Declaration for WriteShards {
    fn role(&self) -> Role {
        Role::Setting
    }

    fn folder(&self) -> Option<(&'static str, &str)> {
        Some(("path", self.path.as_deref()?))
    }
}
