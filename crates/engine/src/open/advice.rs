//! What in a job's data is likely to cost time or to mix poorly.

use forebay_plan::human_bytes;

use super::Plan;
use crate::Reading;

const MANY_FILES: usize = 2000;
const TINY_FILE: u64 = 1 << 20;
/// Fewer blocks than this leave threads of a common machine with nothing to read.
const FEW_BLOCKS: u64 = 16;
/// Less than this is read too quickly for its layout to matter.
const MUCH_DATA: u64 = 16 << 20;
/// With fewer blocks in a window, a batch of sorted data holds few classes.
const MIXING_BLOCKS: u64 = 64;

impl Plan {
    /// Changes that may make it faster or mix better, a sentence each.
    pub fn advice(&self) -> Vec<String> {
        let mut advice = Vec::new();
        if !self.job.manifest.resident {
            advice.extend(self.tiny_files());
            advice.extend(self.whole_blocks());
            advice.extend(self.amplification());
        }
        advice.extend(self.weak_shuffle());
        advice.extend(self.program.advice(self.profile.input_row_bytes));
        advice
    }

    fn tiny_files(&self) -> Option<String> {
        let shards = &self.job.manifest.shards;
        let bytes: u64 = shards.iter().map(|shard| shard.file.size).sum();
        let mean = bytes.checked_div(shards.len() as u64)?;
        (shards.len() >= MANY_FILES && mean < TINY_FILE).then(|| {
            format!(
                "{} files of about {} are each listed and opened; join them with `forebay pack`",
                shards.len(),
                human_bytes(mean)
            )
        })
    }

    /// The blocks of data whose files impose them.
    fn imposed_blocks(&self) -> Option<u64> {
        let counts = self.job.manifest.shards.iter().map(|shard| match &shard.summary.blocks[..] {
            [] => shard.summary.records.div_ceil(self.order.grain().block),
            blocks => blocks.len() as u64,
        });
        self.profile.imposed_blocks.then(|| counts.sum())
    }

    fn whole_blocks(&self) -> Vec<String> {
        let is_large = self.job.manifest.bytes() >= MUCH_DATA;
        let Some(blocks) = self.imposed_blocks().filter(|_| is_large) else { return Vec::new() };
        let few = (blocks < FEW_BLOCKS.max(crate::cpu_quota() as u64)).then(|| {
            format!(
                "the data has few blocks ({blocks}), and one thread reads each, so further \
                 workers wait or repeat the read; split it with `forebay pack`"
            )
        });
        // These two impose blocks by their layout.
        let by_layout = ["read_parquet", "read_numpy"].contains(&&*self.job.pipeline.source.kind);
        let compressed = (!by_layout).then(|| {
            "the shards are compressed, which costs CPU time in every epoch; if the limit is a \
             stage and not storage, rewrite them uncompressed with `forebay pack`"
                .to_owned()
        });
        few.into_iter().chain(compressed).collect()
    }

    fn amplification(&self) -> Option<String> {
        if self.profile.reading != Reading::Windows || self.profile.window_bytes < MUCH_DATA {
            return None;
        }
        let pack = "`forebay pack` writes shards that can be read at any record";
        match (self.ranks, self.profile.imposed_blocks) {
            (1, false) => None,
            (1, true) => Some(format!(
                "every worker or embedded rank that needs a record of a block reads all of it, so \
                 read amplification grows with their number; {pack}"
            )),
            (ranks, imposed) => Some(format!(
                "every rank reads the records of all, for a read amplification of {ranks}; a \
                 service shares the reads{}",
                if imposed { format!(", and {pack}") } else { String::new() }
            )),
        }
    }

    fn weak_shuffle(&self) -> Option<String> {
        let (grain, records) = (self.order.grain(), self.job.manifest.records());
        let block = self.imposed_blocks().map_or(grain.block, |blocks| records / blocks.max(1));
        let mixed = (grain.window / block.max(1)).max(1);
        let enough = self.profile.batch_size.clamp(MIXING_BLOCKS / 8, MIXING_BLOCKS);
        let is_partial = block > 1 && grain.window.max(block) < records;
        (self.sequence.is_shuffled() && is_partial && mixed < enough).then(|| {
            format!(
                "the shuffle is weak if the data is sorted, as it mixes blocks of {block} records \
                 only {mixed} at a time; raise buffer_size, or use `forebay pack --shuffle`"
            )
        })
    }
}
