//! `resize`: scales an image, with antialiasing.

use forebay_image::{Size, Step};
use forebay_plan::{Draws, Result, Stage};
use serde::Deserialize;

use crate::{
    args::Sides,
    image::{Geometry, plan_geometry},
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
    plan_geometry(scope, field, masks, Resize(size))
}

struct Resize(Sides);

impl Resize {
    fn target(&self, Size { height, width }: Size) -> Size {
        let Sides::One(short) = self.0 else { return self.0.or_square() };
        let long = short.saturating_mul(height.max(width)) / height.min(width).max(1);
        if width <= height {
            Size { height: long, width: short }
        } else {
            Size { height: short, width: long }
        }
    }
}

impl Geometry for Resize {
    fn resizes(&self) -> bool {
        true
    }

    fn size(&self, before: Option<Size>) -> Option<Size> {
        match self.0 {
            Sides::One(_) => before.map(|size| self.target(size)),
            Sides::Both(size) => Some(size),
        }
    }

    fn draw(&self, size: Size, _: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String> {
        steps.push(Step::Resize(self.target(size)));
        Ok(())
    }
}
