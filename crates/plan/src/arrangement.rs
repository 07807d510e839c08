//! One pipeline's ordering stages in a normal form.
//!
//! Records go through the views, then `balance`, then the sequence, then `bucket`.

use crate::{Sequence, sequence::Slice};

/// A stage that narrows the records before they are ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ViewStage {
    /// What `skip` and `take` leave.
    Slice {
        /// The records to leave out at the start.
        skip: u64,
        /// The most to keep after those.
        take: Option<u64>,
    },
    /// The pipeline's stage at this index.
    Stage(usize),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Arrangement {
    pub views: Vec<ViewStage>,
    /// The index of `balance`.
    pub balance: Option<usize>,
    pub sequence: Sequence,
    /// The index of `bucket`, and the stages after it.
    pub bucket: Option<(usize, Sequence)>,
}

impl Arrangement {
    /// The sequence that has `batch`.
    pub fn last_sequence(&self) -> &Sequence {
        self.bucket.as_ref().map_or(&self.sequence, |(_, after)| after)
    }

    pub fn move_subset_into_views(&mut self) {
        let subset = std::mem::take(&mut self.sequence.subset);
        if !subset.is_whole() {
            let Slice { skip, take } = subset;
            self.views.push(ViewStage::Slice { skip, take });
        }
    }
}
