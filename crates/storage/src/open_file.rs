//! A file that blocking code can read.

use std::{
    ops::Range,
    sync::{Arc, Weak},
    time::Instant,
};

use forebay_columns::Buffer;
use forebay_plan::{File, Result};

use crate::{
    Storage, is_local,
    local::{self, Descriptor},
    remote,
    task::Task,
};

/// One version of a file, on a disk or in a store. Clones share it.
#[derive(Clone)]
pub struct OpenFile {
    pub(crate) storage: Storage,
    file: Arc<File>,
    /// `None` for a file in a store.
    descriptor: Option<Arc<Descriptor>>,
    /// Has no owner once the caller has given up. `None` if the caller cancels by dropping.
    wanted: Option<Weak<()>>,
}

/// A request to a store that is in flight. Dropping it cancels it.
pub(crate) struct Fetch {
    pub range: Range<u64>,
    task: Task<Result<Buffer>>,
}

impl OpenFile {
    pub(crate) async fn new(
        storage: &Storage,
        file: &File,
        wanted: Option<Weak<()>>,
    ) -> Result<Self> {
        let descriptor =
            if is_local(&file.url) { Some(local::open(storage, file).await?) } else { None };
        Ok(Self { storage: storage.clone(), file: Arc::new(file.clone()), descriptor, wanted })
    }

    /// The size of the file.
    pub fn size(&self) -> u64 {
        self.file.size
    }

    pub(crate) fn is_local(&self) -> bool {
        self.descriptor.is_some()
    }

    /// Fills `out` from `offset` on, if the file is local.
    pub(crate) fn read_local(&self, out: &mut [u8], offset: u64) -> Result<()> {
        self.check_wanted()?;
        let descriptor = self.descriptor.as_ref().expect("the file is local");
        let start = Instant::now();
        descriptor.read(out, offset)?;
        self.storage.0.counters.timed(start);
        self.storage.count_own(out.len() as u64);
        descriptor.verify()?;
        self.storage.0.counters.read(1, out.len() as u64);
        Ok(())
    }

    /// Asks the store for `range`.
    pub(crate) fn fetch(&self, range: Range<u64>) -> Fetch {
        Fetch { task: remote::fetch(&self.storage, &self.file, range.clone()), range }
    }

    /// Blocks until the store has answered.
    pub(crate) fn wait_for(&self, fetch: Fetch) -> Result<Buffer> {
        self.check_wanted()?;
        let since = Instant::now();
        let buffer = self.storage.0.io.block_on(fetch.task)??;
        self.storage.count_wait(since);
        Ok(buffer)
    }

    fn check_wanted(&self) -> Result<()> {
        if self.wanted.as_ref().is_some_and(|wanted| wanted.strong_count() == 0) {
            return Err(crate::unavailable("the read was cancelled"));
        }
        Ok(())
    }
}
