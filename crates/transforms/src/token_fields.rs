//! The fields that go with tokens.

use forebay_plan::stages::CausalLm;

pub(crate) const SEGMENT_IDS: &str = "segment_ids";
pub(crate) const POSITIONS: &str = "positions";
pub(crate) const LOSS_MASK: &str = "loss_mask";
pub(crate) const LABELS: &str = CausalLm::FIELDS[1];
/// The label that a loss leaves out.
pub(crate) const IGNORED: i64 = -100;
