//! The time that a job has spent in each stage, on all threads and in all its branches.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use forebay_plan::{Plan, Stage, sources::DatasetOptions, stages::Batch};

/// What each entry of [`Cost::stages`](crate::Cost::stages) is the time of, by method name, or `None`
/// for a stage that takes none: each of the pipeline's own stages, then batching with no `batch`,
/// then each kind of stage that its inputs have, then its data sets if it has any.
pub fn timed_stages(plan: &Plan) -> Vec<Option<&'static str>> {
    let name = |stage: &Stage| stage.takes_time().then(|| stage.kind());
    let mut names: Vec<_> = plan.stages().iter().map(name).chain([Some(Batch::KIND)]).collect();
    let first_of_inputs = names.len();
    for stage in plan.all_stages().into_iter().skip(plan.stages().len()) {
        if name(stage).is_some() && !names[first_of_inputs..].contains(&name(stage)) {
            names.push(name(stage));
        }
    }
    if !plan.datasets().is_empty() {
        names.push(Some(DatasetOptions::KIND));
    }
    names
}

/// A counter of nanoseconds for each of a pipeline's [`timed_stages`].
pub(crate) struct Timings {
    names: Vec<Option<&'static str>>,
    nanos: Vec<Arc<AtomicU64>>,
    own_stages: usize,
}

impl Timings {
    pub fn new(plan: &Plan) -> Arc<Self> {
        let names = timed_stages(plan);
        let nanos = names.iter().map(|_| Arc::default()).collect();
        Arc::new(Self { names, nanos, own_stages: plan.stages().len() })
    }

    /// The counter of each stage of a branch, then that of batching with no `batch`, and then that of
    /// its data set.
    pub fn counters(&self, branch: &Plan) -> Vec<Arc<AtomicU64>> {
        let batching = self.own_stages;
        let entry = |(index, stage): (usize, &Stage)| match branch.place(index).id {
            id if id < self.own_stages => id,
            _ => {
                let mut of_inputs = batching + 1..self.names.len();
                of_inputs.find(|&entry| self.names[entry] == Some(stage.kind())).unwrap_or(batching)
            }
        };
        let entries = branch.stages().iter().enumerate().map(entry).chain([batching]);
        let entries = entries.chain(branch.source().dataset().map(|_| self.names.len() - 1));
        entries.map(|entry| Arc::clone(&self.nanos[entry])).collect()
    }

    pub fn times(&self) -> impl ExactSizeIterator<Item = Duration> {
        self.nanos.iter().map(|nanos| Duration::from_nanos(nanos.load(Relaxed)))
    }

    pub fn by_name(&self) -> Vec<(String, Duration)> {
        let mut totals: Vec<(String, Duration)> = Vec::new();
        for (name, time) in self.names.iter().zip(self.times()) {
            let Some(name) = *name else { continue };
            match totals.iter_mut().find(|(known, _)| known == name) {
                Some((_, total)) => *total += time,
                None => totals.push((name.to_owned(), time)),
            }
        }
        totals
    }
}
