//! Chooses where an embedded pipeline's Python runs.

use std::sync::{Arc, Weak};

use forebay_engine::{Engine, ForkServer, Python, Runner};
use forebay_plan::{Manifest, Plan, Result, sources::DatasetOptions};
use forebay_storage::Storage;

use crate::{LoaderOptions, Pipeline, pipeline::Hosted};

impl Pipeline {
    /// The pipeline with a copy of the trainer as it is now, if it needs one and has none yet.
    pub(crate) fn forked(&self, plan: &Plan, options: &LoaderOptions) -> Result<Self> {
        let mut pipeline = self.clone();
        if let Some(Hosted { host, fork_server: server @ None, .. }) = &mut pipeline.host
            && options.wants_processes(plan)
        {
            *server = Some(Arc::new(ForkServer::start(&**host)?));
        }
        Ok(pipeline)
    }

    /// Whether it calls Python in the trainer's own interpreter, once it is [forked](Self::forked).
    pub(crate) fn shares_python(&self) -> bool {
        self.host.as_ref().is_some_and(|hosted| hosted.fork_server.is_none())
    }

    /// The pipeline with the digests of its code as it is now, for workers to be held to.
    pub(crate) fn with_code_digests(&self, plan: &Plan) -> Result<Self> {
        let mut pipeline = self.clone();
        if let Some(Hosted { host, code, .. }) = &mut pipeline.host {
            *code = host.digests(plan.python_modules().map(Into::into).collect())?;
        }
        Ok(pipeline)
    }
}

/// Gives `engine` the Python that `plan` needs.
pub(crate) async fn start(
    pipeline: &Pipeline,
    plan: &Plan,
    options: &LoaderOptions,
    engine: Weak<Engine>,
    storage: &Storage,
) -> Result<()> {
    let threads = engine.upgrade().map(|engine| engine.resources().threads);
    let Some(threads) = threads.filter(|_| plan.functions().next().is_some()) else {
        return Ok(());
    };
    let count = options.processes.filter(|&count| count > 0).unwrap_or(threads);
    let python = own_python(plan.python_modules());
    let runner = match pipeline.forked(plan, options)?.host {
        Some(Hosted { host, fork_server: None, .. }) => Runner::host(host),
        Some(Hosted { fork_server: Some(server), .. }) => {
            storage.unblock(move || Runner::fork(server, count)).await??
        }
        None => storage.unblock(move || Runner::spawn(python, count)).await??,
    };
    if let Some(engine) = engine.upgrade() {
        engine.set_python(runner);
    }
    Ok(())
}

/// The manifest of the data set of the branch with this number.
pub(crate) async fn dataset_manifest(
    pipeline: &Pipeline,
    branch: usize,
    dataset: &DatasetOptions,
    storage: &Storage,
) -> Result<Manifest> {
    let python = own_python(dataset.function().module());
    let runner = match &pipeline.host {
        Some(hosted) => Runner::host(Arc::clone(&hosted.host)),
        None => storage.unblock(move || Runner::spawn(python, 1)).await??,
    };
    Ok(Manifest::of_dataset(runner.dataset_len(branch, dataset).await?.0))
}

/// For a program that is not written in Python.
fn own_python<'a>(modules: impl IntoIterator<Item = &'a str>) -> Python {
    Python { interpreter: None, modules: modules.into_iter().map(Into::into).collect() }
}
