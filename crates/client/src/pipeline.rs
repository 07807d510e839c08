//! Pipelines and their sources.

use std::{path::Path, sync::Arc};

use forebay_columns::Table;
use forebay_engine::{ForkServer, Host, ModuleDigests};
use forebay_plan::{
    Args, Branch, Error, InputCall, Plan, Result, Schema, SourceCall, Stage, StageCall,
};
use forebay_storage::{Allow, Storage, is_local};

use crate::{arrays, runtime::Runtime};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// A source and its stages, as plain data. Each method returns a new one.
///
/// A method takes a stage's required arguments, and [`Pipeline::with`] adds the optional ones.
/// Mistakes are reported by [`Pipeline::check`], and when a loader opens.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pipeline {
    pub(crate) definition: forebay_plan::Pipeline,
    /// The table of each `from_arrays` in it, in order.
    pub(crate) arrays: Vec<Arc<Table>>,
    pub(crate) host: Option<Hosted>,
}

/// The trainer's own Python, which has a pipeline's functions and data sets.
#[derive(Clone)]
pub(crate) struct Hosted {
    pub host: Arc<dyn Host>,
    /// The copy of it that a loader has made.
    pub fork_server: Option<Arc<ForkServer>>,
    /// What a loader has found of the code that workers would run.
    pub code: ModuleDigests,
}

impl std::fmt::Debug for Hosted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hosted")
    }
}

/// Reads a pipeline file, from a path or from a URL of any store. It blocks meanwhile. Relative paths
/// in the file are relative to the working folder.
pub fn load(path: impl AsRef<Path>) -> Result<Pipeline> {
    let path = path.as_ref();
    let read = || {
        let bytes = match path.to_str().filter(|url| !is_local(url)) {
            Some(url) => download(url)?,
            None => read_file(path)?,
        };
        let file = forebay_plan::decode_text(&bytes);
        if !file.is_valid {
            return Err(Error::pipeline("a pipeline file is TOML text; save it as UTF-8"));
        }
        let pipeline = Pipeline::from_parts(forebay_plan::Pipeline::from_toml(&file.text)?, None);
        pipeline.check().map(|()| pipeline)
    };
    read().map_err(|error| error.in_file(path.to_string_lossy()))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let unreadable =
        |error| Error::pipeline(format!("cannot read the pipeline file: {error}")).caused_by(error);
    if std::fs::metadata(path).map_err(unreadable)?.len() > MAX_FILE_BYTES {
        return Err(Error::pipeline("this is over 64 MiB, so it is no pipeline file"));
    }
    std::fs::read(path).map_err(unreadable)
}

fn download(url: &str) -> Result<Vec<u8>> {
    let runtime = Runtime::new()?;
    let (storage, allow) = (Storage::new(runtime.handle.clone()), Allow::all());
    let bytes = futures::executor::block_on(storage.load("", url, &allow, MAX_FILE_BYTES));
    Ok(bytes.map_err(|error| error.context("cannot read the pipeline file"))?.into())
}

impl Pipeline {
    #[doc(hidden)]
    pub fn from_parts(definition: forebay_plan::Pipeline, arrays: Option<Arc<Table>>) -> Self {
        Self { definition, arrays: Vec::from_iter(arrays), host: None }
    }

    /// The same pipeline, whose source is a `mix` or a `concat`, with one more input.
    #[doc(hidden)]
    pub fn with_input(mut self, name: Option<String>, input: Self) -> Self {
        self.definition.source.inputs.push(InputCall { name, pipeline: input.definition });
        self.arrays.extend(input.arrays);
        self
    }

    #[doc(hidden)]
    pub fn hosted_by(self, host: Arc<dyn Host>) -> Self {
        Self { host: Some(Hosted { host, fork_server: None, code: Default::default() }), ..self }
    }

    pub(crate) fn from_source(kind: &str, paths: Vec<String>) -> Self {
        let source = SourceCall { kind: kind.into(), paths, args: Args::new(), inputs: Vec::new() };
        Self::from_parts(forebay_plan::Pipeline { source, stages: Vec::new() }, None)
    }

    #[doc(hidden)]
    pub fn definition(&self) -> &forebay_plan::Pipeline {
        &self.definition
    }

    /// Adds a stage by its name, with no arguments yet.
    pub fn stage(mut self, kind: &str) -> Self {
        self.definition.stages.push(StageCall { kind: kind.into(), args: Args::new() });
        self
    }

    /// Sets an argument of the last stage, or of the source if there is no stage yet. Names are
    /// those of the Python API, as in `.random_crop("image", 32).with("padding", 4)`.
    pub fn with(mut self, name: &str, value: impl Into<toml::Value>) -> Self {
        let last = self.definition.stages.last_mut().map(|stage| &mut stage.args);
        last.unwrap_or(&mut self.definition.source.args).insert(name.into(), value.into());
        self
    }

    /// Reports the mistakes that can be found without touching the data, naming the stage.
    pub fn check(&self) -> Result<()> {
        self.plan().map(drop)
    }

    /// The typed plan, without the mistakes that [`Pipeline::check`] finds.
    #[doc(hidden)]
    pub fn plan(&self) -> Result<Plan> {
        let plan = Plan::new(self.definition.clone())?;
        let schemas: Result<Vec<_>> = self.arrays.iter().map(|table| check_arrays(table)).collect();
        forebay_open::check(&plan, &schemas?)?;
        Ok(plan)
    }

    /// The same with absolute paths, since servers have working folders of their own.
    pub(crate) fn absolute_plan(&self) -> Result<Plan> {
        self.plan()?.map_paths(forebay_storage::absolute)
    }

    /// Writes a pipeline file, which [`load`] reads.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        if !self.arrays.is_empty() {
            return Err(Error::pipeline(
                "from_arrays: a pipeline file cannot hold arrays; read them from files",
            ));
        }
        // A pipeline with a mistake may be saved, and reports that when it is loaded.
        for Branch { plan, .. } in
            Plan::new(self.definition.clone()).iter().flat_map(Plan::branches)
        {
            if plan.source().dataset().is_some_and(|dataset| dataset.is_local) {
                return Err(Error::pipeline(
                    "from_dataset: a pipeline file holds no objects; pass \"module:factory\" for a \
                     function that makes the data set",
                ));
            }
            let is_local = |stage: &Stage| stage.function().is_some_and(|own| own.is_local);
            if let Some(index) = plan.stages().iter().position(is_local) {
                let problem = "a pipeline file holds no code; define the function with def at the top \
                               level of an importable module";
                return Err(plan.stage_error(index, Error::pipeline(problem)));
            }
        }
        std::fs::write(&path, self.definition.to_toml()).map_err(|error| {
            Error::pipeline(format!("cannot write the pipeline file: {error}"))
                .in_file(path.as_ref().to_string_lossy())
        })
    }
}

/// The fields of a table that `from_arrays` can take.
fn check_arrays(table: &Table) -> Result<Schema> {
    if table.columns.is_empty() || u32::try_from(table.rows).is_err() {
        return Err(Error::pipeline(
            "from_arrays: it needs at least one array, of under 2^32 rows",
        ));
    }
    if let Some((name, column)) =
        table.columns.iter().find(|(_, column)| column.rows() != table.rows)
    {
        return Err(Error::pipeline(format!(
            "from_arrays: {name:?} has {} rows, but {:?} has {}; all need a row for each record",
            column.rows(),
            table.columns[0].0,
            table.rows
        )));
    }
    Ok(arrays::schema(table))
}
