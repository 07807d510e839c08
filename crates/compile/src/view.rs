//! A branch's view, worked out over its stored records.

use std::sync::{Arc, OnceLock};

use forebay_plan::{
    Manifest, Plan, Source, digest,
    view::{Choice, Chunks, Layer, Measured, Numbering, Packed, Step},
};

/// The way from the records that are ordered to the stored ones.
#[derive(Clone)]
pub struct ViewPlan {
    /// The stored records.
    pub stored: Arc<Numbering>,
    /// The steps, from the stored records on.
    pub steps: Vec<Arc<Step>>,
    /// One for each step, and then one for the class if it keeps only one.
    pub layers: Vec<Arc<Layer>>,
    /// The one class of `balance` that it keeps, and the measurement that tells it.
    class: Option<(String, Arc<Measured>)>,
    joins_shards: bool,
    /// Shared with the views of its classes.
    steps_digest: Arc<OnceLock<String>>,
}

impl ViewPlan {
    /// The view that these steps make of a source's records.
    pub fn new(source: &Source, stored: Arc<Manifest>, steps: &[Arc<Step>]) -> Self {
        let mut view = Self {
            stored: Numbering::new(stored),
            steps: Vec::new(),
            layers: Vec::new(),
            class: None,
            joins_shards: source.format.has_one_record_per_file(),
            steps_digest: Arc::default(),
        };
        for step in steps {
            view.push(Arc::clone(step));
        }
        view
    }

    /// Adds a step.
    pub fn push(&mut self, step: Arc<Step>) {
        self.layers.push(Arc::new(Layer::new(&step, self.chunks(step.width.is_some()))));
        self.steps.push(step);
        self.steps_digest = Arc::default();
    }

    /// The view of its first `len` steps.
    pub fn prefix(&self, len: usize) -> Self {
        let (steps, layers) = (self.steps[..len].to_vec(), self.layers[..len].to_vec());
        Self { steps, layers, class: None, steps_digest: Arc::default(), ..self.clone() }
    }

    /// The view that keeps one class of its records, which are cut into `chunks`.
    pub(crate) fn of_class(
        &self,
        measured: &Arc<Measured>,
        chunks: &Arc<Chunks>,
        class: &(String, Vec<(u32, u64)>),
    ) -> Self {
        let mut view = self.clone();
        view.layers.push(Arc::new(Layer::of_class(measured, Arc::clone(chunks), class)));
        view.class = Some((class.0.clone(), Arc::clone(measured)));
        view
    }

    /// The one class that it keeps, if it keeps only one.
    pub fn class(&self) -> Option<&str> {
        self.class.as_ref().map(|(name, _)| name.as_str())
    }

    /// The records that it keeps.
    pub fn records(&self) -> &Arc<Numbering> {
        self.layers.last().map_or(&self.stored, |layer| &layer.own)
    }

    /// Those records, cut for the next step. Sliding windows need whole shards.
    pub fn chunks(&self, is_for_sliding: bool) -> Arc<Chunks> {
        Arc::new(Chunks::new(self.records(), is_for_sliding, self.joins_shards))
    }

    /// How many layers are applied to blocks as they are unpacked. The others take any rows that they
    /// like of the result: windows and packed rows reach across blocks, and classes share them.
    pub fn lower_layers(&self) -> usize {
        self.steps.iter().position(|step| step.joins_records()).unwrap_or(self.steps.len())
    }

    /// Whether it has layers above the [lower ones](Self::lower_layers).
    pub fn has_upper_layers(&self) -> bool {
        self.lower_layers() < self.layers.len()
    }

    /// Its step that packs documents into rows, with that step's layer.
    pub fn packed(&self) -> Option<(&Packed, &Arc<Layer>)> {
        self.steps.iter().zip(&self.layers).find_map(|(step, layer)| match &step.choice {
            Choice::Packed(packed) => Some((packed, layer)),
            _ => None,
        })
    }

    /// A name for exactly which records of which files it keeps.
    pub fn digest(&self) -> String {
        let steps = self
            .steps_digest
            .get_or_init(|| digest(&(self.stored.manifest.lasting(), &self.steps)));
        digest(&(steps, self.class.as_ref().map(|(name, measured)| (name, &measured.checksums))))
    }

    /// The view as states name it, which is the same wherever the files are.
    pub(crate) fn describe(&self, branch: &Plan) -> String {
        if self.layers.is_empty() {
            return "source".to_owned();
        }
        let mut steps = Vec::new();
        for step in &self.steps {
            let choice = match &step.choice {
                Choice::Slice(kept) => format!("slice {} {}", kept.start, kept.end),
                Choice::Split(own) => format!("split {}", digest(own)),
                Choice::Stride(stride) => format!("stride {stride}"),
                Choice::Packed(Packed { packer, counts, tokens, .. }) => {
                    format!("pack {}", digest(&(packer, counts, tokens)))
                }
                Choice::Measured { measured, .. } => {
                    let mut stage = branch.stages()[measured.stage].normalized();
                    // It differs between releases of Python.
                    stage.args.remove("code");
                    format!("{} {}", stage.kind, stage.args)
                }
            };
            steps.push((choice, step.width));
        }
        let counts: Vec<_> =
            self.records().manifest.shards.iter().map(|own| own.summary.records).collect();
        format!("source.view({})", &digest(&(steps, counts))[..16])
    }
}
