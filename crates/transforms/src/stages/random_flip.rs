//! `random_flip`: mirrors some images left to right.

use forebay_image::{Size, Step};
use forebay_plan::{Draws, Result, Stage};
use serde::Deserialize;

use crate::{
    args::probability,
    image::{Geometry, plan_geometry},
    op::Op,
    scope::Scope,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Args {
    field: String,
    p: Option<f64>,
    #[serde(default)]
    masks: Vec<String>,
}

pub(super) fn plan(stage: &Stage, scope: &mut Scope) -> Result<Op> {
    let Args { field, p, masks } = stage.args()?;
    plan_geometry(scope, field, masks, RandomFlip(probability(p)?))
}

struct RandomFlip(f64);

impl Geometry for RandomFlip {
    fn size(&self, before: Option<Size>) -> Option<Size> {
        before
    }

    fn draw(&self, _: Size, draws: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String> {
        steps.extend(draws.chance(self.0).then_some(Step::Flip));
        Ok(())
    }
}
