//! A pipeline, parsed once into types.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Arguments, Asset, Assets, Error, InputCall, MAX_STAGES, Pipeline, Result, Resumed, Sequence,
    Source, SourceCall, StageKey, StagePlace, ViewStage,
    arrangement::Arrangement,
    pipeline::{MAX_DEPTH, too_deep},
    sources::{DatasetOptions, Format, MixOptions},
    stages::{
        Cache, Features, Function, PackSequences, ParseExample, Stage, TokenizeChat, WriteShards,
    },
    view::{Choice, Step},
};

/// The most sources in one pipeline.
const MAX_BRANCHES: usize = 10_000;

/// A pipeline whose stages exist, have arguments of the right types, and stand in a valid order.
///
/// Whether they fit the data's fields is for the `transforms` crate to check.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) pipeline: Arc<Pipeline>,
    pub(crate) source: Source,
    pub(crate) inputs: Arc<[Input]>,
    pub(crate) stages: Vec<Stage>,
    /// One for each stage.
    pub(crate) places: Vec<StagePlace>,
    pub(crate) arrangement: Arrangement,
    /// Empty until its job has been opened.
    pub(crate) assets: Assets,
    /// The lists that measuring has shown `pack_sequences` cannot take along.
    pub(crate) unpacked_fields: Vec<String>,
}

/// One input of a `mix` or a `concat`.
#[derive(Clone, Debug)]
pub struct Input {
    /// Its name in a `mix`, or its place in a `concat`.
    pub name: String,
    /// What messages call it.
    pub label: String,
    /// The input.
    pub plan: Plan,
}

impl Plan {
    /// Parses a pipeline, naming the stage of the first mistake.
    pub fn new(pipeline: Pipeline) -> Result<Self> {
        let plan = Self::parse(pipeline, 0)?;
        if plan.branch_count() > MAX_BRANCHES {
            return Err(Error::pipeline(format!(
                "the pipeline has {} sources, over the limit of {MAX_BRANCHES}; give one source \
                 several paths",
                plan.branch_count()
            )));
        }
        if !plan.inputs.is_empty() {
            plan.try_branches()?;
        }
        Ok(plan)
    }

    /// Parses a pipeline file.
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::new(Pipeline::from_toml(text)?)
    }

    fn parse(pipeline: Pipeline, depth: usize) -> Result<Self> {
        if pipeline.stages.len() > MAX_STAGES {
            return Err(Error::pipeline(format!(
                "the pipeline has {} stages, over the limit of {MAX_STAGES}",
                pipeline.stages.len()
            )));
        }
        let source = Source::parse(&pipeline.source)?;
        let inputs = parse_inputs(&pipeline.source, &source.format, depth)?.into();
        let pipeline = Arc::new(pipeline);
        let mut plan = Self { inputs, ..Self::of_source(&pipeline, source) };
        for (index, call) in pipeline.stages.iter().enumerate() {
            let added = Stage::parse(call).and_then(|stage| {
                plan.arrange(index, &stage)?;
                plan.push(stage, StagePlace::own(index))
            });
            added.map_err(|error| error.in_stage(index, &call.kind))?;
        }
        Ok(plan)
    }

    /// A plan with no stages yet.
    pub(crate) fn of_source(pipeline: &Arc<Pipeline>, source: Source) -> Self {
        Self {
            pipeline: Arc::clone(pipeline),
            source,
            inputs: Arc::new([]),
            stages: Vec::new(),
            places: Vec::new(),
            arrangement: Arrangement::default(),
            assets: Assets::default(),
            unpacked_fields: Vec::new(),
        }
    }

    /// Appends a stage, unless it clashes with one that a record meets before it.
    pub(crate) fn push(&mut self, stage: Stage, place: StagePlace) -> Result<()> {
        match &stage {
            Stage::Cache(_) if self.cache().is_some() => {
                return Err(Error::pipeline("one is enough; keep the later one"));
            }
            Stage::Cache(cache) => cache.check(&self.source, &self.stages)?,
            Stage::SkipErrors(_) if self.source.skip_errors.is_some() => {
                return Err(Error::pipeline("one covers the whole pipeline; remove this"));
            }
            Stage::SkipErrors(skip_errors) => self.source.skip_errors = Some(*skip_errors),
            stage if stage.joins_records() && self.joining_index().is_some() => {
                return Err(Error::pipeline(
                    "a pipeline takes only one sliding_window or pack_sequences; remove one",
                ));
            }
            Stage::WithIndex(_) if self.packing().is_some() && place.follows_other_branches() => {
                return Err(Error::pipeline(
                    "it cannot number packed rows through a concat; add it to each input",
                ));
            }
            Stage::LoadFile(_) if self.first_batch_stage().is_some() => {
                return Err(Error::pipeline("it works on records; move it before batch"));
            }
            Stage::Mixup(_) if self.batch_index().is_none() => {
                return Err(Error::pipeline(
                    "it mixes the records of a batch; move it after batch",
                ));
            }
            Stage::SlidingWindow(_) if self.cache().is_some() => {
                return Err(Error::pipeline("a cache holds finished records; move cache after it"));
            }
            Stage::SlidingWindow(_) => self.check_no_draws("windows share their records")?,
            Stage::Filter(filter) if filter.takes_rng => {
                return Err(Error::pipeline(
                    "the predicate takes rng, but a filter keeps the same records in every epoch; \
                     use random_split for a random part",
                ));
            }
            Stage::TokenizeChat(chat) => {
                for field in [&chat.field, TokenizeChat::TOOLS] {
                    let name = self.stored_name(field);
                    self.source.add_json_field(&name);
                }
            }
            stage if stage.is_measured() => {
                self.check_no_draws("records are measured only once")?
            }
            _ => {}
        }
        self.stages.push(stage);
        self.places.push(place);
        Ok(())
    }

    /// What the source calls a field that has this name after the stages so far.
    fn stored_name(&self, field: &str) -> String {
        self.stages.iter().rev().fold(field, |name, stage| stage.earlier_name(name)).to_owned()
    }

    fn check_no_draws(&self, reason: &str) -> Result<()> {
        match self.stages.iter().position(|stage| stage.is_random()) {
            None => Ok(()),
            Some(index) => Err(Error::pipeline(format!(
                "{} (stage {}) before it is random, but {reason}; move that stage after this one",
                self.stages[index].kind(),
                self.places[index].number + 1
            ))),
        }
    }

    /// The pipeline as the user spelled it.
    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// The pipeline in the one spelling that all equal ones share, whatever language built them.
    pub fn normalized(&self) -> Pipeline {
        let mut source = self.source.normalized();
        for (input, call) in self.inputs.iter().zip(&self.pipeline.source.inputs) {
            let pipeline = input.plan.normalized();
            source.inputs.push(InputCall { name: call.name.clone(), pipeline });
        }
        Pipeline { source, stages: self.stages.iter().map(Stage::normalized).collect() }
    }

    /// Where its records come from.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// The pipelines that its source combines, if it is a `mix` or a `concat`.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The arguments of its source, if that is a `mix`.
    pub fn mix(&self) -> Option<&MixOptions> {
        match &self.source.format {
            Format::Mix(options) => Some(options),
            _ => None,
        }
    }

    /// Its stages, in order, without those of its inputs.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// Where the user wrote the stage at `index`.
    pub fn place(&self, index: usize) -> &StagePlace {
        &self.places[index]
    }

    /// What its ordering stages come to, from the last view or `bucket` on.
    pub fn sequence(&self) -> &Sequence {
        self.arrangement.last_sequence()
    }

    /// What has to be settled before its records can be ordered: its views, `balance` and `bucket`.
    pub fn view_stages(&self) -> Vec<ViewStage> {
        let Arrangement { views, balance, bucket, .. } = &self.arrangement;
        let measured = [*balance, bucket.as_ref().map(|(index, _)| *index)].into_iter().flatten();
        views.iter().copied().chain(measured.map(ViewStage::Stage)).collect()
    }

    /// Whether each position is one stored record of one source, ordered by its sequence alone.
    pub fn is_plain(&self) -> bool {
        self.inputs.is_empty() && self.view_stages().is_empty()
    }

    /// The key of the draws of the stage at `index`.
    pub fn stage_key(&self, index: usize) -> StageKey {
        let kind = self.stages[index].kind();
        let earlier = self.stages[..index].iter().filter(|stage| stage.kind() == kind);
        StageKey::new(kind, earlier.count())
    }

    /// Names the stage at `index` in an error.
    pub fn stage_error(&self, index: usize, error: Error) -> Error {
        let StagePlace { number, label, .. } = &self.places[index];
        let error = match &self.stages[index] {
            Stage::SourceField(_) => error.context("mix: source"),
            stage => error.in_stage(*number, stage.kind()),
        };
        if label.is_empty() { error } else { error.context(label) }
    }

    /// The index of its `batch` stage.
    pub fn batch_index(&self) -> Option<usize> {
        self.stages.iter().position(|stage| matches!(stage, Stage::Batch(_)))
    }

    /// Whether a `map` follows its `batch` stage.
    pub fn maps_batches(&self) -> bool {
        let later = &self.stages[self.batch_index().unwrap_or(self.stages.len())..];
        later.iter().any(|stage| matches!(stage, Stage::Map(_)))
    }

    /// The index of its first stage that takes whole batches: `mixup`, or a `map` after `batch`.
    pub fn first_batch_stage(&self) -> Option<usize> {
        let mut later = self.batch_index()?..self.stages.len();
        later.find(|&index| matches!(self.stages[index], Stage::Map(_) | Stage::Mixup(_)))
    }

    /// Its `cache` stage, with its index.
    pub fn cache(&self) -> Option<(usize, &Cache)> {
        self.stages.iter().enumerate().find_map(|(index, stage)| match stage {
            Stage::Cache(cache) => Some((index, cache)),
            _ => None,
        })
    }

    /// The stage that has workers write its batches as shards.
    pub fn shard_writer(&self) -> Option<&WriteShards> {
        self.stages.iter().find_map(|stage| match stage {
            Stage::WriteShards(writer) => Some(writer),
            _ => None,
        })
    }

    /// The index of its stage that [joins records](crate::stages::Declaration::joins_records).
    pub fn joining_index(&self) -> Option<usize> {
        self.stages.iter().position(|stage| stage.joins_records())
    }

    /// Its `pack_sequences` stage, with its index.
    pub fn packing(&self) -> Option<(usize, &PackSequences)> {
        self.stages.iter().enumerate().find_map(|(index, stage)| match stage {
            Stage::PackSequences(pack) => Some((index, pack)),
            _ => None,
        })
    }

    /// Whether its `cache` holds the documents that `pack_sequences` makes its rows of.
    pub fn caches_documents(&self) -> bool {
        self.cache().zip(self.packing()).is_some_and(|((cache, _), (pack, _))| cache < pack)
    }

    /// The lists that `pack_sequences` leaves out, as they are not as long as its field.
    pub fn unpacked_fields(&self) -> &[String] {
        &self.unpacked_fields
    }

    /// A branch's plan, told what measuring has found for the `steps` of its view.
    pub fn with_steps(mut self, steps: &[Arc<Step>]) -> Self {
        for step in steps {
            if let Choice::Packed(packed) = &step.choice {
                self.unpacked_fields.clone_from(&packed.unpacked_fields);
            }
        }
        self
    }

    /// What has been read for its stages.
    pub fn assets(&self) -> &Assets {
        &self.assets
    }

    /// The plan with what has been read for its stages and its inputs'.
    pub fn with_assets(self, assets: Assets) -> Self {
        Self { assets, ..self }
    }

    /// The asset of one of its stages, once it has been read.
    pub fn asset_of(&self, stage: &Stage) -> Option<&Arc<Asset>> {
        self.assets.get(stage.asset()?.1)
    }

    /// How many bad records `skip_errors` allows for each rank and epoch. Inputs' limits add up.
    pub fn error_limit(&self) -> Option<u64> {
        let of_inputs = self.inputs.iter().filter_map(|input| input.plan.error_limit());
        let own = self.source.skip_errors.map(|skip_errors| skip_errors.limit);
        own.or_else(|| of_inputs.reduce(u64::saturating_add))
    }

    /// Its stages and then those of its inputs, in the order of their [ids](StagePlace::id).
    pub fn all_stages(&self) -> Vec<&Stage> {
        let of_inputs = self.inputs.iter().flat_map(|input| input.plan.all_stages());
        self.stages.iter().chain(of_inputs).collect()
    }

    /// The arguments of each `from_dataset` in it.
    pub fn datasets(&self) -> Vec<&DatasetOptions> {
        let of_inputs = self.inputs.iter().flat_map(|input| input.plan.datasets());
        self.source.dataset().into_iter().chain(of_inputs).collect()
    }

    /// Whether it or an input reads the files that records name.
    pub fn loads_files(&self) -> bool {
        self.all_stages().iter().any(|stage| stage.root().is_some())
    }

    /// The Python functions that it and its inputs call, the factories of data sets included.
    pub fn functions(&self) -> impl Iterator<Item = Function<'_>> {
        let of_stages = self.all_stages().into_iter().filter_map(|stage| stage.function());
        self.datasets().into_iter().map(DatasetOptions::function).chain(of_stages)
    }

    /// The modules that have to be imported for those functions.
    pub fn python_modules(&self) -> impl Iterator<Item = &str> {
        self.functions().filter_map(Function::module)
    }

    /// The index of the `parse_example` whose features are yet to be inferred from the data.
    pub fn stage_to_infer(&self) -> Option<usize> {
        let open = Stage::ParseExample(ParseExample { features: None });
        self.stages.iter().position(|stage| *stage == open)
    }

    /// The plan with these features in its [stage to infer](Self::stage_to_infer).
    pub fn with_features(&self, features: Features) -> Result<Self> {
        let index = self.stage_to_infer();
        self.with_features_by_id(index.map(|index| (index, features)).into_iter().collect())
    }

    /// The plan with features in the `parse_example` stages of these [ids](StagePlace::id).
    pub fn with_features_by_id(&self, mut features: BTreeMap<usize, Features>) -> Result<Self> {
        let mut pipeline = self.pipeline().clone();
        pipeline.change_stages(&mut 0, &mut |id, stage| {
            if let Some(features) = features.remove(&id) {
                stage.args = ParseExample { features: Some(features) }.normalized();
            }
        });
        Ok(Self::new(pipeline)?.with_assets(Arc::clone(&self.assets)))
    }

    /// The plan of a `mix` that goes on as `resumed` says.
    pub fn with_resumed(&self, resumed: Resumed) -> Result<Self> {
        let mut pipeline = self.pipeline().clone();
        if let Some(options) = self.mix() {
            pipeline.source.args = MixOptions { resumed, ..options.clone() }.normalized();
        }
        Self::new(pipeline)
    }

    /// The plan with `change` applied to every path, the sources' and the stages'.
    pub fn map_paths(&self, change: impl Fn(&str) -> Result<String>) -> Result<Self> {
        let mut pipeline = self.pipeline().clone();
        self.change_paths(&mut pipeline, &change)?;
        Self::new(pipeline)
    }

    fn change_paths(
        &self,
        pipeline: &mut Pipeline,
        change: &dyn Fn(&str) -> Result<String>,
    ) -> Result<()> {
        for path in &mut pipeline.source.paths {
            *path = change(path)?;
        }
        for (input, call) in self.inputs.iter().zip(&mut pipeline.source.inputs) {
            input.plan.change_paths(&mut call.pipeline, change)?;
        }
        for (stage, call) in self.stages.iter().zip(&mut pipeline.stages) {
            if let Some((argument, path)) = stage.folder().or(stage.asset()).or(stage.root()) {
                call.args.insert(argument.to_owned(), change(path)?.into());
            }
        }
        Ok(())
    }
}

fn parse_inputs(source: &SourceCall, format: &Format, depth: usize) -> Result<Vec<Input>> {
    let refuse = |problem: &str| Err(Error::pipeline(problem).context(format.kind()));
    match (format.combines_inputs(), source.inputs.len()) {
        (false, 0) if matches!(format, Format::Dataset(_)) && !source.paths.is_empty() => {
            return refuse("it takes no paths; give them to the factory in kwargs");
        }
        (false, 0) => return Ok(Vec::new()),
        (false, _) => return refuse("only mix and concat take inputs"),
        (true, 0) => return refuse("it needs at least one input"),
        (true, _) if !source.paths.is_empty() => return refuse("it takes inputs, and no paths"),
        (true, _) if depth == MAX_DEPTH => return Err(too_deep()),
        (true, _) => {}
    }
    let mut inputs = Vec::new();
    for (place, InputCall { name, pipeline }) in source.inputs.iter().enumerate() {
        let (name, label) = match (name, format) {
            (Some(name), Format::Mix(_)) => (name.clone(), format!("input {name:?}")),
            (None, Format::Mix(_)) => return refuse("each input needs a name"),
            (Some(_), _) => return refuse("its inputs have no names"),
            (None, _) => (place.to_string(), format!("input {place}")),
        };
        let in_input = |error: Error| error.context(&label);
        let mut plan = Plan::parse(pipeline.clone(), depth + 1).map_err(in_input)?;
        plan.arrange_as_input().map_err(|error| in_input(error).context(format.kind()))?;
        inputs.push(Input { name, label, plan });
    }
    if let Format::Mix(options) = format {
        let names: Vec<_> = inputs.iter().map(|input| input.name.as_str()).collect();
        options.check(&names).map_err(|error| error.context("mix"))?;
    }
    Ok(inputs)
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
            ("decode_image", "field = 'x'", "mode = 'rgb', field = 'x', draft = false"),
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
