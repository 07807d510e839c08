//! A job, with all that readers and workers will ask about it worked out in advance.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use forebay_compile::JobPlan;
use forebay_plan::{
    Error, File, Identity, Job, JobId, ListingMark, Plan, Result, Span, Stage, digest,
};
use forebay_proto::v1;
use parking_lot::Mutex;

use super::RequiredCode;

/// An error names this many files, and records of each: enough to find a bad one among.
const MAX_NAMED: usize = 8;
/// The most spellings of one job whose legacy id is remembered.
const MAX_LEGACY_IDS: usize = 256;

/// Names what a reader asks for: a pipeline, however it is spelled, and a seed. Readers with the
/// same key get the same job, unless the files change in between.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PipelineKey(String);

impl PipelineKey {
    /// The key of a plan as the reader sent it, before anything is inferred.
    pub fn new(plan: &Plan, seed: u64) -> Self {
        Self(digest(&(plan.normalized().to_toml(), seed)))
    }

    /// The key for a reader that asks for the files of this mark.
    #[must_use]
    pub fn with_listing(&self, listing: &str) -> Self {
        Self(format!("{}{listing}", self.0))
    }

    /// The key for a reader of this team.
    #[must_use]
    pub fn with_team(self, team: &str) -> Self {
        Self(format!("{team}/{}", self.0))
    }

    /// The key for a reader that has this Python code.
    pub fn with_code(self, code: &RequiredCode) -> Self {
        Self(self.0 + &code.trainers_digest().unwrap_or_default())
    }
}

/// A job that is ready to be read.
///
/// Its constructor and its checks take time in proportion to the shards, about a second for a
/// million. Its accessors take none.
pub struct PlannedJob {
    /// Its name.
    pub id: JobId,
    /// What its first reader asked for.
    pub key: PipelineKey,
    /// Its plan.
    pub plan: JobPlan,
    /// The Python that its workers must have.
    pub code: Arc<RequiredCode>,
    definition: Bytes,
    opened: v1::Opened,
    root: String,
    /// By the digest of a reader's pipeline text.
    legacy_ids: Mutex<BTreeMap<String, JobId>>,
}

impl PlannedJob {
    /// Plans the `job` that a request with this `key` led to, for a trainer that has no Python code.
    pub fn new(key: PipelineKey, job: Job) -> Result<Self> {
        let code = RequiredCode::new(&job.plan, &v1::Open::default());
        Self::with_code(key, job, code.into())
    }

    /// Plans a job whose workers must have this `code`.
    pub fn with_code(key: PipelineKey, job: Job, code: Arc<RequiredCode>) -> Result<Self> {
        let id = job.id();
        let definition = job.encode().into();
        let plan = JobPlan::new(job, 1)?;
        let manifest = plan.job.manifest();
        let Identity {
            fingerprint,
            records,
            order,
            blocks,
            mixed,
            listing,
            signed_fingerprint,
            ..
        } = plan.identity();
        let opened = v1::Opened {
            job_id: id.to_string(),
            records,
            fingerprint,
            signed_fingerprint,
            order,
            blocks,
            classes: plan.classes().to_vec(),
            warnings: plan.warnings(),
            pipeline: plan.job.plan.pipeline().to_toml(),
            schema: serde_json::to_string(&manifest.schema).expect("a schema has only string keys"),
            kernel_version: plan.job.kernel_version,
            listing: ListingMark::to_text(listing.as_ref()),
            workers_finish: !plan.program.has_closing_stages()
                || plan.job.plan.shard_writer().is_some(),
            depends_on_host: plan.job.plan.functions().next().is_some()
                || plan.job.plan.loads_files(),
            mixed_inputs: mixed
                .map_or(String::new(), |own| serde_json::to_string(&own).expect("it has no maps")),
        };
        let root = match plan.job.plan.datasets().first() {
            Some(dataset) => dataset.factory.clone(),
            None => forebay_plan::shown_url(plan.job.root()).into_owned(),
        };
        Ok(Self { id, key, plan, code, definition, opened, root, legacy_ids: Mutex::default() })
    }

    /// The team whose token opened it, or nothing for the service's own.
    pub fn team(&self) -> &str {
        &self.plan.job.terms.team
    }

    /// The job as it is sent to workers.
    pub fn definition(&self) -> &Bytes {
        &self.definition
    }

    /// The answer to a reader that opens it.
    pub fn opened(&self) -> &v1::Opened {
        &self.opened
    }

    /// The deepest folder that holds every shard, or the factory of its first data set.
    pub(super) fn root(&self) -> &str {
        &self.root
    }

    /// The records that it orders.
    pub(super) fn records(&self) -> u64 {
        self.opened.records
    }

    /// Checks that a reader that had the job `earlier_id` gets the same job again. `readers_plan`
    /// is the plan in that reader's own spelling. `earlier_job` is the job of that id, if the
    /// dispatcher still has it.
    pub fn check_reopening(
        &self,
        earlier_id: &JobId,
        readers_plan: &Plan,
        earlier_job: Option<&Self>,
    ) -> Result<()> {
        if *earlier_id == self.id || *earlier_id == self.legacy_id(readers_plan)? {
            return Ok(());
        }
        let difference = match earlier_job {
            Some(earlier_job) => format!(" ({})", self.describe_difference(earlier_job)),
            None => String::new(),
        };
        Err(Error::data(format!(
            "the files under {} have changed since this loader opened them{difference}; restore \
             them, or make a new loader",
            self.root
        )))
    }

    /// The id that a dispatcher of release 0.1.0 gave this job for a reader with this spelling.
    fn legacy_id(&self, readers_plan: &Plan) -> Result<JobId> {
        let spelling = digest(&readers_plan.pipeline().to_toml());
        // The lock is held throughout, so that ranks that come together hash the manifest once.
        let mut legacy_ids = self.legacy_ids.lock();
        if let Some(id) = legacy_ids.get(&spelling) {
            return Ok(id.clone());
        }
        let mut job = Job { plan: readers_plan.clone(), ..self.plan.job.clone() };
        if let Some(index) = readers_plan.stage_to_infer()
            && let Some(Stage::ParseExample(inferred)) = self.plan.job.plan.stages().get(index)
            && let Some(features) = &inferred.features
        {
            job.plan = readers_plan.with_features(features.clone())?;
        }
        let id = job.legacy_id();
        if legacy_ids.len() < MAX_LEGACY_IDS {
            legacy_ids.insert(spelling, id.clone());
        }
        Ok(id)
    }

    /// Says how this job's data differs from that of an `earlier` one.
    pub(super) fn describe_difference(&self, earlier: &Self) -> String {
        let files = self.files_by_url();
        let earlier_files = earlier.files_by_url();
        for (url, file) in &files {
            match earlier_files.get(url) {
                None => return format!("{url} is new"),
                Some(earlier_file) if earlier_file != file => return format!("{url} has changed"),
                Some(_) => {}
            }
        }
        match earlier_files.keys().find(|url| !files.contains_key(*url)) {
            Some(url) => format!("{url} is gone"),
            None => "the same files read differently".into(),
        }
    }

    fn files_by_url(&self) -> BTreeMap<&str, &File> {
        let shards = self.plan.job.data.iter().flat_map(|data| &data.manifest.shards);
        shards.map(|shard| (shard.file.url.as_str(), &*shard.file)).collect()
    }

    /// The error for a batch that takes its worker down each time it is made.
    pub(super) fn fatal_batch_error(&self, span: Span) -> Error {
        let mut records_by_url = BTreeMap::<&str, Vec<u64>>::new();
        // Only workers know which records buckets bring together, and which stored ones a view keeps.
        let is_known = self.plan.sampler.buckets().is_none();
        let mut has_view = false;
        for record in if is_known { self.plan.records(span) } else { Vec::new() } {
            let input = &self.plan.inputs[record.input as usize];
            let (shard, number) = input.order.origin(record);
            records_by_url.entry(&input.manifest.shards[shard].file.url).or_default().push(number);
            has_view |= input.is_numbered;
        }
        let mut named = Vec::new();
        for (url, records) in records_by_url.iter().take(MAX_NAMED) {
            if records.len() > MAX_NAMED {
                named.push(format!("{:?} and more of {url}", &records[..MAX_NAMED]));
            } else {
                named.push(format!("{records:?} of {url}"));
            }
        }
        if records_by_url.len() > MAX_NAMED {
            named.push("and more of other files".into());
        }
        let Span { epoch, start, end } = span;
        let records = match (is_known, has_view) {
            (false, _) => String::new(),
            (true, false) => format!(". The batch holds records {}", named.join(", ")),
            (true, true) => {
                format!(". Among those that are kept, the batch holds records {}", named.join(", "))
            }
        };
        let mut error = Error::data(format!(
            "this run of job {} is stopped, because each worker that made the batch at positions \
             {start}..{end} of epoch {epoch} died; see their logs, and raise their memory limit if \
             they ran out{records}",
            self.id,
        ));
        if records_by_url.len() == 1
            && let Some((url, records)) = records_by_url.pop_first()
        {
            error = error.in_file(url);
            if let [record] = records[..]
                && !has_view
            {
                error = error.at_record(record);
            }
        }
        error
    }
}
