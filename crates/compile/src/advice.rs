//! What in a job's data is likely to cost time or to mix poorly.

use forebay_plan::{Manifest, Mixing, Order, human_bytes};

use crate::{BranchPlan, Extent, InputPlan, JobPlan, Reading};

/// Advice on further inputs would mostly repeat it.
const MAX_ADVICE: usize = 16;
const MANY_FILES: usize = 2000;
const TINY_FILE: u64 = 1 << 20;
/// Fewer blocks than this leave threads of a common machine with nothing to unpack.
const FEW_BLOCKS: u64 = 16;
/// Less than this is read too quickly for its layout to matter.
const MUCH_DATA: u64 = 16 << 20;
/// A block of this size may well not fit in a memory budget.
const HUGE_BLOCK: u64 = 512 << 20;
/// Unpacking this much holds up the first batch noticeably.
const MUCH_TO_UNPACK: u64 = 128 << 20;
/// With fewer blocks in a window, a batch of sorted data holds few classes.
const MIXING_BLOCKS: u64 = 64;
/// A shuffle that mixes fewer imposed blocks than this at a time earns a warning.
const MIN_INTERLEAVE: u64 = 4;
/// The `interleave` to suggest, unless a bundle would then take more than [`BUNDLE_BYTES`].
const USUAL_INTERLEAVE: u64 = 16;
const BUNDLE_BYTES: u64 = 16 << 30;
/// The bundle being read, the one before it for ranks that lag, and the next.
const SPILLED_BUNDLES: u64 = 3;

impl JobPlan {
    /// Changes that may make it faster on `threads` threads, or mix better, a sentence each.
    pub fn advice(&self, threads: usize) -> Vec<String> {
        let mut advice = Vec::new();
        for branch in &self.branches {
            let mut own = Vec::new();
            if let Some(input) = self.only_input_of(branch) {
                if !input.manifest.resident {
                    own.extend(tiny_files(input));
                    own.extend(unpacking(input, threads));
                    own.extend(amplification(input));
                }
                if input.order.sequence().is_shuffled() {
                    let weak = || weak_shuffle(input, self.profile.batch_size);
                    own.extend(
                        unmixed_blocks(input)
                            .or_else(|| self.sampler.has_one_order().then(weak)?),
                    );
                    own.extend(huge_blocks(input));
                }
            }
            own.extend(balanced_blocks(branch));
            own.extend(branch.program.advice(self.profile.input_row_bytes));
            advice.extend(own.into_iter().map(|line| branch.labelled(line)));
            if advice.len() >= MAX_ADVICE {
                break;
            }
        }
        advice
    }

    /// The advice on the shuffle that is too important to wait until a user asks for it.
    pub(crate) fn shuffle_warnings(&self) -> Vec<String> {
        let counts = self.positions_by_input();
        // An input that gives a batch only a record or two has none to mix within it.
        let least =
            MIN_INTERLEAVE as f64 * counts.iter().sum::<f64>() / self.profile.batch_size as f64;
        let warning = |branch: &BranchPlan| {
            let Some(input) = self.only_input_of(branch) else { return balanced_blocks(branch) };
            let matters = self.sampler.has_one_order() || counts[input.number as usize] >= least;
            (matters && input.order.sequence().is_shuffled()).then(|| unmixed_blocks(input))?
        };
        let warnings = self.branches.iter().filter_map(|own| Some(own.labelled(warning(own)?)));
        warnings.take(MAX_ADVICE).collect()
    }

    /// About how many positions of the first epoch each input fills.
    pub(crate) fn positions_by_input(&self) -> Vec<f64> {
        let lens: Vec<_> = self.inputs.iter().map(|input| input.order.epoch_len()).collect();
        self.sampler.counts(&lens)
    }

    /// The input that has all of a branch's records, unless `balance` divides them.
    pub(crate) fn only_input_of(&self, branch: &BranchPlan) -> Option<&InputPlan> {
        let input = self.inputs.iter().find(|input| input.branch.number == branch.number)?;
        branch.definition.classes.is_none().then_some(input)
    }
}

fn balanced_blocks(branch: &BranchPlan) -> Option<String> {
    let manifest = &branch.view.records().manifest;
    let is_costly = branch.definition.classes.is_some() && manifest.has_imposed_blocks();
    (is_costly && manifest.bytes() >= MUCH_TO_UNPACK).then(|| {
        format!(
            "balance goes through each class at its own pace, so the first batches may unpack all {}, \
             and again unless the spill folders hold that; uncompressed shards from `forebay pack` need no room",
            human_bytes(manifest.bytes())
        )
    })
}

/// The `interleave` to give a shuffle whose batches would draw on few of many imposed blocks.
pub fn needed_interleave(order: &Order, manifest: &Manifest) -> Option<u64> {
    let mixing = order.mixing()?;
    let is_needed = mixing.at_a_time < MIN_INTERLEAVE && mixing.at_most >= MIN_INTERLEAVE;
    is_needed.then(|| good_interleave(mixing, manifest))
}

fn good_interleave(mixing: Mixing, manifest: &Manifest) -> u64 {
    let affordable = BUNDLE_BYTES / Extent::of(manifest).largest_block.max(1);
    affordable.clamp(MIN_INTERLEAVE, USUAL_INTERLEAVE).min(mixing.blocks)
}

/// Names an `interleave` with its price.
fn use_interleave(interleave: u64, manifest: &Manifest) -> String {
    let spill = Extent::of(manifest).largest_block.saturating_mul(SPILLED_BUNDLES * interleave);
    format!(
        "use shuffle(interleave={interleave}), which needs up to {} of disk space in the spill folders",
        human_bytes(spill.min(manifest.bytes()))
    )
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

fn unpacking(input: &InputPlan, threads: usize) -> Vec<String> {
    let mut advice = Vec::new();
    if !input.manifest.has_imposed_blocks() || input.manifest.bytes() < MUCH_DATA {
        return advice;
    }
    let mut blocks = 0;
    for shard in &input.manifest.shards {
        blocks += match shard.summary.blocks.len() {
            0 => shard.summary.records.div_ceil(input.order.sizes().block),
            imposed => imposed as u64,
        };
    }
    if blocks < FEW_BLOCKS.max(threads as u64) {
        advice.push(format!(
            "the data has few compressed shards or row groups ({blocks}), and one thread unpacks \
             each, so more workers do not speed that up; split it with `forebay pack`"
        ));
    }
    if !input.source.format.has_row_groups() {
        advice.push(
            "the shards are compressed, which costs CPU time whenever one is unpacked; if the \
             limit is a stage and not storage, rewrite them uncompressed with `forebay pack`"
                .to_owned(),
        );
    }
    advice
}

/// Embedded ranks share the unpacking of imposed blocks, but not their windows of plain shards.
fn amplification(input: &InputPlan) -> Option<String> {
    let ranks = input.read.ranks;
    let has_large_windows =
        input.read.reading == Reading::Windows && input.read.window_bytes >= MUCH_DATA;
    (ranks > 1 && has_large_windows && !input.manifest.has_imposed_blocks()).then(|| {
        format!(
            "each of the {ranks} ranks reads all the data to get its share; a service would read it \
             only once"
        )
    })
}

fn huge_blocks(input: &InputPlan) -> Option<String> {
    let bytes = Extent::of(&input.manifest).largest_block;
    if bytes < HUGE_BLOCK || input.order.is_interleaved() {
        return None;
    }
    Some(format!(
        "a shard or row group of {} may not fit in memory, and is then read from the spill folder \
         record by record; shuffle(interleave={}) reads it in small blocks, which is faster on a slow disk",
        human_bytes(bytes),
        good_interleave(input.order.mixing()?, &input.manifest)
    ))
}

fn unmixed_blocks(input: &InputPlan) -> Option<String> {
    let interleave = needed_interleave(&input.order, &input.manifest)?;
    let Mixing { blocks, at_a_time, .. } = input.order.mixing()?;
    let kind =
        if input.source.format.has_row_groups() { "row groups" } else { "compressed shards" };
    Some(format!(
        "the shuffle is weak if the data is sorted, as a batch draws on only about {at_a_time} of \
         its {blocks} {kind}; {}",
        use_interleave(interleave, &input.manifest)
    ))
}

fn weak_shuffle(input: &InputPlan, batch_size: u64) -> Option<String> {
    let (sizes, records) = (input.order.sizes(), input.manifest.records());
    let enough = batch_size.clamp(MIXING_BLOCKS / 8, MIXING_BLOCKS);
    let (block, mixed, remedy) = match input.order.mixing() {
        Some(mixing) if !input.order.is_interleaved() => {
            if mixing.at_a_time == mixing.at_most {
                return None;
            }
            let remedy = use_interleave(enough.min(mixing.blocks), &input.manifest);
            (records / mixing.blocks, mixing.at_a_time, remedy)
        }
        _ => (sizes.block, sizes.window / sizes.block, "raise buffer_size".to_owned()),
    };
    let is_partial = block > 1 && sizes.window.max(block) < records;
    (is_partial && mixed < enough).then(|| {
        format!(
            "the shuffle is weak if the data is sorted, as it mixes blocks of {block} records \
             only {mixed} at a time; {remedy}, or use `forebay pack --shuffle`"
        )
    })
}

#[cfg(test)]
mod tests {
    use forebay_plan::{DType, Field, File, Job, Plan, Schema, Shard, Summary};

    use crate::KERNEL_VERSION;

    use super::*;

    const GIB: u64 = 1 << 30;

    /// A job over compressed shards of these sizes, in records of 1 KiB.
    fn plan(shard_bytes: &[u64], stages: &str, ranks: u64) -> JobPlan {
        let text = format!("source = {{ kind = 'read_jsonl', paths = 'a' }}\nstage = [{stages}]");
        let schema = Schema::new(vec![Field::scalar("data", DType::Bytes)]);
        let mut manifest = Manifest { schema, ..Manifest::default() };
        for (number, &bytes) in shard_bytes.iter().enumerate() {
            let file = File { url: format!("/{number}"), size: bytes / 4, version: "1".into() };
            let records = bytes >> 10;
            let summary = Summary { records, bytes, blocks: vec![records], lost_bytes: 0 };
            manifest.shards.push(Shard { file: file.into(), summary });
        }
        let plan = Plan::from_toml(&text).unwrap();
        let job = Job::new(plan, manifest.into(), 0, KERNEL_VERSION);
        JobPlan::new(job, ranks).unwrap()
    }

    fn interleaved(shard_bytes: &[u64], interleave: u64) -> JobPlan {
        plan(shard_bytes, &format!("{{ kind = 'shuffle', interleave = {interleave} }}"), 1)
    }

    #[test]
    fn the_warning_names_an_interleave_that_ends_it() {
        let among_tiny = [vec![GIB; 8], vec![1 << 20; 500]].concat();
        for (shards, interleave) in [
            (&[GIB; 100][..], 16),
            (&[GIB; 4], 4),
            (&[100 << 20; 100], 16),
            (&[8 * GIB; 100], 4),
            (&among_tiny, 16),
        ] {
            let warnings = plan(shards, "{ kind = 'shuffle' }", 1).warnings();
            assert_eq!(warnings.len(), 1);
            assert!(warnings[0].contains(&format!("interleave={interleave})")), "{warnings:?}");
            assert_eq!(interleaved(shards, interleave).warnings(), [""; 0]);
        }
        assert_eq!(
            interleaved(&[GIB; 100], 2).warnings(),
            ["the shuffle is weak if the data is sorted, as a batch draws on only about 2 of its \
              100 compressed shards; use shuffle(interleave=16), which needs up to 48.0 GiB of \
              disk space in the spill folders"]
        );
    }

    #[test]
    fn nothing_warns_where_interleave_is_not_needed_or_would_not_help() {
        let one_large = [vec![GIB], vec![1 << 20; 20]].concat();
        for (shards, stages) in [
            (&[GIB; 100][..], ""),
            (&[GIB; 3], "{ kind = 'shuffle' }"),
            (&[32 << 20; 100], "{ kind = 'shuffle' }"),
            (&[GIB; 100], "{ kind = 'take', n = 5000 }, { kind = 'shuffle' }"),
            (&[GIB; 100], "{ kind = 'take', n = 0 }, { kind = 'shuffle' }"),
            (&one_large, "{ kind = 'shuffle' }"),
        ] {
            assert_eq!(plan(shards, stages, 1).warnings(), [""; 0], "{stages}");
        }
    }

    #[test]
    fn advice_on_large_blocks_names_interleave_and_no_repeated_reads() {
        let advice = |plan: JobPlan| plan.advice(1).join("\n");
        let huge = advice(plan(&[GIB], "{ kind = 'shuffle' }", 8));
        assert!(huge.contains("record by record; shuffle(interleave=1)"), "{huge}");
        assert!(!huge.contains("reads all the data") && !huge.contains("weak"), "{huge}");
        let stages = "{ kind = 'shuffle' }, { kind = 'batch', size = 32 }";
        let weak = advice(plan(&[32 << 20; 100], stages, 1));
        assert!(weak.contains("only 8 at a time; use shuffle(interleave=32)"), "{weak}");
        assert!(!advice(interleaved(&[GIB; 100], 16)).contains("shuffle"));
    }
}
