//! Works out how a job is to be run. Nothing here does IO, so the dispatcher, the workers and the
//! trainer all reach the same [`JobPlan`] from a job's definition.

mod advice;
mod explain;
mod input;
mod profile;

use std::{ops::Range, sync::Arc};

use forebay_plan::{
    Cursor, Error, File, Identity, Job, Layout, RecordId, Result, Schedule, Span, digest,
    stages::Role,
};
pub use forebay_transforms::KERNEL_VERSION;
use forebay_transforms::Program;

pub use crate::{
    advice::needed_interleave,
    input::InputPlan,
    profile::{Extent, Profile, ReadProfile, Reading},
};

/// A job, and all that follows from its definition.
pub struct JobPlan {
    /// The job.
    pub job: Job,
    /// Where its records come from. [`RecordId::input`] is an index into these.
    pub inputs: Vec<Arc<InputPlan>>,
    /// Its per-record stages and its batching, optimised.
    pub program: Program,
    /// How its batches are best made.
    pub profile: Profile,
}

/// Consecutive positions in the order of one input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    /// The input's index in [`JobPlan::inputs`].
    pub input: usize,
    /// The positions.
    pub span: Span,
}

impl JobPlan {
    /// Plans a job for a process that makes the batches of one rank in `ranks`. A worker, which
    /// reads for all ranks, passes 1.
    pub fn new(job: Job, ranks: u64) -> Result<Self> {
        if job.kernel_version != KERNEL_VERSION {
            return Err(Error::pipeline(format!(
                "the job needs kernel version {}, but this process has {KERNEL_VERSION}; run the \
                 same release of Forebay everywhere",
                job.kernel_version
            )));
        }
        let program = Program::compile(&job.plan, &job.manifest.schema)?;
        let inputs = vec![Arc::new(InputPlan::new(&job, program.source_fields(), ranks))];
        let reads: Vec<_> = inputs.iter().map(|input| input.read).collect();
        let profile = Profile::new(&reads, &program, job.plan.sequence().batch_size());
        Ok(Self { job, inputs, program, profile })
    }

    /// The steps of one rank.
    pub fn schedule(&self, layout: Layout) -> Schedule {
        Schedule::new(self.job.plan.sequence(), self.job.manifest.records(), layout)
    }

    /// Whether an epoch has no positions.
    pub fn is_empty(&self) -> bool {
        self.inputs.iter().all(|input| input.order.is_empty())
    }

    /// Whether `span` could be one of its batches.
    pub fn is_batch(&self, span: Span) -> bool {
        span.len() <= self.profile.batch_size && !self.is_empty()
    }

    /// Which input fills each stretch of a span's positions, in order.
    ///
    /// A pipeline has one input, whose positions are the job's. Only this method and the two after
    /// it rely on that.
    pub fn select(&self, span: Span) -> Vec<Selection> {
        vec![Selection { input: 0, span }]
    }

    /// The positions around `cursor` that are read together. The job must not be empty.
    pub fn window_around(&self, cursor: Cursor) -> Range<u64> {
        self.inputs[0].order.window_around(cursor.epoch, cursor.position)
    }

    /// What gives its positions their meaning.
    pub fn identity(&self) -> Identity {
        self.inputs[0].identity()
    }

    /// The records of a span, in order. This builds each window anew, so it is not for hot paths.
    pub fn records(&self, span: Span) -> Vec<RecordId> {
        let selections = self.select(span).into_iter();
        selections.flat_map(|own| self.inputs[own.input].order.records(own.span)).collect()
    }

    /// The file that holds a record, and the record's number in it.
    pub fn origin(&self, record: RecordId) -> (&File, u64) {
        let input = &self.inputs[record.input as usize];
        let (shard, number) = input.order.origin(record);
        (&input.manifest.shards[shard].file, number)
    }

    /// Names a record, and its file, in an error.
    pub fn record_error(&self, record: RecordId, error: Error) -> Error {
        let (file, number) = self.origin(record);
        error.in_file(&file.url).at_record(number)
    }

    /// If the job has a `cache`: a name for all that decides what it holds of `input`'s records.
    /// `format` is the version of the cache's own format.
    pub fn cache_key(&self, input: &InputPlan, format: u32) -> Option<String> {
        let (index, cache) = self.job.plan.cache()?;
        let mut stages = Vec::new();
        for stage in &self.job.plan.stages()[..index] {
            if stage.role() == Role::Transform {
                stages.push((stage.kind(), stage.normalized().args.to_string()));
            }
        }
        let source = &input.source.format;
        Some(digest(&(
            (format, env!("CARGO_PKG_VERSION"), self.job.kernel_version),
            (source.kind(), source.normalized_args().to_string(), &input.manifest),
            stages,
            self.program.cached_fields(),
            &cache.version,
        )))
    }

    /// What a user should know about the data and its order before reading it.
    pub fn warnings(&self) -> Vec<String> {
        [self.shuffle_warnings(), self.data_warnings()].concat()
    }

    /// Those of the [warnings](Self::warnings) that hold in any order.
    pub fn data_warnings(&self) -> Vec<String> {
        const MAX_WARNINGS: usize = 100;
        self.inputs.iter().flat_map(|input| input.warnings()).take(MAX_WARNINGS).collect()
    }
}

/// The error for the bad record that takes an epoch past the limit of `skip_errors`.
pub fn too_many_skipped(last: &Error, limit: u64) -> Error {
    last.clone().context(format_args!("more than {limit} bad records, the limit of skip_errors"))
}

#[cfg(test)]
mod tests {
    use forebay_plan::{DType, Field, Manifest, Plan, Schema, Shard, Summary};

    use super::*;

    fn cache_key(stages: &str) -> String {
        let text = format!("source = {{ kind = 'read_files', paths = 'a' }}\nstage = [{stages}]");
        let file = File { url: "/a".into(), size: 9, version: "1".into() };
        let summary = Summary { records: 1, bytes: 9, ..Summary::default() };
        let manifest = Manifest {
            shards: vec![Shard { file, summary }],
            schema: Schema::new(vec![Field::scalar("data", DType::Bytes)]),
            ..Manifest::default()
        };
        let plan = Plan::from_toml(&text).unwrap();
        let job = Job { plan, manifest: manifest.into(), seed: 0, kernel_version: KERNEL_VERSION };
        let plan = JobPlan::new(job, 1).unwrap();
        plan.cache_key(&plan.inputs[0], 1).unwrap()
    }

    #[test]
    fn a_cache_key_follows_what_is_cached_and_nothing_else() {
        let key = cache_key("{ kind = 'decode_image', field = 'data' }, { kind = 'cache' }");
        let same = "{ kind = 'shuffle' }, { kind = 'skip_errors' }, \
                    { kind = 'decode_image', mode = 'rgb', field = 'data' }, { kind = 'cache' }, \
                    { kind = 'random_flip', field = 'data' }";
        assert_eq!(cache_key(same), key);
        let gray = "{ kind = 'decode_image', field = 'data', mode = 'gray' }, { kind = 'cache' }";
        assert_ne!(cache_key(gray), key);
        let newer = "{ kind = 'decode_image', field = 'data' }, { kind = 'cache', version = 2 }";
        assert_ne!(cache_key(newer), key);
    }
}
