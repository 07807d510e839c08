//! How a branch's records are measured for one stage.

use std::sync::Arc;

use forebay_condition::Condition;
use forebay_plan::{
    Assets, Error, Job, JobId, Manifest, Plan, Result, Sequence, ServiceTerms, Stage, as_toml,
    digest,
    stages::{Balance, Bucket, PackMode, PackSequences, RandomSplit, Role},
    view::{Choice, Chunks, Measured, Step},
};
use forebay_transforms::Program;
use serde::{Deserialize, Serialize};

use crate::{
    BranchPlan, InputPlan, KERNEL_VERSION, ViewPlan, check_kernel_version, input::changes_before,
};

/// All that it takes to measure any chunk of the records that reach one stage.
pub struct MeasuringPlan {
    /// Those records. Their branch's program turns each into the value that is measured.
    pub input: Arc<InputPlan>,
    /// How they are cut into chunks.
    pub chunks: Arc<Chunks>,
    /// The stage's index in the branch.
    pub index: usize,
}

impl MeasuringPlan {
    /// For the stage at `index` of the branch with this `number`, which gets the records of `view`.
    pub fn new(number: usize, plan: &Plan, index: usize, view: ViewPlan) -> Result<Self> {
        let plan = plan.clone().with_steps(&view.steps);
        let program = Program::for_measuring(&plan, index, &view.stored.manifest.schema)?.into();
        let chunks = view.chunks(matches!(plan.stages()[index], Stage::SlidingWindow(_)));
        let (label, definition) = (String::new(), Arc::default());
        let branch = Arc::new(BranchPlan {
            number,
            label,
            outer_input: None,
            plan,
            view: view.clone(),
            definition,
            program,
        });
        let input = InputPlan::new(0, &branch, view, &Sequence::default(), 0, 1).into();
        Ok(Self { input, chunks, index })
    }

    /// The stage.
    pub fn stage(&self) -> &Stage {
        &self.input.branch.plan.stages()[self.index]
    }

    /// Whether the branch's cache holds the very records that are measured. One that holds the
    /// documents below them is used as they are read.
    pub fn reads_from_cache(&self) -> bool {
        let plan = &self.input.branch.plan;
        let is_below = plan.caches_documents() && self.input.view.packed().is_some();
        plan.measures_through_cache(self.index) && !is_below
    }

    /// Names the stage in an error.
    pub fn stage_error(&self, error: Error) -> Error {
        self.input.branch.plan.stage_error(self.index, error)
    }

    /// Names the stage and a chunk's first file in an error.
    pub fn chunk_error(&self, chunk: usize, error: Error) -> Error {
        let (shard, _) = self.chunks.records().origin(self.chunks.numbers(chunk).start);
        self.stage_error(error).in_file(&self.input.manifest.shards[shard].file.url)
    }

    /// The error for a chunk that was measured twice, with different results.
    pub fn not_repeatable(&self, chunk: usize) -> Error {
        let problem = "measuring this file again gave another result; a predicate, and any map before \
                       it, must always give the same, and `version` must change when their code does";
        self.chunk_error(chunk, Error::data(problem))
    }

    /// Whether measuring calls Python.
    pub fn calls_python(&self) -> bool {
        self.input.branch.program.maps().next().is_some()
    }

    /// The stage's condition, if it gets the stored values, so that their statistics can decide it.
    pub fn condition_on_stored_values(&self) -> Option<Condition> {
        let Stage::Filter(filter) = self.stage() else { return None };
        let keeps_values = |stage: &Stage| {
            !stage.joins_records()
                && (stage.role() != Role::Transform || matches!(stage, Stage::Select(_)))
        };
        let before = &self.input.branch.plan.stages()[..self.index];
        let is_usable = self.stage().function().is_none() && before.iter().all(keeps_values);
        is_usable.then(|| Condition::parse(&filter.condition).ok())?
    }

    /// The name of its measurements, with no checksums yet.
    pub fn measured(&self) -> Measured {
        let (plan, view) = (&self.input.branch.plan, &self.input.view);
        let stages = &plan.stages()[..=self.index];
        // A version vouches for all the code before it.
        let last_version = stages.iter().rposition(|stage| stage.version().is_some());
        let last_code = stages.iter().rposition(|stage| stage.unseen_changes().is_some());
        let last_code =
            if self.stage().function().is_some() { Some(self.index) } else { last_code };
        let versions: Vec<_> = stages.iter().filter_map(|stage| stage.version()).collect();

        // What only chooses among the values is left out, so that all parts of a split share them.
        let stage = match self.stage().clone() {
            Stage::RandomSplit(own) => {
                Stage::RandomSplit(RandomSplit { fractions: Vec::new(), part: 0, ..own })
            }
            Stage::Balance(own) => Stage::Balance(Balance { weights: None, ..own }),
            Stage::Bucket(own) => Stage::Bucket(Bucket { size: 1, ..own }),
            Stage::PackSequences(PackSequences { field, .. }) => {
                Stage::PackSequences(PackSequences {
                    field,
                    length: 1,
                    mode: PackMode::Concat,
                    pad: 0,
                })
            }
            other => other,
        };
        let (source, stored) = (plan.source(), &view.stored.manifest);
        let counts_records = stages.iter().any(|stage| matches!(stage, Stage::WithIndex(_)));
        let recipe = digest(&(
            (env!("CARGO_PKG_VERSION"), KERNEL_VERSION),
            (source.format.kind(), source.normalized_args().to_string()),
            source.skip_errors.map(|stage| stage.truncated),
            (&stored.schema.fields, &stored.classes),
            source.format.has_one_record_per_file().then(|| stored.root()),
            self.describe_view(counts_records),
            changes_before(plan, self.index),
            (stage.kind(), stage.normalized().args.to_string(), versions),
        ));
        let has_named_data = match source.dataset() {
            Some(dataset) => !dataset.is_local && last_version.is_some(),
            None => !stored.resident,
        };
        let is_repeatable = has_named_data && last_code <= last_version;
        Measured { stage: self.index, recipe, is_repeatable, ..Measured::default() }
    }

    /// Names the view that the stage gets. Where that treats each file by itself, the name leaves the
    /// other files out, so that adding one has no other measured again.
    fn describe_view(&self, counts_records: bool) -> Vec<String> {
        let view = &self.input.view;
        let of_each_file = |step: &Arc<Step>| match &step.choice {
            Choice::Stride(stride) => Some(digest(&(stride, step.width))),
            Choice::Measured { measured, hashes: None, .. } if measured.is_repeatable => {
                Some(measured.recipe.clone())
            }
            _ => None,
        };
        let steps: Option<Vec<_>> = view.steps.iter().map(of_each_file).collect();
        steps.filter(|_| !counts_records).unwrap_or_else(|| vec![view.digest()])
    }
}

/// A [`MeasuringPlan`] as the dispatcher sends it to workers.
#[derive(Serialize, Deserialize)]
pub struct MeasuringJob {
    #[serde(with = "as_toml")]
    pipeline: Plan,
    assets: Assets,
    /// The stored records of each branch.
    record_counts: Vec<u64>,
    branch: usize,
    stage: usize,
    manifest: Arc<Manifest>,
    steps: Vec<Arc<Step>>,
    kernel_version: u32,
    #[serde(default)]
    terms: ServiceTerms,
}

impl MeasuringJob {
    /// The id and the definition of a measuring for `job`.
    pub fn encode(job: &Job, plan: &MeasuringPlan) -> (JobId, Vec<u8>) {
        let InputPlan { branch, view, .. } = &*plan.input;
        let job = Self {
            pipeline: job.plan.clone(),
            assets: Arc::clone(job.plan.assets()),
            record_counts: job.record_counts(),
            branch: branch.number,
            stage: plan.index,
            manifest: Arc::clone(&view.stored.manifest),
            steps: view.steps.clone(),
            kernel_version: KERNEL_VERSION,
            terms: job.terms.clone(),
        };
        (digest(&job).as_str().into(), serde_json::to_vec(&job).expect("it has only string keys"))
    }

    /// The plan and the terms of a definition from [`Self::encode`].
    pub fn decode(definition: &[u8]) -> Result<(MeasuringPlan, ServiceTerms)> {
        let job: Self = forebay_plan::decode_definition(definition)?;
        check_kernel_version(job.kernel_version)?;
        let branch = job.pipeline.with_assets(job.assets).branches().into_iter().nth(job.branch);
        let plan = branch.ok_or_else(|| Error::internal("the pipeline has no such branch"))?.plan;
        let plan = plan.with_record_counts(&job.record_counts);
        let view = ViewPlan::new(plan.source(), job.manifest, &job.steps);
        Ok((MeasuringPlan::new(job.branch, &plan, job.stage, view)?, job.terms))
    }
}
