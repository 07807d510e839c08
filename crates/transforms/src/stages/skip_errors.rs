//! `skip_errors`: allows some bad records. The engine and the formats do the skipping.

use forebay_plan::{Result, Stage};
use serde::Deserialize;

use crate::{op::Op, scope::Scope};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Args {
    limit: Option<u64>,
    /// Only checked here: it takes effect when shards are indexed.
    #[serde(default, rename = "truncated")]
    _truncated: bool,
}

pub(super) fn plan(stage: &Stage, _: &mut Scope) -> Result<Op> {
    Ok(Op::SkipErrors(stage.args::<Args>()?.limit.unwrap_or(100)))
}
