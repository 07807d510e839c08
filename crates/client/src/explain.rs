//! Opens a pipeline's data in this process, to say how it would run.

use forebay_compile::JobPlan;
use forebay_plan::{Error, Result};
use forebay_storage::Storage;
use forebay_transforms::Program;

use crate::{LoaderOptions, LocalOpener, Pipeline, embedded, runtime::Runtime};

impl Pipeline {
    /// The optimised plan as text, with advice. This indexes and measures the data if that has not been done.
    pub async fn explain(&self) -> Result<String> {
        let plan = self.absolute_plan()?;
        let runtime = Runtime::new()?;
        let storage = Storage::new(runtime.handle.clone());
        let (to_open, pipeline) = (plan.clone(), self.clone());
        let opening = runtime.handle.spawn(async move {
            let options = LoaderOptions::new();
            let (scanner, progress) = (embedded::default_scanner(&storage), Default::default());
            let opener = LocalOpener {
                pipeline: &pipeline,
                options: &options,
                storage: &storage,
                scanner: &scanner,
                progress: &progress,
            };
            JobPlan::new(opener.open(to_open).await?, 1)
        });
        let opened = opening.await.map_err(|e| Error::internal(e.to_string()).caused_by(e))?;
        let error = match opened {
            Ok(job) => return Ok(job.explain(forebay_engine::cpu_quota())),
            Err(error) => error,
        };
        // The data may be where only the workers can reach it.
        let schema = forebay_formats::check(plan.source()).ok().flatten();
        let program =
            schema.and_then(|schema| Program::compile(self.plan().as_ref().ok()?, &schema).ok());
        let source = format!("{}: not opened ({error})", plan.source().format.kind());
        let program = program.ok_or(error)?;
        let advice = program.advice(0).iter().map(|advice| format!("advice: {advice}")).collect();
        Ok([vec![source], program.explain(), advice].concat().join("\n"))
    }
}
