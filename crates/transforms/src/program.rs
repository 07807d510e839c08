//! A compiled pipeline.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use forebay_columns::{RowError, Table};
use forebay_plan::{DType, Error, Field, Pipeline, Result, Schema, Sequence, Shape};

use crate::{
    batch::Batcher,
    checker::Checked,
    convert::Conversion,
    op::{Context, Live, Op, Origin, Stopwatch, take_column},
    planner::{self, Step},
    rows,
    scope::Type,
};

/// The per-record stages of a pipeline, checked and planned. Any number of threads may share one.
pub struct Program {
    source_fields: Vec<String>,
    unread_fields: usize,
    unused_stages: Vec<Origin>,
    steps: Vec<Step>,
    batcher: Batcher,
    on_trainer: Vec<Conversion>,
    /// A record as `run` returns it.
    part: Schema,
    names: Vec<Arc<str>>,
    schema: Schema,
    error_limit: Option<u64>,
    /// The kind of each stage, and the time spent in it. The last is for batching with no `batch`.
    kinds: Vec<String>,
    nanos: Vec<AtomicU64>,
}

impl Program {
    /// Checks and plans a pipeline, which must not [need a sample](crate::needs_sample).
    pub fn compile(pipeline: &Pipeline, source: &Schema) -> Result<Self> {
        Self::plan(pipeline, source, true)
    }

    /// With `optimize` off, each stage is a step of its own: the twin that tests compare with.
    pub(crate) fn plan(pipeline: &Pipeline, source: &Schema, optimize: bool) -> Result<Self> {
        let Checked { mut nodes, scope, delivered, batcher } =
            Checked::new(pipeline, Some(source))?;
        let (Some(mut part), Some(schema)) = (scope.schema(), delivered.schema()) else {
            return Err(Error::pipeline(
                "parse_example: the features could not be inferred; pass them as an argument",
            ));
        };
        let error_limit = nodes.iter().find_map(|node| match node.op {
            Op::SkipErrors(limit) => Some(limit),
            _ => None,
        });
        let names_of = |schema: &Schema| -> Vec<String> {
            schema.fields.iter().map(|field| field.name.clone()).collect()
        };
        let (mut source_fields, mut unused_stages) = (names_of(source), Vec::new());
        if optimize {
            let mut live = Live::from_iter(names_of(&part));
            unused_stages = planner::prune(&mut nodes, &mut live);
            source_fields.retain(|name| live.contains(name));
        }
        let mut steps = planner::steps(nodes, optimize);
        let on_trainer =
            if optimize { planner::defer(&mut steps, &batcher.pad) } else { Vec::new() };
        for field in &mut part.fields {
            let conversion = on_trainer.iter().find(|later| *later.field == field.name);
            if let Some(input) = conversion.and_then(Conversion::input) {
                (field.dtype, field.shape) = (input.dtype, input.shape.clone());
            }
        }
        let keys = on_trainer.iter().flat_map(Conversion::draw_keys);
        part.fields.extend(keys.map(|keys| Field::scalar(keys.name(), DType::U64)));
        let kinds = pipeline.stages.iter().map(|stage| stage.kind.clone());
        let kinds: Vec<_> = kinds.chain(["batch".to_owned()]).collect();
        Ok(Self {
            unread_fields: source.fields.len() - source_fields.len(),
            source_fields,
            unused_stages,
            steps,
            batcher,
            on_trainer,
            names: names_of(&part).into_iter().map(Arc::from).collect(),
            part,
            schema,
            error_limit,
            nanos: kinds.iter().map(|_| AtomicU64::new(0)).collect(),
            kinds,
        })
    }

    /// The fields to read, in the source's order. There may be none.
    pub fn source_fields(&self) -> &[String] {
        &self.source_fields
    }

    /// The fields of one record of a finished batch.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Runs the per-record stages on part of a batch. A part with no rows needs no columns.
    pub fn run(&self, mut part: Table, context: &Context) -> Result<Table, RowError> {
        assert_eq!(part.rows, context.records.len(), "the context names one record for each row");
        if part.rows == 0 {
            return Ok(rows::empty_table(&self.part));
        }
        let mut watch = Stopwatch::start(&self.nanos);
        for step in &self.steps {
            step.run(&mut part, context, &mut watch)?;
        }
        if !part.columns.iter().map(|(name, _)| name).eq(&self.names) {
            let columns = self.names.iter().map(|n| Ok((n.clone(), take_column(&mut part, n)?)));
            part.columns = columns.collect::<Result<_, _>>()?;
        }
        self.batcher.settle(&mut part)?;
        Ok(part)
    }

    /// Joins the results of [`Self::run`] into what crosses the wire. Arrays in it have one shape
    /// to a column, but may not be stacked yet. An error's row counts from the start of the batch.
    /// A batch with no rows takes the shapes of its first part.
    pub fn collate(&self, mut parts: Vec<Table>, _context: &Context) -> Result<Table, RowError> {
        let mut watch = Stopwatch::start(&self.nanos);
        if parts.iter().all(|part| part.rows == 0) {
            parts = vec![rows::empty_like(&self.part, parts.first())];
        }
        let batch = self.batcher.collate(parts);
        watch.lap(self.batch_stage());
        batch
    }

    /// Makes a collated batch ready for the training loop: dense, strings and ragged columns only.
    pub fn finish(&self, mut batch: Table) -> Result<Table> {
        let mut watch = Stopwatch::start(&self.nanos);
        let finished = (self.on_trainer.iter())
            .try_for_each(|conversion| conversion.run(&mut batch, &mut watch))
            .and_then(|()| self.batcher.finish(&mut batch));
        watch.lap(self.batch_stage());
        finished.map(|()| batch).map_err(|error| Error::internal(error.message))
    }

    /// Whether [`Self::finish`] does next to nothing for a batch whose arrays are stacked already.
    pub fn finish_is_free(&self) -> bool {
        self.on_trainer.is_empty() && self.batcher.mask.is_none()
    }

    /// Whether a record takes tens of microseconds or more.
    pub fn is_heavy(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Image(chain) if chain.is_heavy()))
    }

    /// The bytes in a record after [`Self::collate`] and after [`Self::finish`], if they are fixed.
    pub fn row_bytes(&self) -> Option<(usize, usize)> {
        let total = |schema: &Schema| -> Option<usize> {
            schema.fields.iter().map(|f| Type::new(f.dtype, f.shape.clone()).bytes()).sum()
        };
        Some((total(&self.part)?, total(&self.schema)?))
    }

    /// How many bad records `skip_errors` allows for each rank and epoch.
    pub fn error_limit(&self) -> Option<u64> {
        self.error_limit
    }

    /// The plan, a line for each step.
    pub fn explain(&self) -> Vec<String> {
        let mut read = format!("read: {}", list(&self.source_fields));
        if self.unread_fields > 0 {
            read += &format!(" ({} more never read)", self.unread_fields);
        }
        let mut lines = vec![read];
        lines.extend(self.steps.iter().map(Step::describe));
        lines.extend(self.unused_stages.iter().map(|Origin { kind, index, .. }| {
            format!("{kind} (stage {}): not run, as nothing uses its result", index + 1)
        }));
        let padded = |name: &str| self.batcher.pad.contains_key(name);
        let fields = self.part.fields.iter().map(|field| match field.shape {
            Shape::Ragged(_) if padded(&field.name) => format!("{field} padded"),
            _ => field.to_string(),
        });
        lines.push(format!("batch: {}", list(&fields.collect::<Vec<_>>())));
        lines.extend(self.on_trainer.iter().map(|c| format!("on the trainer, {}", c.describe())));
        lines.extend(self.batcher.mask.iter().map(|mask| {
            format!("on the trainer, batch: fill to {} rows and add {mask}", self.batcher.size)
        }));
        lines
    }

    /// The time spent so far on all threads, by method name. A fused pass counts for its costliest
    /// stage.
    pub fn timings(&self) -> Vec<(String, Duration)> {
        let mut timings: Vec<(String, Duration)> = Vec::new();
        for (kind, nanos) in self.kinds.iter().zip(&self.nanos) {
            let time = Duration::from_nanos(nanos.load(Relaxed));
            match timings.iter_mut().find(|(name, _)| name == kind) {
                Some((_, total)) => *total += time,
                None if kind != "batch" && Sequence::KINDS.contains(&kind.as_str()) => {}
                None => timings.push((kind.clone(), time)),
            }
        }
        timings
    }

    fn batch_stage(&self) -> usize {
        self.batcher.stage.unwrap_or(self.kinds.len() - 1)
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
