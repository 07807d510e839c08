//! The orders in which a job reads a branch.

use std::sync::Arc;

use forebay_plan::{Identity, Manifest, Order, Plan, Sequence, Source, digest, stages::Role};

use crate::{BranchPlan, ReadProfile, ViewPlan, read_profile::part_rows};

/// Records with an order of their own: those of a branch, or of one class of it. It has all that it
/// takes to fetch them.
pub struct InputPlan {
    /// Its index among the job's inputs.
    pub number: u32,
    /// Its branch.
    pub branch: Arc<BranchPlan>,
    /// Which of the branch's records it has.
    pub view: ViewPlan,
    /// Whether its rows carry their stored numbers, which behind a view differ from their own.
    pub is_numbered: bool,
    /// The source.
    pub source: Source,
    /// Its records.
    pub manifest: Arc<Manifest>,
    /// The fields that the stages need of the source, in the source's order.
    pub fields: Vec<String>,
    /// Which of its records is at each position.
    pub order: Order,
    /// How it is best read.
    pub read: ReadProfile,
}

impl InputPlan {
    pub(crate) fn new(
        number: u32,
        branch: &Arc<BranchPlan>,
        view: ViewPlan,
        sequence: &Sequence,
        seed: u64,
        ranks: u64,
    ) -> Self {
        let manifest = Arc::clone(&view.records().manifest);
        let order = Order::new(sequence, &manifest, seed).of_input(number);
        Self {
            number,
            branch: Arc::clone(branch),
            is_numbered: !view.layers.is_empty(),
            source: branch.plan.source().clone(),
            fields: branch.program.source_fields().to_vec(),
            read: ReadProfile::new(branch, &view, &order, ranks),
            manifest,
            view,
            order,
        }
    }

    /// The records that its upper layers take their rows from, in source order.
    pub fn below_upper_layers(&self) -> Self {
        let view = self.view.prefix(self.view.lower_layers());
        let branch = Arc::new(BranchPlan { view: view.clone(), ..BranchPlan::clone(&self.branch) });
        let mut below =
            Self::new(self.number, &branch, view, &Sequence::default(), 0, self.read.ranks);
        // Packed rows have numbers of their own.
        below.is_numbered |= self.is_numbered && self.view.packed().is_none();
        // Its blocks are in use for as long as the bundle above them is.
        let share = self.read.bundle_rows as f64 / self.manifest.records().max(1) as f64;
        let bundle_rows = (share * below.manifest.records() as f64) as u64;
        below.read.bundle_rows = below.read.bundle_rows.max(bundle_rows);
        below
    }

    /// What decides its rows besides the source, the manifest and the fields.
    pub fn view_digest(&self) -> Option<String> {
        self.is_numbered.then(|| self.view.digest())
    }

    /// The most records to take through its stages at once.
    pub fn part_rows(&self) -> u64 {
        part_rows(&self.read, self.branch.program.is_heavy())
    }

    /// What gives the positions of `order`, which is over its records, their meaning.
    pub(crate) fn identity(&self, order: &Order) -> Identity {
        let view = self.view.describe(&self.branch.plan);
        Identity::of_view(order, &self.view.stored.manifest, &view, self.view.records().len())
    }

    /// If it has a `cache`: a name for all that decides what that holds of its records. `format` is
    /// the version of the cache's own format.
    pub fn cache_key(&self, format: u32) -> Option<String> {
        let plan = &self.branch.plan;
        let (index, cache) = plan.cache()?;
        let source = &self.source;
        Some(digest(&(
            (format, env!("CARGO_PKG_VERSION"), crate::KERNEL_VERSION),
            (
                source.format.kind(),
                source.normalized_args().to_string(),
                self.manifest.lasting(),
                self.view_digest(),
            ),
            changes_before(plan, index),
            self.branch.program.cached_fields(),
            &cache.version,
            // Inputs may have different data sets of one class and length.
            source.dataset().is_some_and(|dataset| dataset.is_local).then_some(self.branch.number),
        )))
    }
}

/// The stages before `index` that change records, for a key.
pub(crate) fn changes_before(plan: &Plan, index: usize) -> Vec<(&'static str, String, u64)> {
    let mut changes = Vec::new();
    for (index, stage) in plan.stages()[..index].iter().enumerate() {
        if stage.role() == Role::Transform || stage.joins_records() {
            let mut args = stage.normalized().args;
            if let Some(((argument, _), asset)) = stage.asset().zip(plan.asset_of(stage)) {
                args.insert(argument.to_owned(), asset.digest().into());
            }
            // Inputs may have different functions of one name, such as lambdas.
            let place = plan.place(index);
            if stage.function().is_some_and(|own| own.is_local) && !place.label.is_empty() {
                args.insert("id".to_owned(), (place.id as i64).into());
            }
            changes.push((stage.kind(), args.to_string(), place.first_index));
        }
    }
    changes
}
