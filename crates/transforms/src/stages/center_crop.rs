//! `center_crop`: cuts out the middle of an image, padding a smaller one with zeros.

use forebay_image::{Size, Step};
use forebay_plan::{Draws, Result, stages};

use crate::{
    args::pixel_size,
    image::{Geometry, plan_geometry, round},
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::CenterCrop, scope: &mut Scope) -> Result<Op> {
    plan_geometry(scope, stage.moved(), CenterCrop(pixel_size(stage.size)?)).map(Op::Image)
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
