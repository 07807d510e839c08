//! Loads the files that the records of a part name, all at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use forebay_columns::{Strings, Table, View, Views};
use forebay_formats::{MAX_RECORD_BYTES, Rows};
use forebay_plan::{DType, Error, ErrorKind, Result};
use forebay_storage::{Allow, Storage};
use forebay_transforms::Load;
use futures::future::join_all;

use crate::{meter::Wait, task::TaskContext};

/// What a file is taken to weigh until one has been loaded.
const FIRST_GUESS_BYTES: u64 = 1 << 20;

/// Loads one job's files.
pub(crate) struct FileLoader {
    storage: Storage,
    allow: Allow,
    files: AtomicU64,
    bytes: AtomicU64,
}

impl FileLoader {
    pub fn new(storage: Storage, allow: Allow) -> Self {
        Self { storage, allow, files: AtomicU64::new(0), bytes: AtomicU64::new(0) }
    }

    /// `table` with its files. A fault of a path or its file makes a bad record. Any other fault is
    /// an error, which `name_row` is asked to explain.
    pub async fn load(
        &self,
        load: &Load,
        mut table: Table,
        task: &TaskContext,
        name_row: impl Fn(usize) -> String,
    ) -> Result<Rows> {
        let root = &forebay_formats::folder_url(load.root())?;
        // Sizes are known only once the files are open, so room is reserved by the mean so far.
        let mean = self.bytes.load(Relaxed).checked_div(self.files.load(Relaxed));
        task.begin_read(mean.unwrap_or(FIRST_GUESS_BYTES) * table.rows as u64).await;
        let mut loads = Vec::new();
        for path in load.paths(&table) {
            loads.push(async {
                self.storage.load(root, &path?, &self.allow, MAX_RECORD_BYTES).await
            });
        }
        let loading = join_all(loads);
        let meter = &task.job.meter;
        let loaded = meter.measure(Wait::Records, meter.measure(Wait::Storage, loading)).await;

        let (mut views, mut faults) = (Views::default(), Vec::new());
        for (row, result) in loaded.into_iter().enumerate() {
            let bytes = match result {
                Ok(bytes) => bytes,
                Err(error) if is_of_record(&error) => {
                    faults.push(load.fault(row, &error));
                    Bytes::new()
                }
                Err(error) => return Err(load.name_in(error.context(name_row(row)))),
            };
            views.views.push(View::new(row as u32, 0..bytes.len()));
            views.buffers.push(bytes);
        }
        self.files.fetch_add(table.rows as u64, Relaxed);
        self.bytes.fetch_add(views.value_bytes() as u64, Relaxed);
        load.finish(&mut table, Strings { dtype: DType::Bytes, views }.into());
        Ok(Rows { table, faults })
    }
}

/// An error that names no file is about the storage's settings.
fn is_of_record(error: &Error) -> bool {
    error.kind() == ErrorKind::Data
        || (error.kind() == ErrorKind::Pipeline && error.path().is_some())
}
