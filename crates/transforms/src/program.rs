//! A compiled pipeline.

mod advice;
mod branches;
mod explain;

use std::{
    ops::Range,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use forebay_columns::{RowError, Table, unify_fields};
use forebay_plan::{DType, Error, Field, Plan, Result, Schema};

use crate::{
    Fault, Functions, Load, Map,
    batch::{self, Batcher},
    checker::{Checked, End, Walked},
    context::{Context, FILLER, Live, StageRef, Stopwatch},
    convert::{Conversion, Lookup},
    planner::{self, Pass},
    rows,
    scope::Type,
    section::{Passes, Section, Work},
    stages::pack_sequences::{self, Cut},
    timings::Timings,
    token_rows,
};

/// Which of the per-record stages to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Those before the stage that joins records, but after any `cache` before that. They are run as
    /// records are read.
    BeforeJoining,
    /// All those after any stage that joins records.
    All,
    /// Those whose result `cache` keeps.
    BeforeCache,
    /// Those of [`Self::All`] that follow `cache`.
    AfterCache,
}

/// Stages of one phase that run without waiting for storage.
pub struct Leg<'a> {
    sections: Range<usize>,
    /// Whether it calls Python.
    pub calls_python: bool,
    /// The files to load after it. Another leg then follows.
    pub load: Option<&'a Load>,
}

/// The per-record stages of a pipeline, checked and planned. Any number of threads may share one.
pub struct Program {
    plan: Plan,
    source_fields: Vec<String>,
    unread_fields: usize,
    unused_stages: Vec<StageRef>,
    sections: Vec<Section>,
    /// How many sections come before records are joined, before the cache, and before parts are collated.
    unjoined_sections: usize,
    cached_sections: usize,
    record_sections: usize,
    batcher: Batcher,
    on_trainer: Vec<Conversion>,
    on_device: Vec<Lookup>,
    /// A record as `run` returns it, unless a `map` decides that.
    part: Option<Schema>,
    /// The same for a record as it crosses the wire.
    sent: Option<Schema>,
    /// The same for a record that is yet to be joined with others.
    unjoined: Option<Schema>,
    schema: Schema,
    /// The time spent in each stage, then in batching with no `batch`, then in a data set.
    nanos: Vec<Arc<AtomicU64>>,
    timings: Arc<Timings>,
}

/// How far a plan is rewritten.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rewrite {
    /// Each stage is a pass of its own: the twin that tests compare with.
    #[cfg(test)]
    Nothing,
    /// Every stage runs where the batch is made.
    Passes,
    /// Closing stages are left to the trainer too.
    All,
}

impl Program {
    /// Checks and optimises a plan, which must have no [stage to infer](Plan::stage_to_infer).
    pub fn compile(plan: &Plan, source: &Schema) -> Result<Self> {
        Self::build(plan, source, Rewrite::All, Timings::new(plan))
    }

    /// The program that measures a branch's records for the stage at `index`. It turns each into a
    /// value for a [`MeasurementBuilder`](crate::MeasurementBuilder).
    pub fn for_measuring(branch: &Plan, index: usize, source: &Schema) -> Result<Self> {
        let (plan, mut cached) = (branch.measuring(index), Live::new());
        if branch.measures_through_cache(index) {
            let training = Self::compile(branch, source)?;
            cached.extend(training.cached_fields().into_iter().flatten().map(ToString::to_string));
        }
        Self::build_caching(&plan, source, Rewrite::Passes, Timings::new(&plan), &cached)
    }

    pub(crate) fn build(
        plan: &Plan,
        source: &Schema,
        rewrite: Rewrite,
        timings: Arc<Timings>,
    ) -> Result<Self> {
        Self::build_caching(plan, source, rewrite, timings, &Live::new())
    }

    /// Its cache also keeps the `cached` fields, whether or not the stages after it need them.
    fn build_caching(
        plan: &Plan,
        source: &Schema,
        rewrite: Rewrite,
        timings: Arc<Timings>,
        cached: &Live,
    ) -> Result<Self> {
        let optimize = matches!(rewrite, Rewrite::Passes | Rewrite::All);
        let Checked { sections: walked, collated, batcher } = Checked::new(plan, Some(source))?;
        let through = |is_it: fn(&End) -> bool| {
            walked.iter().position(|walked| is_it(&walked.end)).map_or(0, |index| index + 1)
        };
        let unjoined_sections = through(|end| matches!(end, End::Join));
        let cached_sections = through(|end| matches!(end, End::Cache));
        let record_sections = through(|end| matches!(end, End::Collate));
        let known_sections = match through(|end| matches!(end, End::Map(_) | End::Decode(_))) {
            0 => walked.len(),
            count => count,
        };
        let (is_deferred, last) = (known_sections < walked.len(), walked.len() - 1);

        let (mut sections, mut unused_stages, mut on_trainer) = (vec![], vec![], vec![]);
        let (mut live, mut part, mut sent, mut unjoined) = (Live::new(), None, None, None);
        // Backwards, as what a section must make depends on what the next one needs.
        for (index, walked) in walked.into_iter().enumerate().rev() {
            let Walked { stages, entry, mut nodes, exit, mut end } = walked;
            if index >= known_sections {
                let work = Work::Deferred(entry, Default::default());
                sections.insert(0, Section { stages, work, end });
                continue;
            }
            let mut fields = exit.schema().ok_or_else(|| {
                Error::pipeline(
                    "parse_example: the features could not be inferred; pass them as an argument",
                )
            })?;
            match (&mut end, plan.packing()) {
                (End::Load(load), _) if optimize => load.prune(&mut live),
                (End::Cache, _) => live.extend(cached.iter().cloned()),
                // Measuring needs all the lists, and the cache has to be the one that it fills.
                (End::Join, _) if plan.caches_documents() => live.extend(exit.names()),
                (End::Join, Some((_, pack))) => live.extend([pack.field.clone()]),
                _ => {}
            }
            if optimize && matches!(end, End::Cache | End::Join | End::Load(_)) {
                fields.fields.retain(|field| live.contains(&field.name));
            }
            live = fields.fields.iter().map(|field| field.name.clone()).collect();
            if optimize {
                unused_stages.splice(..0, planner::prune(&mut nodes, &mut live));
            }
            let mut passes = planner::passes(nodes, optimize);
            if index == last {
                if rewrite == Rewrite::All && !batcher.keeps_records {
                    let is_padded = |field: &str| {
                        matches!(end, End::Collate) && batcher.pad.contains_key(field)
                    };
                    on_trainer = planner::defer(&mut passes, is_padded);
                    before_conversions(&mut fields, &on_trainer);
                }
                sent = Some(fields.clone());
            }
            if matches!(end, End::Collate) {
                part = Some(fields.clone());
            }
            if matches!(end, End::Join) {
                unjoined = Some(fields.clone());
            }
            let names = fields.fields.iter().map(|field| field.name.as_str().into()).collect();
            let work = Work::Planned(Arc::new(Passes { passes, names }));
            sections.insert(0, Section { stages, work, end });
        }
        let source_fields = source.fields.iter().map(|field| field.name.clone());
        let source_fields: Vec<_> =
            source_fields.filter(|name| !optimize || live.contains(name)).collect();
        Ok(Self {
            plan: plan.clone(),
            unread_fields: source.fields.len() - source_fields.len(),
            source_fields,
            unused_stages,
            sections,
            unjoined_sections,
            cached_sections,
            record_sections,
            batcher,
            on_trainer,
            on_device: Vec::new(),
            part,
            sent,
            unjoined,
            schema: collated.schema().filter(|_| !is_deferred).unwrap_or_default(),
            nanos: timings.counters(plan),
            timings,
        })
    }

    /// Has batches hold their records as the stages leave them: unpadded, of any shapes, with their
    /// missing values marked, and with no mask. That is for statistics, and no `map` of batches.
    pub fn keep_records_as_they_are(&mut self) {
        self.batcher.keeps_records = true;
    }

    /// Has [`Self::finish`] leave out the closing stages that an accelerator can run.
    pub fn leave_lookups_to_device(&mut self) {
        self.on_trainer.retain(|conversion| {
            let lookup = conversion.as_lookup();
            let stays = lookup.is_none();
            self.on_device.extend(lookup);
            stays
        });
    }

    /// What is left to do to a finished batch. The filler of a short batch has to stay zero.
    pub fn lookups(&self) -> &[Lookup] {
        &self.on_device
    }

    /// The fields to read, in the source's order. There may be none.
    pub fn source_fields(&self) -> &[String] {
        &self.source_fields
    }

    /// The fields of one record of a finished batch. After a `map` none are known.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Whether only records tell its fields' types: after Python, or after an unchanged image.
    pub fn learns_fields_from_records(&self) -> bool {
        self.sections.iter().any(|section| section.planned().is_none())
    }

    /// Whether its first stage is as quick on records that lie anywhere in memory as on a copy of
    /// them, and is the last to need them.
    pub fn reads_scattered_records(&self) -> bool {
        let first = self.sections.first().and_then(|section| section.planned()?.passes.first());
        self.unjoined_sections == 0
            && matches!(first, Some(Pass::Table(_, op)) if op.reads_scattered_records())
    }

    /// What the user should know about the records that it has run on so far.
    pub fn warnings(&self) -> Vec<String> {
        self.sections.iter().flat_map(Section::warnings).collect()
    }

    /// Its calls of Python, in order.
    pub fn maps(&self) -> impl Iterator<Item = &Map> {
        self.sections.iter().filter_map(|section| match &section.end {
            End::Map(map) => Some(map),
            _ => None,
        })
    }

    /// The fields that the cache keeps, unless a `map` decides that.
    pub fn cached_fields(&self) -> Option<&[Arc<str>]> {
        Some(&self.sections[..self.cached_sections].last()?.planned()?.names)
    }

    /// Packs documents, as [`Phase::BeforeJoining`] left them, into a row for each list of cuts.
    /// `fields` is any table of such documents.
    pub fn pack(&self, fields: &Table, rows: &[Vec<Cut>]) -> Result<Table> {
        let (index, stage) = self.plan.packing().expect("only a pipeline that packs has cuts");
        let mut stopwatch = Stopwatch::start(&self.nanos);
        let packed = pack_sequences::pack(stage, self.plan.unpacked_fields(), fields, rows);
        stopwatch.lap(index);
        packed.map_err(|error| self.plan.stage_error(index, error))
    }

    /// Runs the per-record stages on part of a batch. A part with no rows needs no columns.
    pub fn run(&self, part: Table, context: &Context) -> Result<Table, RowError> {
        let [leg] = &self.legs(Phase::All)[..] else {
            return Err(RowError::new(usize::MAX, "this process loads no files"));
        };
        if part.rows == 0 {
            return Ok(self.empty_result(Phase::All));
        }
        self.run_leg(leg, part, context, &()).map_err(in_no_row)
    }

    /// A phase's stages, cut wherever files have to be loaded. There is at least one leg.
    pub fn legs(&self, phase: Phase) -> Vec<Leg<'_>> {
        let (joined, cached) = (self.unjoined_sections, self.cached_sections);
        let Range { mut start, end } = match phase {
            Phase::BeforeCache if cached < joined => 0..cached,
            Phase::BeforeCache => joined..cached,
            Phase::BeforeJoining if cached < joined => cached..joined,
            Phase::BeforeJoining => 0..joined,
            Phase::All => joined..self.record_sections,
            Phase::AfterCache => joined.max(cached)..self.record_sections,
        };
        let leg = |sections: Range<usize>| {
            let own = &self.sections[sections.clone()];
            let calls_python = own.iter().any(|section| matches!(section.end, End::Map(_)));
            Leg { sections, calls_python, load: own.last().and_then(Section::load) }
        };
        let mut legs = Vec::new();
        while let Some(last) = (start..end).find(|&index| self.sections[index].load().is_some()) {
            legs.push(leg(start..last + 1));
            start = last + 1;
        }
        legs.push(leg(start..end));
        legs
    }

    /// What a phase gives for no records. After a `map`, it has no fields.
    pub fn empty_result(&self, phase: Phase) -> Table {
        let fields = if phase == Phase::BeforeJoining { &self.unjoined } else { &self.part };
        fields.as_ref().map(rows::empty_table).unwrap_or_default()
    }

    /// Runs one leg on part of a batch, which has at least one row.
    pub fn run_leg(
        &self,
        leg: &Leg,
        mut part: Table,
        context: &Context,
        functions: &dyn Functions,
    ) -> Result<Table, Fault> {
        assert_eq!(part.rows, context.records.len(), "the context names one record for each row");
        if leg.sections.start == 0 {
            token_rows::widen(self.plan.source(), &mut part);
        }
        let mut stopwatch = Stopwatch::start(&self.nanos);
        for section in &self.sections[leg.sections.clone()] {
            let passes = section.passes(&part, &self.plan, &self.batcher)?;
            passes.run(&mut part, context, &mut stopwatch)?;
            match &section.end {
                End::Map(map) => {
                    part = map.run(part, context, functions)?;
                    stopwatch.lap(map.stage());
                }
                End::Decode(decode) => {
                    decode.run(&mut part, context)?;
                    stopwatch.lap(decode.origin.index);
                }
                End::Collate => self.batcher.settle(&mut part)?,
                End::Join => Batcher::default().settle(&mut part)?,
                End::Load(_) | End::Cache | End::Last => {}
            }
        }
        Ok(part)
    }

    /// Joins the results of [`Self::run`] into what crosses the wire. Arrays in it have one shape
    /// to a column, but may not be stacked yet. An error's row counts from the start of the batch.
    /// A batch with no rows takes the shapes of its first part.
    ///
    /// If it [has batch stages](Self::has_batch_stages), [`Self::run_batch_stages`] comes next.
    pub fn collate(&self, mut parts: Vec<Table>) -> Result<Table, RowError> {
        let mut stopwatch = Stopwatch::start(&self.nanos);
        match &self.part {
            Some(part) if parts.iter().all(|part| part.rows == 0) => {
                parts = vec![rows::empty_like(part, parts.first())];
            }
            Some(_) => {}
            None => unify_fields(&mut parts),
        }
        let batch = self.batcher.collate(parts);
        stopwatch.lap(self.batch_stage());
        batch
    }

    /// Gives the parts of several branches the same fields in the same order, if they can have them.
    pub fn align(&self, parts: &mut [Table]) {
        if let Some(schema) = &self.part {
            let place = |name: &str| schema.fields.iter().position(|field| field.name == name);
            for part in parts.iter_mut() {
                let names = part.columns.iter().map(|(name, _)| &**name);
                if !names.eq(schema.fields.iter().map(|field| field.name.as_str())) {
                    part.columns.sort_by_cached_key(|(name, _)| place(name));
                }
            }
        }
        unify_fields(parts);
    }

    /// Whether any stage takes whole batches: `mixup`, or a `map` after `batch`.
    pub fn has_batch_stages(&self) -> bool {
        self.record_sections < self.sections.len()
    }

    /// Runs the stages from the first that takes whole batches on, on a collated batch.
    pub fn run_batch_stages(
        &self,
        mut batch: Table,
        context: &Context,
        functions: &dyn Functions,
    ) -> Result<Table, Fault> {
        if batch.rows == 0 && !self.plan.maps_batches() {
            match &self.sent {
                Some(sent) => return Ok(rows::empty_table(sent)),
                None if batch.columns.is_empty() => return Ok(batch),
                None => {}
            }
        }
        let mut stopwatch = Stopwatch::start(&self.nanos);
        let (mut records, mut is_finished) = (context.records.to_vec(), false);
        for section in &self.sections[self.record_sections..] {
            let passes = section.passes(&batch, &self.plan, &self.batcher)?;
            if batch.rows != records.len() && !passes.passes.is_empty() {
                return Err(Fault::Job(Error::pipeline(format!(
                    "map made {} rows of {}, so no built-in stage can follow it; move those before it",
                    batch.rows,
                    records.len()
                ))));
            }
            passes.run(&mut batch, &Context { records: &records, ..*context }, &mut stopwatch)?;
            if let End::Decode(decode) = &section.end {
                decode.run(&mut batch, context)?;
                stopwatch.lap(decode.origin.index);
                continue;
            }
            batch = Batcher::default().collate(vec![batch])?;
            if let End::Map(map) = &section.end {
                // The first function gets the batch as a training loop would.
                if !std::mem::replace(&mut is_finished, true) {
                    self.batcher.finish(&mut batch)?;
                    records.resize(batch.rows, FILLER);
                    stopwatch.lap(self.batch_stage());
                }
                batch = map.run(batch, context, functions)?;
                stopwatch.lap(map.stage());
            }
        }
        Ok(batch)
    }

    /// Makes a collated batch ready for the training loop: dense, strings and ragged columns only.
    pub fn finish(&self, mut batch: Table) -> Result<Table> {
        let mut stopwatch = Stopwatch::start(&self.nanos);
        let finished = (self.on_trainer.iter())
            .try_for_each(|conversion| conversion.run(&mut batch, &mut stopwatch))
            .and_then(|()| match self.plan.maps_batches() {
                true => batch::stack(&mut batch),
                false => self.batcher.finish(&mut batch),
            });
        stopwatch.lap(self.batch_stage());
        finished.map(|()| batch).map_err(|error| Error::internal(error.message))
    }

    /// Whether [`Self::finish`] computes anything, besides stacking arrays and filling a short batch.
    pub fn has_closing_stages(&self) -> bool {
        !self.on_trainer.is_empty()
    }

    /// Whether a record takes tens of microseconds or more.
    pub fn is_heavy(&self) -> bool {
        let planned = self.sections.iter().filter_map(Section::planned);
        let mut passes = planned.flat_map(|planned| &planned.passes);
        self.part.is_none()
            || self.loads_files()
            || passes.any(|pass| matches!(pass, Pass::Image(c) if c.is_heavy()))
    }

    /// Whether it reads the files that records name.
    pub fn loads_files(&self) -> bool {
        self.sections.iter().any(|section| section.load().is_some())
    }

    /// The bytes in a record after [`Self::collate`] and after [`Self::finish`], if they are fixed.
    pub fn row_bytes(&self) -> Option<(usize, usize)> {
        Some((fixed_bytes(self.sent.as_ref()?)?, fixed_bytes(&self.schema)?))
    }

    /// The bytes in a record after [`Phase::BeforeJoining`], if they are fixed.
    pub fn unjoined_row_bytes(&self) -> Option<usize> {
        fixed_bytes(self.unjoined.as_ref()?)
    }

    /// How many bad records `skip_errors` allows for each rank and epoch.
    pub fn error_limit(&self) -> Option<u64> {
        self.plan.error_limit()
    }

    /// The time spent so far, by all threads and branches, in each of the pipeline's
    /// [timed stages](crate::timed_stages). A resize that is fused with decoding gets its share, as
    /// found by sampling. Conversions that are one kernel count for one of their stages.
    pub fn times(&self) -> impl ExactSizeIterator<Item = Duration> {
        self.timings.times()
    }

    /// [`Self::times`] by method name.
    pub fn timings(&self) -> Vec<(String, Duration)> {
        self.timings.by_name()
    }

    fn batch_stage(&self) -> usize {
        self.batcher.stage.unwrap_or(self.plan.stages().len())
    }
}

fn fixed_bytes(schema: &Schema) -> Option<usize> {
    schema.fields.iter().map(|field| Type::new(field.dtype, field.shape.clone()).bytes()).sum()
}

/// Turns the fields after some conversions into those before them.
fn before_conversions(schema: &mut Schema, conversions: &[Conversion]) {
    for field in &mut schema.fields {
        let conversion = conversions.iter().find(|later| *later.field == field.name);
        if let Some(input) = conversion.and_then(Conversion::input) {
            (field.dtype, field.shape) = (input.dtype, input.shape.clone());
        }
    }
    let keys = conversions.iter().flat_map(Conversion::draw_keys);
    schema.fields.extend(keys.map(|keys| Field::scalar(keys.name(), DType::U64)));
}

fn in_no_row(fault: Fault) -> RowError {
    match fault {
        Fault::Row(error) => error,
        Fault::Job(error) => RowError::new(usize::MAX, error.message()),
    }
}

/// Joins names, eliding the end of a long list.
pub(crate) fn list(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match names.len() {
        0 => "no fields".to_owned(),
        1..=SHOWN => shown.join(", "),
        all => format!("{} and {} more", shown.join(", "), all - SHOWN),
    }
}
