//! Collects records into shards, and writes and indexes those.

use std::{collections::VecDeque, sync::Arc};

use forebay_formats::IndexStore;
use forebay_formats::ledger::{Ledger, ResumePoint, WrittenShard};
use forebay_pack::{Encoder, Settings};
use forebay_plan::{Error, Result, Source, sources::Format};
use forebay_storage::Storage;
use tokio::task::JoinHandle;

use super::{append, copy::Sink, folder::Folder};

/// The memory for shards that are being compressed and written, beyond the first.
const WRITING_BYTES: u64 = 64 << 20;
/// The same for gzip, which is so slow that it needs many threads to keep up.
const GZIP_WRITING_BYTES: u64 = 1 << 30;

pub(super) struct Writer {
    pub folder: Folder,
    pub storage: Storage,
    pub indexes: IndexStore,
    pub settings: Settings,
    pub encoder: Arc<Encoder>,
    pub threads: usize,
    pub ledger: Ledger,
    /// How many of the next records an earlier run has written.
    pub already_written: usize,
    pub open: Open,
    /// In order, each with the point after its last record.
    pub writing: VecDeque<(JoinHandle<Result<WrittenShard>>, ResumePoint)>,
}

/// The shard being filled.
#[derive(Default)]
pub(super) struct Open {
    bytes: Vec<u8>,
    records: u64,
    next: ResumePoint,
}

impl Sink for Writer {
    async fn push(&mut self, record: &[u8], next: ResumePoint) -> Result<()> {
        if self.already_written > 0 {
            self.already_written -= 1;
            return Ok(());
        }
        let size = (self.open.bytes.len() + record.len()) as u64;
        if self.open.records > 0 && size > self.settings.shard_size {
            self.close().await?;
        }
        append(&mut self.open.bytes, record, self.settings.shard_size as usize);
        (self.open.records, self.open.next) = (self.open.records + 1, next);
        self.settle(usize::MAX).await
    }
}

impl Writer {
    pub async fn finish(mut self) -> Result<Ledger> {
        // No records make one empty shard, so that the folder still opens.
        if self.open.records > 0 || self.ledger.shards.len() + self.writing.len() == 0 {
            self.close().await?;
        }
        self.settle(0).await?;
        self.ledger.complete = true;
        self.folder.save(&self.ledger).await?;
        Ok(self.ledger)
    }

    async fn close(&mut self) -> Result<()> {
        let memory =
            if self.settings.is_slow_to_compress() { GZIP_WRITING_BYTES } else { WRITING_BYTES };
        let most = (memory / self.settings.shard_size) as usize;
        self.settle(most.min(self.threads - 1)).await?;
        let Open { bytes, records, next } = std::mem::take(&mut self.open);
        let settings = self.settings.clone();
        let name = settings.shard_name((self.ledger.shards.len() + self.writing.len()) as u64);
        let (folder, storage, indexes) =
            (self.folder.clone(), self.storage.clone(), self.indexes.clone());
        let write = async move {
            let packed = storage.unblock(move || settings.compress(bytes)).await??;
            let bytes = packed.len() as u64;
            let files = folder.write(&name, packed.into()).await?;
            let format = Format::TfRecord(Default::default());
            let source = Source::new(Vec::new(), format);
            let (progress, accept) = (Default::default(), &mut |_: &_, _: Option<&_>| Ok(()));
            let read = forebay_formats::manifest(
                &source,
                files.into(),
                &indexes,
                &storage,
                &progress,
                accept,
            );
            if read.await?.records() != records {
                return Err(Error::data("it does not read back as written").in_file(name));
            }
            Ok(WrittenShard { name, records, bytes })
        };
        self.writing.push_back((tokio::spawn(write), next));
        Ok(())
    }

    /// Notes finished shards in the ledger, waiting until at most `left` are being written.
    async fn settle(&mut self, left: usize) -> Result<()> {
        while let Some((task, _)) = self.writing.front()
            && (task.is_finished() || self.writing.len() > left)
        {
            let (task, next) = self.writing.pop_front().expect("it has a front");
            let written = task.await.map_err(|error| Error::internal(error.to_string()))??;
            self.ledger.shards.push(written);
            self.ledger.next = next;
            self.encoder.note_missing(&mut self.ledger.fields);
            self.folder.save(&self.ledger).await?;
        }
        Ok(())
    }
}
