//! What in a job's data is likely to cost time or to mix poorly.

use forebay_plan::human_bytes;

use crate::{InputPlan, JobPlan, Reading};

const MANY_FILES: usize = 2000;
const TINY_FILE: u64 = 1 << 20;
/// Fewer blocks than this leave threads of a common machine with nothing to read.
const FEW_BLOCKS: u64 = 16;
/// Less than this is read too quickly for its layout to matter.
const MUCH_DATA: u64 = 16 << 20;
/// With fewer blocks in a window, a batch of sorted data holds few classes.
const MIXING_BLOCKS: u64 = 64;

impl JobPlan {
    /// Changes that may make it faster on `threads` threads, or mix better, a sentence each.
    pub fn advice(&self, threads: usize) -> Vec<String> {
        let mut advice = Vec::new();
        for input in &self.inputs {
            if !input.manifest.resident {
                advice.extend(tiny_files(input));
                advice.extend(whole_blocks(input, threads));
                advice.extend(amplification(input, self.ranks));
            }
            if self.job.plan.sequence().is_shuffled() {
                advice.extend(weak_shuffle(input, self.profile.batch_size));
            }
        }
        advice.extend(self.program.advice(self.profile.input_row_bytes));
        advice
    }
}

fn tiny_files(input: &InputPlan) -> Option<String> {
    let shards = &input.manifest.shards;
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

/// The number of blocks, if any of the files impose theirs.
fn imposed_blocks(input: &InputPlan) -> Option<u64> {
    let counts = input.manifest.shards.iter().map(|shard| match &shard.summary.blocks[..] {
        [] => shard.summary.records.div_ceil(input.order.sizes().block),
        blocks => blocks.len() as u64,
    });
    input.read.has_imposed_blocks.then(|| counts.sum())
}

fn whole_blocks(input: &InputPlan, threads: usize) -> Vec<String> {
    let mut advice = Vec::new();
    let Some(blocks) = imposed_blocks(input) else { return advice };
    if input.manifest.bytes() < MUCH_DATA {
        return advice;
    }
    if blocks < FEW_BLOCKS.max(threads as u64) {
        advice.push(format!(
            "the data has few blocks ({blocks}), and one thread reads each, so further workers \
             wait or repeat the read; split it with `forebay pack`"
        ));
    }
    if !input.source.format.has_row_groups() {
        advice.push(
            "the shards are compressed, which costs CPU time in every epoch; if the limit is a \
             stage and not storage, rewrite them uncompressed with `forebay pack`"
                .to_owned(),
        );
    }
    advice
}

fn amplification(input: &InputPlan, ranks: u64) -> Option<String> {
    if input.read.reading != Reading::Windows || input.read.window_bytes < MUCH_DATA {
        return None;
    }
    let pack = "`forebay pack` writes shards that can be read at any record";
    match (ranks, input.read.has_imposed_blocks) {
        (1, false) => None,
        (1, true) => Some(format!(
            "every worker or embedded rank that needs a record of a block reads all of it, so \
             read amplification grows with their number; {pack}"
        )),
        (ranks, imposed) => Some(format!(
            "every rank reads the records of all, for a read amplification of {ranks}; a service \
             shares the reads{}",
            if imposed { format!(", and {pack}") } else { String::new() }
        )),
    }
}

fn weak_shuffle(input: &InputPlan, batch_size: u64) -> Option<String> {
    let (sizes, records) = (input.order.sizes(), input.manifest.records());
    let block = imposed_blocks(input).map_or(sizes.block, |blocks| records / blocks.max(1));
    let mixed = (sizes.window / block.max(1)).max(1);
    let enough = batch_size.clamp(MIXING_BLOCKS / 8, MIXING_BLOCKS);
    let is_partial = block > 1 && sizes.window.max(block) < records;
    (is_partial && mixed < enough).then(|| {
        format!(
            "the shuffle is weak if the data is sorted, as it mixes blocks of {block} records \
             only {mixed} at a time; raise buffer_size, or use `forebay pack --shuffle`"
        )
    })
}
