//! A pipeline, built from the plain data that the Python class holds.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use forebay_plan::{Args, Plan, SourceCall, Stage, StageCall, sources::Format};
use pyo3::{
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{
    arrays::Arrays,
    errors::raise,
    host::Functions,
    shapes,
    values::{from_table, to_table},
    wait::block_on,
};

/// A stage's kind and arguments.
type Call<'py> = (String, Bound<'py, PyDict>);

#[pyclass(frozen, module = "forebay._native")]
pub(crate) struct Pipeline {
    pub pipeline: forebay_client::Pipeline,
    plan: Plan,
}

#[pymethods]
impl Pipeline {
    /// Raises if the pipeline has a mistake.
    #[new]
    fn new(
        source: Call<'_>,
        paths: Vec<String>,
        stages: Vec<Call<'_>>,
        arrays: Option<&Arrays>,
        inputs: Vec<(Option<String>, PyRef<'_, Self>)>,
        functions: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let stage = |(kind, args): Call<'_>| Ok(StageCall { kind, args: to_table(&args)? });
        let definition = forebay_plan::Pipeline {
            source: SourceCall {
                kind: source.0,
                paths,
                args: to_table(&source.1)?,
                inputs: Vec::new(),
            },
            stages: stages.into_iter().map(stage).collect::<PyResult<_>>()?,
        };
        let mut pipeline =
            forebay_client::Pipeline::from_parts(definition, arrays.map(|arrays| arrays.0.clone()));
        for (name, input) in inputs {
            pipeline = pipeline.with_input(name, input.pipeline.clone());
        }
        let plan = pipeline.plan().map_err(raise)?;
        if let Some(functions) = functions
            && plan.functions().next().is_some()
        {
            pipeline = pipeline.hosted_by(Arc::new(Functions(functions)));
        }
        Ok(Self { pipeline, plan })
    }

    #[getter]
    fn is_batched(&self) -> bool {
        self.plan.batch_index().is_some()
    }

    #[getter]
    fn has_batch_stages(&self) -> bool {
        self.plan.first_batch_stage().is_some()
    }

    /// The field that tells records from the filler of a short batch.
    #[getter]
    fn mask(&self) -> Option<&str> {
        self.plan.sequence().batching()?.mask.as_deref()
    }

    #[getter]
    fn fixed_rows(&self) -> Option<u64> {
        shapes::fixed_rows(&self.plan)
    }

    #[getter]
    fn varying_axes(&self) -> HashMap<String, Vec<usize>> {
        shapes::varying_axes(&self.plan)
    }

    fn save(&self, path: PathBuf) -> PyResult<()> {
        self.pipeline.save(path).map_err(raise)
    }

    /// The pipeline as TOML, in the spelling that job ids and cache keys hash.
    fn normalized(&self) -> String {
        self.plan.normalized().to_toml()
    }

    fn explain(&self, py: Python<'_>) -> PyResult<String> {
        block_on(py, self.pipeline.explain())
    }
}

/// A pipeline file's source, paths and stages, and its inputs: each a name and the same again.
#[pyfunction]
pub(crate) fn load(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyTuple>> {
    parts(py, py.detach(|| forebay_client::load(path)).map_err(raise)?.definition())
}

fn parts<'py>(py: Python<'py>, pipeline: &forebay_plan::Pipeline) -> PyResult<Bound<'py, PyTuple>> {
    let forebay_plan::Pipeline { source, stages } = pipeline;
    let stages = stages.iter().map(|stage| Ok((&stage.kind, from_table(py, &stage.args)?)));
    let inputs = source.inputs.iter().map(|input| Ok((&input.name, parts(py, &input.pipeline)?)));
    let (stages, inputs) =
        (stages.collect::<PyResult<Vec<_>>>()?, inputs.collect::<PyResult<Vec<_>>>()?);
    ((&source.kind, from_table(py, &source.args)?), &source.paths, stages, inputs).into_pyobject(py)
}

/// For each source and stage: its required arguments, its optional ones, and the defaults of those
/// that have one.
#[pyfunction]
pub(crate) fn declarations(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let declarations = PyDict::new(py);
    for signature in Format::signatures().into_iter().chain(Stage::signatures()) {
        let (mut required, mut optional, mut defaults) = (Vec::new(), Vec::new(), Args::new());
        for argument in signature.arguments {
            if argument.is_required {
                required.push(argument.name);
            } else {
                optional.push(argument.name);
            }
            if let Some(default) = argument.default {
                defaults.insert(argument.name.to_owned(), default);
            }
        }
        declarations.set_item(signature.kind, (required, optional, from_table(py, &defaults)?))?;
    }
    Ok(declarations)
}
