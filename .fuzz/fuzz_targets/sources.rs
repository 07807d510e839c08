//! Scans and reads a file in each format whose parser is our own. The first byte picks the format.

#![cfg_attr(fuzzing, no_main)]

use std::sync::{Arc, LazyLock};

use forebay_formats::{Dataset, IndexStore};
use forebay_plan::{Block, ErrorKind, Job, Plan, Result};
use forebay_storage::{Allow, Storage};
use tokio::runtime::Runtime;

const KINDS: [&str; 7] = ["tfrecord", "webdataset", "numpy", "csv", "jsonl", "text", "arrow"];

static IO: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

async fn read(choice: usize, bytes: &[u8]) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().to_str().unwrap();
    std::fs::write(folder.path().join("shard"), bytes).unwrap();
    let plan = Plan::from_toml(&format!(
        "[source]\nkind = 'read_{}'\npaths = '{root}/shard'\n\
         [[stage]]\nkind = 'skip_errors'\ntruncated = {}",
        KINDS[choice % KINDS.len()],
        choice >= 128
    ))?;
    let storage = Storage::new(IO.handle().clone());
    let store = IndexStore::new(storage.clone(), Some(root))?;
    let files = forebay_formats::list(&storage, plan.source(), &Allow::all()).await?;
    let manifest = forebay_formats::manifest(
        plan.source(),
        files,
        &store,
        &storage,
        &Default::default(),
        &mut |_, _| Ok(()),
    )
    .await?;
    let records = manifest.records().min(1000);
    let job = Job::new(plan, Arc::new(manifest), 0, 0);
    let dataset = Dataset::of_all_fields(&job, storage, Arc::new(store))?;

    let blocks = [0..records, 0..records / 2, records / 2..records];
    let blocks = blocks.map(|records| Block { shard: 0, records });
    let read = dataset.read(&blocks).await.inspect_err(|error| {
        assert!(!error.message().contains("its index"), "a scan and a read disagree: {error}");
    })?;
    for (rows, block) in read.iter().zip(blocks) {
        assert_eq!(rows.table.rows, block.records.count());
        assert!(rows.table.columns.iter().all(|(_, column)| column.rows() == rows.table.rows));
        assert!(rows.faults.iter().all(|fault| fault.row < rows.table.rows));
    }
    assert_eq!(read[0].faults.len(), read[1].faults.len() + read[2].faults.len());
    Ok(())
}

fn check(input: &[u8]) {
    if let [choice, bytes @ ..] = input
        && let Err(error) = IO.block_on(read((*choice).into(), bytes))
    {
        assert_eq!(error.kind(), ErrorKind::Data, "{error}");
    }
}

forebay_fuzz::main!(check);
