//! `random_flip`: mirrors some images left to right.

use forebay_image::{Size, Step};
use forebay_plan::{Draws, Result, stages};

use crate::{
    args::probability,
    image::{Geometry, plan_geometry},
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::RandomFlip, scope: &mut Scope) -> Result<Op> {
    plan_geometry(scope, stage.moved(), RandomFlip(probability(stage.p)?)).map(Op::Image)
}

struct RandomFlip(f64);

impl Geometry for RandomFlip {
    fn size(&self, before: Option<Size>) -> Option<Size> {
        before
    }

    fn draw(&self, _: Size, draws: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String> {
        if draws.chance(self.0) {
            steps.push(Step::Flip);
        }
        Ok(())
    }
}
