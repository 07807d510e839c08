//! `color_jitter`: changes brightness, contrast, saturation and hue by random amounts, in a random
//! order.

use forebay_image::{Adjustment, Size};
use forebay_plan::{
    Draws, Result,
    stages::{self, OneOrMany},
};

use crate::{
    args::{ensure, range},
    image::{Paint, plan_paint},
    op::Op,
    scope::Scope,
};

const FACTORS: [f64; 2] = [0.0, 1000.0];
const TURNS: [f64; 2] = [-0.5, 0.5];
const ADJUSTMENTS: [fn(f32) -> Adjustment; 4] =
    [Adjustment::Brightness, Adjustment::Contrast, Adjustment::Saturation, Adjustment::Hue];

pub(super) fn plan(stage: stages::ColorJitter, scope: &mut Scope) -> Result<Op> {
    let stages::ColorJitter { field, brightness, contrast, saturation, hue, p } = stage;
    let ranges = [
        amounts("brightness", brightness, 1.0, FACTORS)?,
        amounts("contrast", contrast, 1.0, FACTORS)?,
        amounts("saturation", saturation, 1.0, FACTORS)?,
        amounts("hue", hue, 0.0, TURNS)?,
    ];
    plan_paint(scope, &field, p, ColorJitter(ranges)).map(Op::Image)
}

/// The range to draw from, unless it holds only the amount that changes nothing.
fn amounts(
    name: &str,
    given: OneOrMany<f64>,
    neutral: f64,
    bounds: [f64; 2],
) -> Result<Option<[f64; 2]>> {
    let ends = match given {
        OneOrMany::One(reach) => {
            let most = bounds[1] - neutral;
            ensure((0.0..=most).contains(&reach), &format!("{name} must be from 0 to {most}"))?;
            [(neutral - reach).max(bounds[0]), neutral + reach]
        }
        OneOrMany::Many(ends) => range(name, &ends, bounds)?,
    };
    Ok((ends != [neutral; 2]).then_some(ends))
}

/// The range for each of [`ADJUSTMENTS`].
struct ColorJitter([Option<[f64; 2]>; 4]);

impl Paint for ColorJitter {
    fn draw(&self, _: Size, draws: &mut Draws, adjustments: &mut Vec<Adjustment>) {
        let mut order = [0, 1, 2, 3];
        draws.shuffle(&mut order);
        for index in order {
            if let Some([low, high]) = self.0[index] {
                adjustments.push(ADJUSTMENTS[index](draws.uniform(low, high) as f32));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These must never change: a resumed run has to see the colours that it would have seen.
    #[test]
    fn golden_draws() {
        let jitter = ColorJitter([Some([0.6, 1.4]), None, Some([0.0, 3.0]), Some([-0.1, 0.1])]);
        let (mut draws, mut drawn) = (Draws::new(1), Vec::new());
        (0..2).for_each(|_| jitter.draw(Size { height: 1, width: 1 }, &mut draws, &mut drawn));
        assert_eq!(
            format!("{drawn:?}"),
            "[Brightness(0.9554874), Hue(-0.0111470595), Saturation(2.2886832), \
             Saturation(2.3819897), Brightness(0.92331374), Hue(0.021084074)]"
        );
    }

    #[test]
    fn one_number_reaches_both_ways_but_no_factor_is_negative() {
        let reach = |value, neutral, bounds| amounts("x", OneOrMany::One(value), neutral, bounds);
        assert_eq!(reach(1.5, 1.0, FACTORS), Ok(Some([0.0, 2.5])));
        assert_eq!(reach(0.25, 0.0, TURNS), Ok(Some([-0.25, 0.25])));
        assert_eq!(reach(0.0, 0.0, TURNS), Ok(None));
        assert!(reach(0.6, 0.0, TURNS).is_err());
    }
}
