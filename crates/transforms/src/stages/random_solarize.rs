//! `random_solarize`: inverts the bright values of some images.

use forebay_image::Adjustment;
use forebay_plan::{Result, stages};

use crate::{args::ensure, image::plan_paint, op::Op, scope::Scope};

pub(super) fn plan(stage: stages::RandomSolarize, scope: &mut Scope) -> Result<Op> {
    let stages::RandomSolarize { field, threshold, p } = stage;
    ensure((0.0..=256.0).contains(&threshold), "threshold must be from 0 to 256")?;
    ensure(
        threshold == 0.0 || threshold >= 1.0,
        "values count from 0 to 255, so a threshold under 1 is a mistake; multiply it by 255",
    )?;
    plan_paint(scope, &field, p, Adjustment::Solarize(threshold as f32)).map(Op::Image)
}
