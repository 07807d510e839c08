//! Turns the hue through Pillow's 8-bit HSV. Its mix of single and double precision decides some
//! roundings, so the same mix is used here. There are no branches or float-to-integer casts, which
//! would keep the loops from vectorising.

use super::byte;
use crate::simd::vectorized;

/// Pixels converted at a time. Short loops over planes vectorise better than one long one over
/// pixels.
const BLOCK: usize = 64;

pub(super) fn turn(rgb: &mut [u8], turn: f32) {
    let shift = f32::from((f64::from(turn) * 255.0) as i32 as u8);
    vectorized(
        #[inline(always)]
        move || {
            let [mut xs, mut ys, mut zs] = [[0.0; BLOCK]; 3];
            for pixels in rgb.as_chunks_mut::<3>().0.chunks_mut(BLOCK) {
                for (((pixel, x), y), z) in pixels.iter().zip(&mut xs).zip(&mut ys).zip(&mut zs) {
                    [*x, *y, *z] = [pixel[0].into(), pixel[1].into(), pixel[2].into()];
                }
                for ((x, y), z) in xs.iter_mut().zip(&mut ys).zip(&mut zs) {
                    [*x, *y, *z] = to_hsv(*x, *y, *z);
                }
                for ((x, y), z) in xs.iter_mut().zip(&mut ys).zip(&mut zs) {
                    let hue = *x + shift;
                    [*x, *y, *z] = to_rgb(select(hue < 256.0, hue, hue - 256.0), *y, *z);
                }
                for (((pixel, x), y), z) in pixels.iter_mut().zip(&xs).zip(&ys).zip(&zs) {
                    *pixel = [byte(*x), byte(*y), byte(*z)];
                }
            }
        },
    );
}

#[inline(always)]
fn select(condition: bool, yes: f32, no: f32) -> f32 {
    if condition { yes } else { no }
}

/// All values are whole numbers from 0 to 255.
#[inline(always)]
fn to_hsv(r: f32, g: f32, b: f32) -> [f32; 3] {
    let max = |a: f32, b: f32| select(a > b, a, b);
    let min = |a: f32, b: f32| select(a < b, a, b);
    let value = max(r, max(g, b));
    let chroma = value - min(r, min(g, b));
    let by_highest = |red, green, blue| select(r == value, red, select(g == value, green, blue));
    // A grey divides zero by one, and so gets no hue and no saturation.
    let shortfall = |channel: f32| f64::from((value - channel) / max(chroma, 1.0));
    let sixths = f64::from(by_highest(0.0, 2.0, 4.0)) + shortfall(by_highest(b, r, g))
        - shortfall(by_highest(g, b, r));
    let turns = f64::from(sixths as f32) / 6.0 + 1.0;
    let scaled = |fraction: f32| (f64::from(fraction) * 255.0).floor() as f32;
    [scaled((turns - turns.floor()) as f32), scaled(chroma / max(value, 1.0)), value]
}

/// All values are whole numbers from 0 to 255.
#[inline(always)]
fn to_rgb(hue: f32, saturation: f32, value: f32) -> [f32; 3] {
    let sector = (hue * 6.0 / 255.0).floor();
    let (within, saturation) = ((hue * 6.0 - sector * 255.0) / 255.0, saturation / 255.0);
    let dimmed = |by: f64| (f64::from(value) * (1.0 - by) + 0.5).floor() as f32;
    let low = dimmed(saturation.into());
    let falling = dimmed((saturation * within).into());
    let rising = dimmed(f64::from(saturation) * (1.0 - f64::from(within)));
    // Each channel takes the same course round the circle, two sectors behind the one before.
    let channel = |lead: f32| {
        let sector = select(sector + lead < 6.0, sector + lead, sector + lead - 6.0);
        select(
            sector == 1.0,
            falling,
            select(sector == 4.0, rising, select((sector - 2.5).abs() < 1.0, low, value)),
        )
    };
    [channel(0.0), channel(4.0), channel(2.0)]
}
