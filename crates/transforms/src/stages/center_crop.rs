//! `center_crop`: cuts out the middle of an image, padding a smaller one with zeros.

use forebay_image::{Size, Step};
use forebay_plan::{Draws, Result, Stage};
use serde::Deserialize;

use crate::{
    args::Sides,
    image::{Geometry, plan_geometry, round},
    op::Op,
    scope::Scope,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Args {
    field: String,
    size: Sides,
    #[serde(default)]
    masks: Vec<String>,
}

pub(super) fn plan(stage: &Stage, scope: &mut Scope) -> Result<Op> {
    let Args { field, size, masks } = stage.args()?;
    plan_geometry(scope, field, masks, CenterCrop(size.or_square()))
}

struct CenterCrop(Size);

impl Geometry for CenterCrop {
    fn size(&self, _: Option<Size>) -> Option<Size> {
        Some(self.0)
    }

    fn draw(&self, size: Size, _: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String> {
        let start = |side: usize, crop: usize| match side.checked_sub(crop) {
            Some(spare) => round(spare as f64 / 2.0) as isize,
            None => -(((crop - side) / 2) as isize),
        };
        let (top, left) = (start(size.height, self.0.height), start(size.width, self.0.width));
        steps.push(Step::Crop { top, left, size: self.0 });
        Ok(())
    }
}
