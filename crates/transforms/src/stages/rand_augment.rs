//! `rand_augment`: applies operations picked at random from fourteen, all at one magnitude.

use forebay_image::{Adjustment, Size};
use forebay_plan::{Draws, Result, stages};

use crate::{
    args::ensure,
    image::{Paint, plan_paint},
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::RandAugment, scope: &mut Scope) -> Result<Op> {
    let stages::RandAugment { num_ops: count, magnitude, num_magnitude_bins: bins, p, .. } = stage;
    ensure(count <= 64, "num_ops must be from 0 to 64")?;
    ensure(bins >= 2, "num_magnitude_bins must be at least 2")?;
    ensure(magnitude < bins, &format!("magnitude must be from 0 to {}", bins - 1))?;
    let strength = f64::from(magnitude) / f64::from(bins - 1);
    let op = plan_paint(scope, &stage.field, p, RandAugment { count, strength })?;
    op.annotated(scope, stage.moved()).map(Op::Image)
}

struct RandAugment {
    count: u32,
    /// From 0 to 1.
    strength: f64,
}

impl RandAugment {
    /// One of the fourteen operations, of which the first does nothing.
    fn operation(&self, number: u64, sign: f64, size: Size) -> Option<Adjustment> {
        let signed = |most: f64| (sign * self.strength * most) as f32;
        let shift = |side: usize| signed(150.0 / 331.0 * side as f64) as i32;
        Some(match number {
            0 => return None,
            1 => Adjustment::ShearX(signed(0.3)),
            2 => Adjustment::ShearY(signed(0.3)),
            3 => Adjustment::TranslateX(shift(size.width)),
            4 => Adjustment::TranslateY(shift(size.height)),
            5 => Adjustment::Rotate(signed(30.0)),
            6 => Adjustment::Brightness(1.0 + signed(0.9)),
            7 => Adjustment::Saturation(1.0 + signed(0.9)),
            8 => Adjustment::Contrast(1.0 + signed(0.9)),
            9 => Adjustment::Sharpness(1.0 + signed(0.9)),
            10 => Adjustment::Posterize((8.0 - 4.0 * self.strength).round_ties_even() as u8),
            11 => Adjustment::Solarize((255.0 * (1.0 - self.strength)) as f32),
            12 => Adjustment::AutoContrast,
            _ => Adjustment::Equalize,
        })
    }
}

impl Paint for RandAugment {
    fn draw(&self, size: Size, draws: &mut Draws, adjustments: &mut Vec<Adjustment>) {
        for _ in 0..self.count {
            let (number, negative) = (draws.below(14), draws.chance(0.5));
            adjustments.extend(self.operation(number, if negative { -1.0 } else { 1.0 }, size));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: Size = Size { height: 224, width: 100 };

    #[test]
    fn the_default_magnitudes_are_torchvisions() {
        let default = RandAugment { count: 2, strength: 9.0 / 30.0 };
        let all: Vec<_> = (0..14).filter_map(|n| default.operation(n, -1.0, SIZE)).collect();
        assert_eq!(
            format!("{all:.2?}"),
            "[ShearX(-0.09), ShearY(-0.09), TranslateX(-13), TranslateY(-30), Rotate(-9.00), \
             Brightness(0.73), Saturation(0.73), Contrast(0.73), Sharpness(0.73), Posterize(7), \
             Solarize(178.50), AutoContrast, Equalize]"
        );
    }

    /// These must never change: a resumed run has to see the operations that it would have seen.
    #[test]
    fn golden_draws() {
        let mut drawn = Vec::new();
        RandAugment { count: 6, strength: 0.5 }.draw(SIZE, &mut Draws::new(1), &mut drawn);
        assert_eq!(
            format!("{drawn:?}"),
            "[Saturation(1.45), Equalize, Brightness(1.45), AutoContrast, TranslateX(22), Rotate(15.0)]"
        );
    }
}
