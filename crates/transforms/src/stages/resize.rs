//! `resize`: scales an image, with antialiasing.

use forebay_image::{Filter, Size, Step};
use forebay_plan::{
    Draws, Result,
    stages::{self, Sides},
};

use crate::{
    args::{ensure, pixel_size},
    image::{Geometry, filter, plan_geometry},
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::Resize, scope: &mut Scope) -> Result<Op> {
    let checked = pixel_size(stage.size.into())?;
    let target = match stage.size {
        Sides::Shorter(side) => {
            let longest = stage.max_size.unwrap_or(usize::MAX);
            ensure(longest >= side, "max_size must be at least size")?;
            Target::ShorterSide { side, longest }
        }
        Sides::Both(_) => {
            ensure(stage.max_size.is_none(), "max_size goes with one number as size")?;
            Target::Exactly(checked)
        }
    };
    plan_geometry(scope, stage.moved(), Resize { target, filter: filter(stage.interpolation) })
        .map(Op::Image)
}

enum Target {
    ShorterSide { side: usize, longest: usize },
    Exactly(Size),
}

impl Target {
    fn size(&self, Size { height, width }: Size) -> Size {
        let (mut short, longest) = match *self {
            Self::ShorterSide { side, longest } => (side, longest),
            Self::Exactly(size) => return size,
        };
        let mut long = short.saturating_mul(height.max(width)) / height.min(width).max(1);
        if long > longest {
            (short, long) = ((longest.saturating_mul(short) / long).max(1), longest);
        }
        if width <= height {
            Size { height: long, width: short }
        } else {
            Size { height: short, width: long }
        }
    }
}

struct Resize {
    target: Target,
    filter: Filter,
}

impl Geometry for Resize {
    fn filter(&self) -> Option<Filter> {
        Some(self.filter)
    }

    fn size(&self, before: Option<Size>) -> Option<Size> {
        match self.target {
            Target::ShorterSide { .. } => before.map(|size| self.target.size(size)),
            Target::Exactly(size) => Some(size),
        }
    }

    fn draw(&self, size: Size, _: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String> {
        steps.push(Step::Resize(self.target.size(size), self.filter));
        Ok(())
    }
}
