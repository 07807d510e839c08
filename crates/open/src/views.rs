//! Settles a job's views: which records each `filter`, `random_split` and `sliding_window` keeps,
//! how `pack_sequences` packs them, and what `balance` and `bucket` need to know of them.
//!
//! A stage after a `concat` treats the records of all its branches as one list.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use forebay_compile::{MeasuringPlan, ViewPlan, too_many_skipped};
use forebay_formats::{IndexStore, ScanProgress};
use forebay_plan::{
    Error, Job, Plan, Result, Stage, View, ViewStage,
    stages::{Balance, PackSequences, RandomSplit, SlidingWindow},
    view::{
        BadRecords, Choice, Chunks, Classes, HASHES, MAX_CLASSES, NO_VALUE, Packed, Packer, Split,
        Step, Values, split_hashes, split_sizes,
    },
};
use forebay_transforms::{Program, too_many_classes};
use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use tokio::sync::Semaphore;

use crate::{
    MAX_BRANCHES, Measurer,
    measurements::{Measurements, Measuring},
};

/// Padding earns a warning if it is over this share of the rows, and over this many.
const WASTEFUL_SHARE: u64 = 20;
const WASTEFUL_ROWS: u64 = 16;

/// One branch, and its view so far.
struct Branch {
    number: usize,
    plan: Plan,
    view: ViewPlan,
    /// All but its steps.
    definition: View,
}

/// Gives an indexed job its views. Whatever `indexes` lacks of their measurements, `measurer` makes.
pub async fn measure(
    job: &mut Job,
    indexes: &IndexStore,
    measurer: &dyn Measurer,
    progress: &ScanProgress,
) -> Result<()> {
    if job.plan.is_plain() {
        return Ok(());
    }
    let planned = job.plan.branches();
    // A mistake in a later stage should not have to wait for the measuring.
    let schemas: Vec<_> = job.data.iter().map(|data| &data.manifest.schema).collect();
    if planned.iter().any(|branch| branch.plan.packing().is_some()) {
        // Which fields the packed rows have, and so whether they agree, is yet to be seen.
        for (branch, schema) in planned.iter().zip(&schemas) {
            Program::compile(&branch.plan, schema)?;
        }
    } else {
        Program::compile_branches(&job.plan, &planned, &schemas)?;
    }

    let (counts, mut branches) = (job.record_counts(), Vec::new());
    for (number, (branch, data)) in planned.into_iter().zip(&job.data).enumerate() {
        let view = ViewPlan::new(branch.plan.source(), Arc::clone(&data.manifest), &[]);
        let plan = branch.plan.with_record_counts(&counts);
        branches.push(Branch { number, plan, view, definition: View::default() });
    }
    let tasks = Semaphore::new(measurer.concurrency());
    let measuring = Measuring { job, indexes, measurer, progress, tasks };
    settle(&measuring, &job.plan, 0, &mut branches).await?;
    for (data, branch) in job.data.iter_mut().zip(branches) {
        data.view = Arc::new(View { steps: branch.view.steps, ..branch.definition });
    }
    Ok(())
}

/// Settles a pipeline with these `branches`, whose first stage has the id `first_id`.
fn settle<'a>(
    measuring: &'a Measuring,
    plan: &'a Plan,
    first_id: usize,
    branches: &'a mut [Branch],
) -> BoxFuture<'a, Result<()>> {
    async move {
        let (mut inputs, mut rest, mut next_id) =
            (Vec::new(), &mut *branches, first_id + plan.stages().len());
        for input in plan.inputs() {
            let own;
            (own, rest) = rest.split_at_mut(input.plan.branch_count());
            inputs.push(settle(measuring, &input.plan, next_id, own));
            next_id += input.plan.all_stages().len();
        }
        stream::iter(inputs).buffer_unordered(MAX_BRANCHES).try_collect::<()>().await?;
        for stage in plan.view_stages() {
            match stage {
                ViewStage::Slice { skip, take } => {
                    slice(branches, skip..skip.saturating_add(take.unwrap_or(u64::MAX)))
                }
                ViewStage::Stage(index) => {
                    let stage =
                        Settling { measuring, stage: &plan.stages()[index], id: first_id + index };
                    stage.settle(branches).await?;
                }
            }
        }
        Ok(())
    }
    .boxed()
}

fn records(branches: &[Branch]) -> u64 {
    branches.iter().map(|branch| branch.view.records().len()).sum()
}

fn slice(branches: &mut [Branch], kept: Range<u64>) {
    let mut offset = 0;
    for branch in branches {
        let len = branch.view.records().len();
        let own = |number: u64| number.saturating_sub(offset).min(len);
        branch.keep(Choice::Slice(own(kept.start)..own(kept.end)), None);
        offset += len;
    }
}

impl Branch {
    fn keep(&mut self, choice: Choice, width: Option<u64>) {
        self.view.push(Arc::new(Step { choice, width }));
    }

    fn index_of(&self, id: usize) -> usize {
        self.plan.index_of(id).expect("a branch has the stages of every pipeline around it")
    }
}

/// One stage that is being settled.
struct Settling<'a> {
    measuring: &'a Measuring<'a>,
    stage: &'a Stage,
    id: usize,
}

impl<'a> Settling<'a> {
    async fn settle(&self, branches: &mut [Branch]) -> Result<()> {
        let before = records(branches);
        match self.stage {
            Stage::RandomSplit(split) => {
                let sizes = split_sizes(&split.fractions, before)
                    .map_err(|error| self.error(&branches[0], error))?;
                match split.by {
                    None => split_by_position(branches, split, &sizes),
                    Some(_) => self.split_by_value(branches, split.part, &sizes).await?,
                }
            }
            Stage::SlidingWindow(SlidingWindow { size, stride, by: None }) => {
                for branch in branches.iter_mut() {
                    branch.keep(Choice::Stride(*stride), Some(*size));
                }
            }
            Stage::PackSequences(pack) => {
                let each: Vec<_> =
                    branches.iter_mut().map(|branch| self.pack(branch, pack).boxed()).collect();
                stream::iter(each).buffer_unordered(MAX_BRANCHES).try_collect::<()>().await?;
            }
            _ => {
                let each: Vec<_> =
                    branches.iter_mut().map(|branch| self.settle_alone(branch).boxed()).collect();
                stream::iter(each).buffer_unordered(MAX_BRANCHES).try_collect::<()>().await?;
            }
        }
        if let Stage::Balance(Balance { field, .. }) = self.stage {
            let classes = branches.iter().flat_map(|branch| &branch.definition.classes);
            if classes.map(|classes| classes.counts.len()).sum::<usize>() > MAX_CLASSES {
                return Err(self.error(&branches[0], too_many_classes(field)));
            }
        }
        if before > 0 && records(branches) == 0 {
            let warning = self.error(&branches[0], Error::pipeline(self.keeps_nothing(before)));
            branches[0].definition.warnings.push(warning.to_string());
        }
        Ok(())
    }

    fn keeps_nothing(&self, records: u64) -> String {
        match self.stage {
            Stage::Filter(filter) => {
                format!("{:.200} keeps none of the {records} records", filter.condition)
            }
            Stage::SlidingWindow(SlidingWindow { size, by: Some(by), .. }) => {
                format!(
                    "there are no windows, as no {size} consecutive records of a shard share their {by:?}; sort the data by it"
                )
            }
            Stage::SlidingWindow(SlidingWindow { size, .. }) => {
                format!("there are no windows, as no shard has {size} records")
            }
            Stage::PackSequences(_) => format!("none of the {records} records has a token"),
            _ => format!("this part has none of the {records} records"),
        }
    }

    fn error(&self, branch: &Branch, error: Error) -> Error {
        branch.plan.stage_error(branch.index_of(self.id), error)
    }

    fn measurements(&self, branch: &Branch) -> Result<Measurements<'a>> {
        let plan = MeasuringPlan::new(
            branch.number,
            &branch.plan,
            branch.index_of(self.id),
            branch.view.clone(),
        )?;
        Ok(Measurements::new(self.measuring, plan))
    }

    /// Settles a stage for which a branch needs to know nothing of the others.
    async fn settle_alone(&self, branch: &mut Branch) -> Result<()> {
        let mut measurements = self.measurements(branch)?;
        let chunks = Arc::clone(&measurements.plan.chunks);
        let (mut counts, mut classes) = (vec![0; chunks.cell_count()], BTreeMap::new());
        let visit = |chunk, values| {
            match (values, self.stage) {
                (Values::Kept(kept), _) => {
                    for (cell, own) in chunks.cells_within(chunk) {
                        counts[cell] =
                            kept.count_below(own.end as u64) - kept.count_below(own.start as u64);
                    }
                }
                (Values::Classes(names, numbers), Stage::Balance(balance)) => {
                    count_classes(&chunks, chunk, names, &numbers, &mut classes);
                    if classes.len() > MAX_CLASSES {
                        return Err(self.error(branch, too_many_classes(&balance.field)));
                    }
                }
                _ => {}
            }
            Ok(())
        };
        let bad = measurements.visit(visit).await?;
        let measured = Arc::new(measurements.measured);
        match self.stage {
            // Its bad records stay, and are reported with their batches.
            Stage::Bucket(_) => {
                branch.definition.lengths = Some(measured);
                return Ok(());
            }
            Stage::Balance(_) => {
                classes.values_mut().for_each(|counts: &mut Vec<_>| counts.sort_unstable());
                branch.definition.classes =
                    Some(Classes { measured, counts: classes.into_iter().collect() });
            }
            Stage::SlidingWindow(sliding) => {
                branch.keep(Choice::Measured { measured, hashes: None, counts }, Some(sliding.size))
            }
            _ => branch.keep(Choice::Measured { measured, hashes: None, counts }, None),
        }
        self.report(branch, bad)
    }

    async fn pack(&self, branch: &mut Branch, stage: &PackSequences) -> Result<()> {
        let mut measurements = self.measurements(branch)?;
        let chunks = Arc::clone(&measurements.plan.chunks);
        let packer = Packer { length: stage.length, mode: stage.mode };
        let (mut counts, mut tokens, mut touched_tokens) = (vec![0; chunks.cell_count()], 0, 0);
        let mut unpacked_fields = BTreeSet::new();
        let visit = |chunk, values| {
            if let Values::Tokens(unequal, lengths) = values {
                let cells = chunks.cells_within(chunk).map(|(_, own)| own);
                let packing = packer.pack(&lengths, cells);
                counts[chunks.cells(chunk)].copy_from_slice(&packing.cell_rows);
                touched_tokens = packing.touched_tokens().saturating_add(touched_tokens);
                tokens += lengths.iter().map(|&len| u64::from(len)).sum::<u64>();
                unpacked_fields.extend(unequal);
            }
            Ok(())
        };
        let bad = measurements.visit(visit).await?;
        let mut warn = |warning: String| {
            let warning = self.error(branch, Error::pipeline(warning)).to_string();
            branch.definition.warnings.push(warning);
        };
        for name in &unpacked_fields {
            warn(format!(
                "field {name:?} is left out, as it is not as long as {:?} in every record",
                stage.field
            ));
        }
        let slots = counts.iter().sum::<u64>() * stage.length;
        if slots - tokens > (slots / WASTEFUL_SHARE).max(WASTEFUL_ROWS * stage.length) {
            warn(format!(
                "{:.0}% of the rows is padding; each file's documents are packed among themselves, \
                 so use larger files, or with best_fit longer rows",
                100.0 * (slots - tokens) as f64 / slots as f64
            ));
        }
        let (measured, unpacked_fields) =
            (Arc::new(measurements.measured), unpacked_fields.into_iter().collect());
        branch.keep(
            Choice::Packed(Packed {
                measured,
                packer,
                counts,
                tokens,
                touched_tokens,
                unpacked_fields,
            }),
            None,
        );
        self.report(branch, bad)
    }

    /// The parts' bounds depend on every branch's values, so each measurement is read twice.
    async fn split_by_value(
        &self,
        branches: &mut [Branch],
        part: usize,
        sizes: &[u64],
    ) -> Result<()> {
        let (mut by_hash, mut all) = (vec![0; usize::from(HASHES) + 1], Vec::new());
        for branch in branches.iter_mut() {
            let mut measurements = self.measurements(branch)?;
            let count = |_, values| {
                if let Values::Hashes(hashes) = values {
                    hashes.into_iter().for_each(|hash| by_hash[usize::from(hash)] += 1);
                }
                Ok(())
            };
            let bad = measurements.visit(count).await?;
            self.report(branch, bad)?;
            all.push(measurements);
        }
        let kept = split_hashes(&by_hash, sizes).swap_remove(part);
        for (branch, mut measurements) in branches.iter_mut().zip(all) {
            let chunks = Arc::clone(&measurements.plan.chunks);
            let mut counts = vec![0; chunks.cell_count()];
            let count = |chunk, values| {
                if let Values::Hashes(hashes) = values {
                    for (cell, own) in chunks.cells_within(chunk) {
                        counts[cell] =
                            hashes[own].iter().filter(|hash| kept.contains(hash)).count() as u64;
                    }
                }
                Ok(())
            };
            measurements.visit(count).await?;
            let measured = Arc::new(measurements.measured);
            branch.keep(Choice::Measured { measured, hashes: Some(kept.clone()), counts }, None);
        }
        Ok(())
    }

    /// No batch will meet the bad records that measuring left out, so they are reported here.
    fn report(&self, branch: &mut Branch, BadRecords { count, first }: BadRecords) -> Result<()> {
        let Some(first) = first else { return Ok(()) };
        let limit = branch.plan.error_limit().unwrap_or(0);
        if count > limit {
            return Err(self.error(branch, too_many_skipped(&Error::data(first), limit)));
        }
        let warning = Error::data(format!(
            "skip_errors leaves out {count} bad records, the first of which is {first}"
        ));
        branch.definition.warnings.push(self.error(branch, warning).to_string());
        Ok(())
    }
}

fn split_by_position(branches: &mut [Branch], split: &RandomSplit, sizes: &[u64]) {
    let (records, mut offset) = (records(branches), 0);
    for branch in branches {
        let len = branch.view.records().len();
        let sizes = sizes[..=split.part].to_vec();
        branch.keep(Choice::Split(Split { sizes, records, offset, seed: split.seed }), None);
        offset += len;
    }
}

/// Adds each class's records in each cell of a chunk. `numbers` are indices into `names`.
fn count_classes(
    chunks: &Chunks,
    chunk: usize,
    names: Vec<String>,
    numbers: &[u16],
    classes: &mut BTreeMap<String, Vec<(u32, u64)>>,
) {
    let mut counts = vec![Vec::<(u32, u64)>::new(); names.len()];
    for (cell, own) in chunks.cells_within(chunk) {
        for &number in numbers[own].iter().filter(|&&number| number != NO_VALUE) {
            let counts = &mut counts[usize::from(number)];
            match counts.last_mut() {
                Some((last, count)) if *last == cell as u32 => *count += 1,
                _ => counts.push((cell as u32, 1)),
            }
        }
    }
    for (name, counts) in names.into_iter().zip(counts) {
        classes.entry(name).or_default().extend(counts);
    }
}
