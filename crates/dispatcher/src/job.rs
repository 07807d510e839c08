//! A job that the dispatcher has accepted.

use std::collections::BTreeMap;

use bytes::Bytes;
use forebay_compile::JobPlan;
use forebay_plan::{Error, Identity, Job, JobId, Result, Span};
use forebay_proto::v1;

/// A job with everything that readers and workers will ask about it.
pub struct Accepted {
    /// Its name.
    pub id: JobId,
    /// Its plan.
    pub plan: JobPlan,
    /// The pipeline's text as its readers sent it, and the seed. Ranks that agree on these mean
    /// the same job.
    pub(crate) request: (String, u64),
    pub(crate) definition: Bytes,
    pub(crate) opened: v1::Opened,
}

impl Accepted {
    /// Plans `job`, which a reader asked for with the text `pipeline`.
    pub fn new(pipeline: String, job: Job) -> Result<Self> {
        let (id, definition) = (job.id(), job.encode());
        let plan = JobPlan::new(job, 1)?;
        let Job { manifest, seed, kernel_version, .. } = &plan.job;
        let Identity { fingerprint, records, order, blocks, .. } = plan.identity();
        let opened = v1::Opened {
            job_id: id.to_string(),
            records,
            fingerprint,
            order,
            blocks,
            classes: manifest.classes.clone(),
            warnings: plan.warnings(),
            pipeline: plan.job.plan.pipeline().to_toml(),
            schema: serde_json::to_string(&manifest.schema).expect("a schema has only string keys"),
            kernel_version: *kernel_version,
        };
        Ok(Self { id, request: (pipeline, *seed), definition: definition.into(), opened, plan })
    }

    /// Says how this job's data differs from `other`'s.
    pub(crate) fn difference(&self, other: &Self) -> String {
        fn files(job: &Accepted) -> BTreeMap<&String, &forebay_plan::File> {
            job.plan
                .job
                .manifest
                .shards
                .iter()
                .map(|shard| (&shard.file.url, &shard.file))
                .collect()
        }
        let (own, others) = (files(self), files(other));
        let changed = own.iter().find(|(url, file)| others.get(*url) != Some(file));
        match (changed, others.keys().find(|url| !own.contains_key(*url))) {
            (Some((url, _)), _) if others.contains_key(url) => format!("{url} has changed"),
            (Some((url, _)), _) => format!("{url} is new"),
            (None, Some(url)) => format!("{url} is gone"),
            (None, None) => "the same files read differently".into(),
        }
    }

    /// The error for a batch that takes its worker down each time it is made.
    pub(crate) fn blame(&self, span: Span) -> Error {
        /// Enough to find the culprit among, and still a readable message.
        const MOST_NAMED: usize = 8;
        let mut origins = BTreeMap::<&str, Vec<u64>>::new();
        for record in self.plan.records(span) {
            let (file, number) = self.plan.origin(record);
            origins.entry(&file.url).or_default().push(number);
        }
        let named = origins.iter().take(MOST_NAMED).map(|(url, records)| {
            let more = if records.len() > MOST_NAMED { " and more" } else { "" };
            format!("{:?}{more} of {url}", &records[..records.len().min(MOST_NAMED)])
        });
        let error = Error::data(format!(
            "job {} is stopped, because each worker that made the batch at positions {}..{} of \
             epoch {} died; see their logs, and raise their memory limit if they ran out. The \
             batch holds records {}{}",
            self.id,
            span.start,
            span.end,
            span.epoch,
            named.collect::<Vec<_>>().join(", "),
            if origins.len() > MOST_NAMED { ", and more of other files" } else { "" },
        ));
        match origins.first_key_value().filter(|_| origins.len() == 1) {
            Some((&url, records)) if records.len() == 1 => error.in_file(url).at_record(records[0]),
            Some((&url, _)) => error.in_file(url),
            None => error,
        }
    }
}
