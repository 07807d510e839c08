//! Pillow's filter weights, with the crops and flips of a pass folded in.

use std::f64::consts::PI;
use std::ops::Range;

use crate::Filter;
use crate::pass::Axis;
use crate::scratch::trim;

/// Weights are fixed-point numbers with this many fractional bits, as in Pillow.
pub(super) const PRECISION: u32 = 22;
/// Added to a weighted sum so that the shift rounds.
pub(super) const HALF: i32 = 1 << (PRECISION - 1);

/// The pixel value of a weighted sum. Negative weights can take it out of range.
#[inline(always)]
pub(super) fn to_byte(sum: i32) -> u8 {
    (sum >> PRECISION).clamp(0, 255) as u8
}

/// The source positions that make one output position.
#[derive(Clone, Copy)]
pub(super) struct Window {
    /// Counted from the start of [`Weights::source`].
    pub start: usize,
    pub len: usize,
}

/// The filter along one axis.
#[derive(Default)]
pub(super) struct Weights {
    /// The source positions needed.
    pub source: Range<usize>,
    /// The output positions that are not padding.
    pub target: Range<usize>,
    /// One for each position in `target`.
    pub windows: Vec<Window>,
    /// The length of the longest window.
    pub taps: usize,
    /// The weights of each window, filled up with zeros to `stride`.
    values: Vec<i32>,
    stride: usize,
    /// Whether some weights may be negative.
    pub overshoots: bool,
    /// One window's weights, before they are scaled to add up to 1.
    unscaled: Vec<f64>,
}

/// How many pixels the filter reaches each way when it does not shrink.
fn radius(filter: Filter) -> usize {
    match filter {
        Filter::Nearest | Filter::Bilinear => 1,
        Filter::Bicubic => 2,
        Filter::Lanczos => 3,
    }
}

fn triangle(x: f64) -> f64 {
    (1.0 - x.abs()).max(0.0)
}

fn cubic(x: f64) -> f64 {
    match x.abs() {
        x if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x if x < 2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
        _ => 0.0,
    }
}

fn lanczos(x: f64) -> f64 {
    // The system's sine may differ between CPUs in the last bit; libm's does not.
    let sinc = |x: f64| if x == 0.0 { 1.0 } else { libm::sin(x * PI) / (x * PI) };
    if (-3.0..3.0).contains(&x) { sinc(x) * sinc(x / 3.0) } else { 0.0 }
}

/// No window along `axis` is longer than this.
pub(super) fn most_taps(filter: Filter, axis: &Axis) -> usize {
    (2 * radius(filter) * axis.before.len.div_ceil(axis.resized) + 1).min(axis.before.len)
}

impl Weights {
    pub fn plan(&mut self, filter: Filter, axis: &Axis) {
        self.overshoots = radius(filter) > 1;
        match filter {
            Filter::Nearest | Filter::Bilinear => self.plan_with(filter, axis, triangle),
            Filter::Bicubic => self.plan_with(filter, axis, cubic),
            Filter::Lanczos => self.plan_with(filter, axis, lanczos),
        }
    }

    /// The order of the floating-point operations is Pillow's, and so are the results, to the last
    /// bit.
    fn plan_with(&mut self, filter: Filter, axis: &Axis, curve: impl Fn(f64) -> f64) {
        let Axis { before, span, after, .. } = axis;
        let scale = (span.end - span.start) / axis.resized as f64;
        let support = radius(filter) as f64 * scale.max(1.0);
        let inverse_scale = 1.0 / scale.max(1.0);

        self.stride = most_taps(filter, axis);
        self.values.clear();
        self.values.resize(after.shown.len() * self.stride, 0);
        self.windows.clear();
        self.taps = 0;
        let (mut lowest, mut highest, mut end) = (usize::MAX, 0, 0);
        for position in after.shown.clone() {
            // Positions fit in 32 bits, which convert to and from floats faster.
            let center = span.start + (f64::from(after.source_of(position) as i32) + 0.5) * scale;
            let weight = |x: usize| curve((f64::from(x as i32) - center + 0.5) * inverse_scale);
            let first = ((center - support + 0.5) as i32).max(0) as usize;
            let last = ((center + support + 0.5) as i32 as usize).min(before.len);
            self.unscaled.clear();
            self.unscaled.extend((first..last).map(weight));
            let total = self.unscaled.iter().fold(0.0, |total, weight| total + weight);

            // Padding counts towards the total, but its pixels are zero and need no weight.
            let shown = first.max(before.shown.start)..last.min(before.shown.end);
            if shown.is_empty() {
                continue;
            }
            let values = &mut self.values[self.windows.len() * self.stride..][..shown.len()];
            for (value, weight) in values.iter_mut().zip(&self.unscaled[shown.start - first..]) {
                let scaled = weight / total * f64::from(1 << PRECISION);
                *value = (0.5_f64.copysign(scaled) + scaled) as i32;
            }
            if before.reversed {
                values.reverse();
            }
            let source = before.sources(shown);
            self.windows.push(Window { start: source.start, len: source.len() });
            self.taps = self.taps.max(source.len());
            lowest = lowest.min(source.start);
            highest = highest.max(source.end);
            end = position + 1;
        }
        for window in &mut self.windows {
            window.start -= lowest;
        }
        self.source = lowest.min(highest)..highest;
        self.target = end - self.windows.len()..end;
    }

    /// The greatest magnitude of any weight.
    #[cfg(target_arch = "x86_64")]
    pub fn largest(&self) -> i32 {
        self.values.iter().map(|weight| weight.abs()).max().unwrap_or(0)
    }

    /// The weights of window `index`.
    #[inline]
    pub fn of(&self, index: usize) -> &[i32] {
        &self.values[index * self.stride..][..self.windows[index].len]
    }

    pub fn trim(&mut self) {
        trim(&mut self.windows);
        trim(&mut self.values);
        trim(&mut self.unscaled);
    }
}
