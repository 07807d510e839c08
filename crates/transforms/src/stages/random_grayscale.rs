//! `random_grayscale`: turns some images grey.

use forebay_image::Adjustment;
use forebay_plan::{Result, stages};

use crate::{image::plan_paint, op::Op, scope::Scope};

pub(super) fn plan(stage: stages::RandomGrayscale, scope: &mut Scope) -> Result<Op> {
    plan_paint(scope, &stage.field, stage.p, Adjustment::Grayscale).map(Op::Image)
}
