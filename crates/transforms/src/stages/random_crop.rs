//! `random_crop`: pads an image with zeros, then cuts out a rectangle at a random position.

use forebay_image::{Size, Step};
use forebay_plan::{Draws, Result, stages};

use crate::{
    args::pixel_size,
    image::{Geometry, plan_geometry},
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::RandomCrop, scope: &mut Scope) -> Result<Op> {
    let stages::RandomCrop { size, padding, pad_if_needed, .. } = stage;
    let crop = RandomCrop { size: pixel_size(size)?, padding: padding.0, pad_if_needed };
    plan_geometry(scope, stage.moved(), crop).map(Op::Image)
}

struct RandomCrop {
    size: Size,
    padding: [usize; 4],
    pad_if_needed: bool,
}

impl Geometry for RandomCrop {
    fn size(&self, _: Option<Size>) -> Option<Size> {
        Some(self.size)
    }

    fn draw(&self, size: Size, draws: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String> {
        let ([left, top, right, bottom], crop) = (self.padding, self.size);
        let (height, width) = (top + size.height + bottom, left + size.width + right);
        if !self.pad_if_needed && (height < crop.height || width < crop.width) {
            return Err(format!(
                "a crop of {} by {} does not fit in {height} by {width}; resize first, or pass \
                 pad_if_needed",
                crop.height, crop.width
            ));
        }
        // A side that is too short gains its shortfall at both ends.
        let mut start = |side: usize, crop: usize, before: usize| {
            let offset = draws.below(side.abs_diff(crop) as u64 + 1);
            offset as isize - (before + crop.saturating_sub(side)) as isize
        };
        let (top, left) = (start(height, crop.height, top), start(width, crop.width, left));
        steps.push(Step::Crop { top, left, size: crop });
        Ok(())
    }
}
