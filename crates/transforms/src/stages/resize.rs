//! `resize`: scales an image, with antialiasing.

use forebay_image::{Filter, Size, Step};
use forebay_plan::{
    Draws, Result,
    stages::{self, Sides},
};

use crate::{
    args::pixel_size,
    image::{Geometry, plan_geometry},
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::Resize, scope: &mut Scope) -> Result<Op> {
    let stages::Resize { field, size, masks } = stage;
    let checked = pixel_size(size.into())?;
    let resize = match size {
        Sides::Shorter(side) => Resize::ShorterSide(side),
        Sides::Both(_) => Resize::Exactly(checked),
    };
    plan_geometry(scope, field, masks, resize)
}

enum Resize {
    ShorterSide(usize),
    Exactly(Size),
}

impl Resize {
    fn target(&self, Size { height, width }: Size) -> Size {
        let short = match *self {
            Self::ShorterSide(side) => side,
            Self::Exactly(size) => return size,
        };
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
        match *self {
            Self::ShorterSide(_) => before.map(|size| self.target(size)),
            Self::Exactly(size) => Some(size),
        }
    }

    fn draw(&self, size: Size, _: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String> {
        steps.push(Step::Resize(self.target(size), Filter::Bilinear));
        Ok(())
    }
}
