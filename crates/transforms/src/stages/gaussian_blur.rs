//! `gaussian_blur`: blurs with a Gaussian of random width.

use forebay_image::{Adjustment, Size};
use forebay_plan::{Draws, Error, Result, stages};

use crate::{
    args::range,
    image::{Paint, plan_paint},
    op::Op,
    scope::Scope,
};

const MAX_KERNEL_SIZE: usize = 1023;
const SIGMAS: [f64; 2] = [0.001, 1000.0];

pub(super) fn plan(stage: stages::GaussianBlur, scope: &mut Scope) -> Result<Op> {
    let stages::GaussianBlur { field, kernel_size, sigma, p } = stage;
    let are_valid = kernel_size.0.iter().all(|&side| side % 2 == 1 && side <= MAX_KERNEL_SIZE);
    let kernel = match kernel_size.0[..] {
        [side] if are_valid => Size { height: side, width: side },
        [width, height] if are_valid => Size { height, width },
        _ => {
            return Err(Error::pipeline(format!(
                "kernel_size must be an odd number up to {MAX_KERNEL_SIZE}, or (width, height)"
            )));
        }
    };
    let sigma = match sigma.0[..] {
        [fixed] => range("sigma", &[fixed; 2], SIGMAS)?,
        ref ends => range("sigma", ends, SIGMAS)?,
    };
    plan_paint(scope, &field, p, GaussianBlur { kernel, sigma }).map(Op::Image)
}

struct GaussianBlur {
    kernel: Size,
    sigma: [f64; 2],
}

impl Paint for GaussianBlur {
    fn draw(&self, _: Size, draws: &mut Draws, adjustments: &mut Vec<Adjustment>) {
        let sigma = draws.uniform(self.sigma[0], self.sigma[1]) as f32;
        adjustments.push(Adjustment::Blur { kernel: self.kernel, sigma });
    }
}
