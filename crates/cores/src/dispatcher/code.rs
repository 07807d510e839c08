//! Which workers have the Python code that a job needs.
//!
//! The trainer's own files decide. For modules that the trainer lacks, a job settles on what most
//! workers have, and keeps to that for as long as it runs.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::OnceLock,
};

use forebay_plan::{Error, Plan, Result, allows_module};
use forebay_proto::v1;
use parking_lot::Mutex;

use super::DispatcherCore;

/// The most workers that a reader is told about.
const MAX_MISMATCHES: usize = 8;

/// The digests of source files, by module.
type Digests = BTreeMap<String, String>;

/// The Python code that one job needs.
#[derive(Default)]
pub struct RequiredCode {
    modules: BTreeSet<String>,
    trainers: Digests,
    workers: OnceLock<Digests>,
    /// By worker id: how its code differs, if it does.
    mismatches: Mutex<HashMap<u64, Option<String>>>,
    /// The workers whose mismatch has been logged.
    reported_ids: Mutex<BTreeSet<u64>>,
}

impl RequiredCode {
    /// The code for a reader's plan.
    pub fn new(plan: &Plan, open: &v1::Open) -> Self {
        let code = Self {
            modules: plan.python_modules().map(str::to_owned).collect(),
            trainers: open.trainer_code.clone().into_iter().collect(),
            ..Self::default()
        };
        if !open.worker_code.is_empty() || code.unknown_modules().next().is_none() {
            code.workers.get_or_init(|| open.worker_code.clone().into_iter().collect());
        }
        code
    }

    /// A name for the trainer's code, if it has any.
    pub fn trainers_digest(&self) -> Option<String> {
        (!self.trainers.is_empty()).then(|| forebay_plan::digest(&self.trainers))
    }

    /// Whether a worker may run the job's Python, and has the same.
    pub fn is_met_by(&self, worker: &v1::Register) -> bool {
        self.modules.is_empty() || (self.is_allowed_by(worker) && self.mismatch(worker).is_none())
    }

    /// Fails if this has settled on other code than `other` has.
    pub fn check_agrees_with(&self, other: &Self) -> Result<()> {
        let both = self.workers.get().zip(other.workers.get());
        match both.and_then(|(own, others)| first_difference(own, others)) {
            None => Ok(()),
            Some(module) => Err(Error::pipeline(format!(
                "the workers' {module} has changed since this loader opened; make a new loader"
            ))),
        }
    }

    /// Settles on the code that most of `workers` have, or of equally many the later ones, unless it
    /// has settled already or none of them may run it.
    pub(super) fn settle<'a>(&self, workers: impl Iterator<Item = &'a v1::Register>) {
        if self.workers.get().is_some() {
            return;
        }
        let mut votes = BTreeMap::<Digests, (usize, usize)>::new();
        for (place, worker) in workers.enumerate() {
            let code = code_of(worker, self.unknown_modules());
            // A worker of release 0.1.0 tells nothing of its code.
            if !code.is_empty()
                && self.is_allowed_by(worker)
                && first_difference(&code_of(worker, &self.modules), &self.trainers).is_none()
            {
                let (count, latest) = votes.entry(code).or_default();
                (*count, *latest) = (*count + 1, place);
            }
        }
        if let Some((code, _)) = votes.into_iter().max_by_key(|(_, votes)| *votes) {
            self.workers.get_or_init(|| code);
        }
    }

    fn unknown_modules(&self) -> impl Iterator<Item = &String> {
        self.modules.iter().filter(|module| !self.trainers.contains_key(*module))
    }

    fn is_allowed_by(&self, worker: &v1::Register) -> bool {
        self.modules.iter().all(|module| allows_module(&worker.python_modules, module))
    }

    fn mismatch(&self, worker: &v1::Register) -> Option<String> {
        let compare = || {
            self.settle(std::iter::once(worker));
            let own = code_of(worker, &self.modules);
            let (module, whose) = match first_difference(&own, &self.trainers) {
                Some(module) => (module, "the trainer's"),
                None => (first_difference(&own, self.workers.get()?)?, "that of the job's workers"),
            };
            Some(format!(
                "worker {} is not used, as its Python module {module} differs from {whose}; give \
                 them the same code, and restart whichever had the old",
                worker.address
            ))
        };
        self.mismatches.lock().entry(worker.worker_id).or_insert_with(compare).clone()
    }
}

impl DispatcherCore {
    /// Goes up whenever the workers change, and a reader needs a new [notice](Self::review_code).
    pub fn fleet_generation(&self) -> u64 {
        self.fleet.generation
    }

    /// Lets `code` settle, and says which workers it leaves out. Each of those is logged once.
    pub fn review_code(&mut self, code: &RequiredCode) -> v1::Notice {
        let mut notice = v1::Notice::default();
        if code.modules.is_empty() {
            return notice;
        }
        code.settle(self.fleet.serving_by_age());
        notice.worker_code.extend(code.workers.get().cloned().unwrap_or_default());
        for worker in self.fleet.serving().filter(|worker| code.is_allowed_by(worker)) {
            let Some(mismatch) = code.mismatch(worker) else { continue };
            if code.reported_ids.lock().insert(worker.worker_id) {
                tracing::warn!("{mismatch}");
                self.history.record_error("code differs", &mismatch);
            }
            if notice.mismatches.len() < MAX_MISMATCHES {
                notice.mismatches.push(mismatch);
            }
        }
        notice
    }
}

/// What a worker has under those names in its `--allow-python` that cover any of `modules`.
fn code_of<'a>(worker: &v1::Register, modules: impl IntoIterator<Item = &'a String>) -> Digests {
    let mut code = Digests::new();
    for module in modules {
        for (allowed, own) in &worker.python_code {
            if allows_module(std::slice::from_ref(allowed), module) {
                code.extend(own.digests.clone());
            }
        }
    }
    code
}

/// A module that both have, with different digests.
fn first_difference<'a>(one: &'a Digests, other: &Digests) -> Option<&'a str> {
    let differs = |(module, digest): &(&String, &String)| {
        other.get(*module).is_some_and(|others| others != *digest)
    };
    one.iter().find(differs).map(|(module, _)| module.as_str())
}
