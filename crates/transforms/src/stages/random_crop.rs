//! `random_crop`: pads an image with zeros, then cuts out a rectangle at a random place.

use forebay_image::{Size, Step};
use forebay_plan::{Draws, Error, Result, Stage};
use serde::Deserialize;

use crate::{
    args::{MAX_SIDE, OneOrMany, Sides},
    image::{Geometry, plan_geometry},
    op::Op,
    scope::Scope,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Args {
    field: String,
    size: Sides,
    padding: Option<OneOrMany<usize>>,
    #[serde(default)]
    pad_if_needed: bool,
    #[serde(default)]
    masks: Vec<String>,
}

pub(super) fn plan(stage: &Stage, scope: &mut Scope) -> Result<Op> {
    let Args { field, size, padding, pad_if_needed, masks } = stage.args()?;
    let padding = match *padding.as_ref().map_or(&[0][..], OneOrMany::as_slice) {
        [all] => Some([all; 4]),
        [across, down] => Some([across, down, across, down]),
        [left, top, right, bottom] => Some([left, top, right, bottom]),
        _ => None,
    };
    let Some(padding) = padding.filter(|sides| sides.iter().all(|&side| side <= MAX_SIDE)) else {
        return Err(Error::pipeline(format!(
            "padding must be one int, (left and right, top and bottom) or (left, top, right, \
             bottom), each up to {MAX_SIDE}"
        )));
    };
    plan_geometry(
        scope,
        field,
        masks,
        RandomCrop { size: size.or_square(), padding, pad_if_needed },
    )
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
