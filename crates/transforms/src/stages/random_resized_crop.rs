//! `random_resized_crop`: cuts out a rectangle of random area and aspect ratio, and resizes it.

use forebay_image::{Filter, Size, Step};
use forebay_plan::{Draws, Result, stages};

use crate::{
    args::{RATIOS, pixel_size, range},
    image::{Geometry, filter, plan_geometry, round},
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::RandomResizedCrop, scope: &mut Scope) -> Result<Op> {
    let crop = RandomResizedCrop {
        size: pixel_size(stage.size)?,
        scale: range("scale", &stage.scale, [0.0, 100.0])?,
        ratio: range("ratio", &stage.ratio, RATIOS)?,
        filter: filter(stage.interpolation),
    };
    plan_geometry(scope, stage.moved(), crop).map(Op::Image)
}

struct RandomResizedCrop {
    size: Size,
    scale: [f64; 2],
    ratio: [f64; 2],
    filter: Filter,
}

impl RandomResizedCrop {
    /// The top, left and size of the crop. After ten that do not fit, it is the largest central one.
    fn crop(&self, image: Size, draws: &mut Draws) -> (usize, usize, Size) {
        let [narrowest, widest] = self.ratio;
        for _ in 0..10 {
            let area = image.pixels() as f64 * draws.uniform(self.scale[0], self.scale[1]);
            let ratio = draws.log_uniform(narrowest, widest);
            let (height, width) = (round((area / ratio).sqrt()), round((area * ratio).sqrt()));
            if (1..=image.height).contains(&height) && (1..=image.width).contains(&width) {
                let top = draws.below((image.height - height + 1) as u64) as usize;
                let left = draws.below((image.width - width + 1) as u64) as usize;
                return (top, left, Size { height, width });
            }
        }
        let (mut size, ratio) = (image, image.width as f64 / image.height as f64);
        if ratio < narrowest {
            size.height = round(image.width as f64 / narrowest).clamp(1, image.height);
        } else if ratio > widest {
            size.width = round(image.height as f64 * widest).clamp(1, image.width);
        }
        ((image.height - size.height) / 2, (image.width - size.width) / 2, size)
    }
}

impl Geometry for RandomResizedCrop {
    fn filter(&self) -> Option<Filter> {
        Some(self.filter)
    }

    fn size(&self, _: Option<Size>) -> Option<Size> {
        Some(self.size)
    }

    fn draw(&self, size: Size, draws: &mut Draws, steps: &mut Vec<Step>) -> Result<(), String> {
        let (top, left, size) = self.crop(size, draws);
        steps.push(Step::Crop { top: top as isize, left: left as isize, size });
        steps.push(Step::Resize(self.size, self.filter));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crops_are_spread_as_torchvisions_are() {
        let size = Size { height: 375, width: 500 };
        let stage = RandomResizedCrop {
            size,
            scale: [0.08, 1.0],
            ratio: [0.75, 4.0 / 3.0],
            filter: Filter::Bilinear,
        };
        let mut draws = Draws::new(1);
        let draw = || {
            let (top, left, crop) = stage.crop(size, &mut draws);
            [top, left, crop.height, crop.width]
        };
        crate::tests::assert_spread(draw, [52.3, 108.7, 270.3, 282.3], [50.8, 80.3, 70.4, 86.6]);
    }
}
