//! Works out how a job is to be run. Nothing here does IO, so the dispatcher, the workers and the
//! trainer all reach the same [`JobPlan`] from a job's definition.

mod advice;
mod branch;
mod explain;
#[cfg(test)]
mod golden;
mod identity;
mod input;
mod measuring;
mod profile;
mod read_profile;
mod selection;
mod view;

use std::{ops::Range, sync::Arc};

use forebay_plan::{
    Cursor, Data, Error, InputOrder, Job, Layout, Order, RecordId, Result, Sampler, Schedule,
    Sizes, Span,
};
pub use forebay_transforms::KERNEL_VERSION;
use forebay_transforms::Program;

pub use crate::{
    advice::needed_interleave,
    branch::BranchPlan,
    input::InputPlan,
    measuring::{MeasuringJob, MeasuringPlan},
    profile::Profile,
    read_profile::{Extent, ReadProfile, Reading},
    selection::Selection,
    view::ViewPlan,
};

/// A job, and all that follows from its definition.
pub struct JobPlan {
    /// The job.
    pub job: Job,
    /// Its stored sources, each with its stages.
    pub branches: Vec<Arc<BranchPlan>>,
    /// The orders in which it reads them. [`RecordId::input`] is an index into these.
    pub inputs: Vec<Arc<InputPlan>>,
    /// Which input fills each position.
    pub sampler: Sampler,
    /// The first branch's program, which joins and finishes the parts of all.
    pub program: Arc<Program>,
    /// How its batches are best made.
    pub profile: Profile,
    orders: Vec<InputOrder>,
    /// The most positions that `bucket` sorts together.
    pool_len: u64,
}

impl JobPlan {
    /// Plans a job for a process that makes the batches of one rank in `ranks`. A worker, which
    /// reads for all ranks, passes 1.
    pub fn new(job: Job, ranks: u64) -> Result<Self> {
        let branches = plan_branches(&job, |_| ())?;
        Self::of_branches(job, branches, ranks)
    }

    /// As [`Self::new`], for batches that an accelerator [finishes](Program::lookups).
    pub fn for_device(job: Job, ranks: u64) -> Result<Self> {
        let branches = plan_branches(&job, Program::leave_lookups_to_device)?;
        Self::of_branches(job, branches, ranks)
    }

    /// A plan whose batches [hold records as they are](Program::keep_records_as_they_are).
    pub fn for_statistics(job: Job) -> Result<Self> {
        let branches = plan_branches(&job, Program::keep_records_as_they_are)?;
        Self::of_branches(job, branches, 1)
    }

    fn of_branches(job: Job, branches: Vec<Arc<BranchPlan>>, ranks: u64) -> Result<Self> {
        let sizes: Vec<_> = branches.iter().map(|branch| sizes_of(branch)).collect();
        let (sampler, orders) = Sampler::new(&job.plan, &sizes, job.seed)?;

        let mut class_chunks = vec![None; branches.len()];
        let mut inputs = Vec::new();
        for (number, InputOrder { branch, class, sequence, seed, .. }) in (0..).zip(&orders) {
            let (chunks, branch) = (&mut class_chunks[*branch], &branches[*branch]);
            let view = match class.zip(branch.definition.classes.as_ref()) {
                Some((class, classes)) => {
                    let chunks = chunks.get_or_insert_with(|| branch.view.chunks(false));
                    branch.view.of_class(&classes.measured, chunks, &classes.counts[class])
                }
                None => branch.view.clone(),
            };
            inputs.push(Arc::new(InputPlan::new(number, branch, view, sequence, *seed, ranks)));
        }
        let program = Arc::clone(&branches[0].program);
        let profile = Profile::new(&inputs, &sampler, &program, job.plan.sequence().batch_size());
        let mut plan =
            Self { job, branches, inputs, sampler, program, profile, orders, pool_len: 1 };
        if let Some(buckets) = plan.sampler.buckets() {
            plan.pool_len = selection::pool_len(buckets.size(), plan.shortest_mixed_window());
        }
        Ok(plan)
    }

    /// An input's order as it would be under any weights.
    fn unhalved_order(&self, input: usize) -> Order {
        let own = &self.orders[input];
        Order::new(&own.unhalved_sequence(), &self.inputs[input].manifest, own.seed)
    }

    /// About the positions of a mixture for which one window of each input lasts, unless every
    /// input is one window.
    fn shortest_mixed_window(&self) -> Option<u64> {
        let inputs = self.inputs.iter().filter(|_| !self.sampler.has_one_order());
        let windows =
            inputs.map(|input| (self.unhalved_order(input.number as usize).sizes().window, input));
        windows
            .filter(|(window, input)| *window < input.view.records().len())
            .map(|(window, _)| window)
            .min()
    }

    /// The steps of one rank.
    pub fn schedule(&self, layout: Layout) -> Schedule {
        Schedule::new(self.job.plan.sequence(), self.sampler.records(), layout)
    }

    /// Whether `span` could be one of its batches.
    pub fn is_batch(&self, span: Span) -> bool {
        span.len() <= self.profile.batch_size
            && self.job.plan.sequence().round_len(self.sampler.records()) != Some(0)
    }

    /// The positions around `cursor` that are read together, unless several inputs take turns there.
    /// The job must not be empty.
    pub fn window_around(&self, cursor: Cursor) -> Option<Range<u64>> {
        self.has_positions_of_input()
            .then(|| self.inputs[0].order.window_around(cursor.epoch, cursor.position))
    }

    /// Whether each window of its one input has the same positions in the job.
    pub fn has_positions_of_input(&self) -> bool {
        self.sampler.has_one_order()
            && self.sampler.buckets().is_none_or(|buckets| buckets.keeps_positions())
    }

    /// The records of a span from before any `bucket`, in order. This builds each window anew, so it
    /// is not for hot paths.
    pub fn records(&self, span: Span) -> Vec<RecordId> {
        let (mut records, mut rows) = (Vec::new(), Vec::<u32>::new());
        for Selection { input, epoch, positions, rows: own_rows } in self.select(span, u64::MAX) {
            for Range { start, end } in positions {
                records.extend(self.inputs[input].order.records(Span { epoch, start, end }));
            }
            rows.extend(own_rows);
        }
        let mut in_order = records.clone();
        for (row, record) in rows.into_iter().zip(records) {
            in_order[row as usize] = record;
        }
        in_order
    }

    /// Names a record that has been read, and its file, in an error.
    pub fn record_error(&self, record: RecordId, error: Error) -> Error {
        self.inputs[record.input as usize].branch.record_error(record, error)
    }

    /// An image folder's labels, by number, if all branches that have any agree on them.
    pub fn classes(&self) -> &[String] {
        let classes = self.job.data.iter().map(|data| &data.manifest.classes);
        let mut classes = classes.filter(|classes| !classes.is_empty());
        let first = classes.next().filter(|first| classes.all(|other| other == *first));
        first.map_or(&[], Vec::as_slice)
    }

    /// What a user should know about the data and its order before reading it.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = [self.shuffle_warnings(), self.data_warnings()].concat();
        warnings.truncate(MAX_WARNINGS);
        warnings
    }

    /// Those of the [warnings](Self::warnings) that hold in any order.
    pub fn data_warnings(&self) -> Vec<String> {
        let has_classes = self.job.data.iter().any(|data| !data.manifest.classes.is_empty());
        let clash = (has_classes && self.classes().is_empty()).then(|| {
            "the inputs' image folders have different classes, so one label means different things; \
             give them the same subfolders, even if empty"
                .to_owned()
        });
        let of_branches = self.branches.iter().flat_map(|branch| branch.warnings());
        clash.into_iter().chain(of_branches).take(MAX_WARNINGS).collect()
    }
}

const MAX_WARNINGS: usize = 100;

fn check_kernel_version(version: u32) -> Result<()> {
    if version == KERNEL_VERSION {
        return Ok(());
    }
    Err(Error::pipeline(format!(
        "the job needs kernel version {version}, but this process has {KERNEL_VERSION}; run the same \
         release of Forebay everywhere"
    )))
}

fn plan_branches(job: &Job, adjust: impl FnMut(&mut Program)) -> Result<Vec<Arc<BranchPlan>>> {
    check_kernel_version(job.kernel_version)?;
    let counts = job.record_counts();
    let mut branches = job.plan.branches();
    if branches.len() != job.data.len() {
        return Err(Error::internal("the job lacks the data of some input"));
    }
    for (branch, data) in branches.iter_mut().zip(&job.data) {
        branch.plan = branch.plan.clone().with_record_counts(&counts).with_steps(&data.view.steps);
    }
    let schemas: Vec<_> = job.data.iter().map(|data| &data.manifest.schema).collect();
    let mut programs = Program::compile_branches(&job.plan, &branches, &schemas)?;
    programs.iter_mut().for_each(adjust);
    let inputs = job.plan.inputs().iter().enumerate();
    let mut outer_inputs =
        inputs.flat_map(|(index, input)| vec![index as u32; input.plan.branch_count()]);
    let mut planned = Vec::new();
    for ((branch, program), Data { manifest, view }) in
        branches.into_iter().zip(programs).zip(&job.data)
    {
        planned.push(Arc::new(BranchPlan {
            number: planned.len(),
            view: ViewPlan::new(branch.plan.source(), Arc::clone(manifest), &view.steps),
            label: branch.label,
            outer_input: outer_inputs.next(),
            plan: branch.plan,
            definition: Arc::clone(view),
            program: Arc::new(program),
        }));
    }
    Ok(planned)
}

fn sizes_of(branch: &BranchPlan) -> Sizes {
    let classes = branch.definition.classes.iter().flat_map(|classes| &classes.counts);
    let classes =
        classes.map(|(name, counts)| (name.clone(), counts.iter().map(|(_, count)| count).sum()));
    let records = branch.view.records();
    let packed = branch.view.packed().map(|_| Arc::clone(&records.manifest));
    Sizes { records: records.len(), classes: classes.collect(), packed }
}

/// The error for the bad record that takes an epoch past the limit of `skip_errors`.
pub fn too_many_skipped(last: &Error, limit: u64) -> Error {
    last.clone().context(format_args!("more than {limit} bad records, the limit of skip_errors"))
}

#[cfg(test)]
mod tests {
    use forebay_plan::{DType, Field, File, Manifest, Plan, Schema, Shard, Summary};

    use super::*;

    fn cache_key(stages: &str) -> String {
        let text = format!("source = {{ kind = 'read_files', paths = 'a' }}\nstage = [{stages}]");
        let file = File { url: "/a".into(), size: 9, version: "1".into() };
        let summary = Summary { records: 1, bytes: 9, ..Summary::default() };
        let manifest = Manifest {
            shards: vec![Shard { file: file.into(), summary }],
            schema: Schema::new(vec![Field::scalar("data", DType::Bytes)]),
            ..Manifest::default()
        };
        let plan = Plan::from_toml(&text).unwrap();
        let job = Job::new(plan, manifest.into(), 0, KERNEL_VERSION);
        let plan = JobPlan::new(job, 1).unwrap();
        plan.inputs[0].cache_key(1).unwrap()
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
