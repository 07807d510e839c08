//! Opens files the way a loader does, for the unit tests.

use std::{
    ops::Range,
    sync::{Arc, LazyLock},
};

use forebay_columns::Values;
use forebay_plan::{Block, Job, Pipeline, Result};
use forebay_storage::{Allow, Storage};
use tokio::runtime::Runtime;

use crate::{Dataset, IndexStore, Rows};

pub static IO: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct Opened {
    pub job: Arc<Job>,
    dataset: Dataset,
    _folder: tempfile::TempDir,
}

impl Opened {
    /// Writes `files` and opens their folder. `rest` follows the paths in the pipeline's text.
    pub fn new(kind: &str, rest: &str, files: &[(&str, &[u8])]) -> Result<Self> {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().to_str().unwrap();
        for (name, bytes) in files {
            let path = folder.path().join("data").join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, bytes).unwrap();
        }
        let text = format!("[source]\nkind = '{kind}'\npaths = '{root}/data'\n{rest}");
        let pipeline = Pipeline::from_toml(&text)?;
        let storage = Storage::new(IO.handle().clone());
        let store = IndexStore::new(storage.clone(), Some(&format!("{root}/indexes")))?;
        let manifest = block_on(async {
            let files = crate::list(&storage, &pipeline.source, &Allow::all()).await?;
            crate::manifest(&pipeline, files, &store, &storage, &|_, _| ()).await
        })?;
        let names: Vec<_> = manifest.schema.fields.iter().map(|field| field.name.clone()).collect();
        let job = Arc::new(Job { pipeline, manifest, seed: 0, kernel_version: 1 });
        let dataset = Dataset::new(job.clone(), &names, storage, Arc::new(store), 1 << 20)?;
        Ok(Self { job, dataset, _folder: folder })
    }

    pub fn read(&self, shard: usize, records: Range<u64>) -> Result<Rows> {
        Ok(block_on(self.dataset.read(&[Block { shard, records }]))?.remove(0))
    }
}

/// Runs a future outside tokio, as the engine does.
pub fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    futures::executor::block_on(future)
}

pub fn strings(rows: &Rows, field: &str) -> Vec<Vec<u8>> {
    let Values::Strings(strings) = &rows.table.get(field).unwrap().values else {
        panic!("{field} does not hold strings");
    };
    strings.views.iter().map(<[u8]>::to_vec).collect()
}
