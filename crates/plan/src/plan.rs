//! A pipeline, parsed once into types.

use crate::{
    Argument, Arguments, Error, MAX_STAGES, Pipeline, Result, Sequence, Source, StageKey,
    sources::Format,
    stages::{Cache, Features, Map, ParseExample, Stage},
};

/// The name of a stage or a source, and the arguments that it declares.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    /// The name.
    pub kind: &'static str,
    /// The arguments.
    pub arguments: Vec<Argument>,
}

/// A pipeline whose stages exist, have arguments of the right types, and stand in a valid order.
///
/// Whether they fit the data's fields is for the `transforms` crate to check.
#[derive(Clone, Debug)]
pub struct Plan {
    pipeline: Pipeline,
    source: Source,
    stages: Vec<Stage>,
    sequence: Sequence,
}

impl Plan {
    /// Parses a pipeline, naming the stage of the first mistake.
    pub fn new(pipeline: Pipeline) -> Result<Self> {
        if pipeline.stages.len() > MAX_STAGES {
            return Err(Error::pipeline(format!(
                "the pipeline has {} stages, over the limit of {MAX_STAGES}",
                pipeline.stages.len()
            )));
        }
        let format = Format::parse(&pipeline.source)?;
        let source = Source { paths: pipeline.source.paths.clone(), format, skip_errors: None };
        let mut plan = Self { pipeline, source, stages: Vec::new(), sequence: Sequence::default() };
        for index in 0..plan.pipeline.stages.len() {
            let added = Stage::parse(&plan.pipeline.stages[index]).and_then(|s| plan.add(s));
            added.map_err(|error| error.in_stage(index, &plan.pipeline.stages[index].kind))?;
        }
        Ok(plan)
    }

    /// Parses a pipeline file.
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::new(Pipeline::from_toml(text)?)
    }

    fn add(&mut self, stage: Stage) -> Result<()> {
        match &stage {
            Stage::Cache(_) if self.cache().is_some() => {
                return Err(Error::pipeline("one is enough; keep the later one"));
            }
            Stage::Cache(cache) => cache.check(&self.source, &self.stages)?,
            Stage::SkipErrors(_) if self.source.skip_errors.is_some() => {
                return Err(Error::pipeline("one covers the whole pipeline; remove this"));
            }
            Stage::SkipErrors(skip_errors) => self.source.skip_errors = Some(*skip_errors),
            other => self.sequence.add(other)?,
        }
        self.stages.push(stage);
        Ok(())
    }

    /// The pipeline as the user spelled it.
    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// The pipeline in the one spelling that all equal ones share, whatever language built them.
    pub fn normalized(&self) -> Pipeline {
        let stages = self.stages.iter().map(Stage::normalized).collect();
        Pipeline { source: self.source.normalized(), stages }
    }

    /// Where its records come from.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Its stages, in order.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// What its ordering stages come to.
    pub fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    /// The key of the draws of the stage at `index`.
    pub fn stage_key(&self, index: usize) -> StageKey {
        let kind = self.stages[index].kind();
        let earlier = self.stages[..index].iter().filter(|stage| stage.kind() == kind);
        StageKey::new(kind, earlier.count())
    }

    /// Names the stage at `index` in an error.
    pub fn stage_error(&self, index: usize, error: Error) -> Error {
        error.in_stage(index, self.stages[index].kind())
    }

    /// The index of its `batch` stage.
    pub fn batch_index(&self) -> Option<usize> {
        self.stages.iter().position(|stage| matches!(stage, Stage::Batch(_)))
    }

    /// Its `cache` stage, with its index.
    pub fn cache(&self) -> Option<(usize, &Cache)> {
        self.stages.iter().enumerate().find_map(|(index, stage)| match stage {
            Stage::Cache(cache) => Some((index, cache)),
            _ => None,
        })
    }

    /// How many bad records `skip_errors` allows for each rank and epoch.
    pub fn error_limit(&self) -> Option<u64> {
        self.source.skip_errors.map(|skip_errors| skip_errors.limit)
    }

    /// The Python functions that it calls, each with the index of its stage.
    pub fn functions(&self) -> impl Iterator<Item = (usize, &Map)> {
        let stages = self.stages.iter().enumerate();
        stages.filter_map(|(index, stage)| Some((index, stage.function()?)))
    }

    /// The modules that have to be imported for those functions.
    pub fn python_modules(&self) -> impl Iterator<Item = &str> {
        self.functions().filter_map(|(_, map)| map.module())
    }

    /// The index of the `parse_example` whose features are yet to be inferred from the data.
    pub fn stage_to_infer(&self) -> Option<usize> {
        let open = Stage::ParseExample(ParseExample { features: None });
        self.stages.iter().position(|stage| *stage == open)
    }

    /// The plan with these features in its [stage to infer](Self::stage_to_infer).
    pub fn with_features(&self, features: Features) -> Result<Self> {
        let mut pipeline = self.pipeline.clone();
        if let Some(index) = self.stage_to_infer() {
            pipeline.stages[index].args = ParseExample { features: Some(features) }.normalized();
        }
        Self::new(pipeline)
    }

    /// The plan with `change` applied to every path, the source's and the stages'.
    pub fn map_paths(&self, change: impl Fn(&str) -> Result<String>) -> Result<Self> {
        let mut pipeline = self.pipeline.clone();
        for path in &mut pipeline.source.paths {
            *path = change(path)?;
        }
        for (stage, call) in self.stages.iter().zip(&mut pipeline.stages) {
            if let Some((argument, folder)) = stage.folder() {
                call.args.insert(argument.to_owned(), change(folder)?.into());
            }
        }
        Self::new(pipeline)
    }
}

/// Whether `--allow-python` with these names covers `module`. A package covers its submodules.
pub fn allows_module(allowed: &[String], module: &str) -> bool {
    allowed.iter().any(|name| match module.strip_prefix(name.as_str()) {
        Some(rest) => rest.is_empty() || rest.starts_with('.'),
        None => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(source: &str, stages: &str) -> Result<Plan> {
        Plan::from_toml(&format!("source = {{ paths = 'a', {source} }}\nstage = [{stages}]"))
    }

    fn normalized(stage: &str) -> String {
        plan("kind = 'read_files'", &format!("{{ {stage} }}")).unwrap().normalized().to_toml()
    }

    #[test]
    fn equal_stages_have_one_spelling() {
        for (kind, one, other) in [
            ("decode_image", "field = 'x'", "mode = 'rgb', field = 'x'"),
            ("center_crop", "field = 'x', size = 8", "field = 'x', size = [8, 8], masks = []"),
            ("random_flip", "field = 'x', p = 1", "field = 'x', p = 1.0"),
            ("normalize", "field = 'x', mean = 0, std = 1", "field = 'x', mean = [0.0], std = [1]"),
            ("fill_null", "values = { a = 1, b = 2 }", "values = { b = 2, a = 1 }"),
            ("map", "fn = 'm:f'", "fn = 'm:f', rng = true, seed_globals = true"),
            (
                "random_crop",
                "field = 'x', size = 8, padding = [1, 2]",
                "field = 'x', size = 8, padding = [1, 2, 1, 2]",
            ),
            (
                "parse_example",
                "features.a = { dtype = 'int64' }",
                "features.a = { shape = [], dtype = 'int64', ragged = false }",
            ),
        ] {
            let [one, other] = [one, other].map(|args| format!("kind = '{kind}', {args}"));
            assert_eq!(normalized(&one), normalized(&other));
        }
    }

    #[test]
    fn stages_that_differ_keep_their_differences() {
        for (kind, one, other) in [
            ("resize", "field = 'x', size = 8", "field = 'x', size = [8, 8]"),
            ("select", "fields = ['a', 'b']", "fields = ['b', 'a']"),
            ("color_jitter", "field = 'x', hue = 0.1", "field = 'x', hue = [0.1, 0.1]"),
            ("cache", "version = 1", "version = '1'"),
            (
                "parse_example",
                "features = { a = { dtype = 'int64' }, b = { dtype = 'int64' } }",
                "features = { b = { dtype = 'int64' }, a = { dtype = 'int64' } }",
            ),
        ] {
            let [one, other] = [one, other].map(|args| format!("kind = '{kind}', {args}"));
            assert_ne!(normalized(&one), normalized(&other));
        }
    }

    #[test]
    fn the_normalized_pipeline_parses_to_the_same_plan() {
        let stages = "{ kind = 'resize', field = 'x', size = 3 }, \
                      { kind = 'random_crop', field = 'x', size = 2, padding = 1 }, \
                      { kind = 'skip_errors', truncated = true }, \
                      { kind = 'batch', size = 2, pad = { x = nan } }";
        let source = "kind = 'read_csv', separator = ';', columns = { b = 'auto', a = 'int8' }";
        let first = plan(source, stages).unwrap();
        let second = Plan::new(first.normalized()).unwrap();
        assert_eq!(second.source(), first.source());
        assert_eq!(format!("{:?}", second.stages()), format!("{:?}", first.stages()));
        assert_eq!(Plan::new(first.source().to_pipeline()).unwrap().source(), first.source());
    }

    #[test]
    fn a_mistake_carries_the_index_of_its_stage() {
        let stages = "{ kind = 'random_flip', field = 'x' }, { kind = 'cache' }";
        let error = plan("kind = 'read_files'", stages).unwrap_err();
        assert_eq!(error.stage(), Some(1));
        assert!(error.message().starts_with("cache (stage 2): random_flip (stage 1) is random"));
    }

    #[test]
    fn a_package_covers_its_submodules_and_no_namesake() {
        let allowed = ["augment".to_owned()];
        assert!(allows_module(&allowed, "augment") && allows_module(&allowed, "augment.colour"));
        assert!(!allows_module(&allowed, "augmentation") && !allows_module(&[], "augment"));
    }
}
