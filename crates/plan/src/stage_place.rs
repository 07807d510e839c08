//! Where a stage stands in a pipeline that has inputs.

use std::ops::Range;

/// Where the user wrote a stage.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StagePlace {
    /// Its index in the pipeline that it was added to.
    pub number: usize,
    /// Names that pipeline in messages, if it is an input of another.
    pub label: String,
    /// Its index in the outermost pipeline's [`all_stages`](crate::Plan::all_stages).
    pub id: usize,
    /// The earlier branches that it follows a `concat` of. `with_index` counts on from them.
    pub(crate) counts_after: Range<usize>,
    /// The stored records of those branches, once
    /// [`with_record_counts`](crate::Plan::with_record_counts) has told them.
    pub first_index: u64,
}

impl StagePlace {
    pub(crate) fn own(index: usize) -> Self {
        Self { number: index, id: index, ..Self::default() }
    }

    /// Whether the stage follows a `concat` in which this branch is not the first.
    pub(crate) fn follows_other_branches(&self) -> bool {
        !self.counts_after.is_empty()
    }
}
