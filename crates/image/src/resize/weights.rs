//! Pillow's bilinear filter weights, with the crops and flips of a pass folded in.

use std::ops::Range;

use crate::pass::Axis;
use crate::scratch::trim;

/// Weights are fixed-point numbers with this many fractional bits, as in Pillow.
pub(super) const PRECISION: u32 = 22;
/// Added to a weighted sum so that the shift rounds.
pub(super) const HALF: u32 = 1 << (PRECISION - 1);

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
    values: Vec<u32>,
    stride: usize,
}

/// No window along `axis` is longer than this.
pub(super) fn most_taps(axis: &Axis) -> usize {
    (2 * axis.before.len.div_ceil(axis.resized) + 1).min(axis.before.len)
}

impl Weights {
    /// The order of the floating-point operations is Pillow's, and so are the results, to the last
    /// bit.
    pub fn plan(&mut self, axis: &Axis) {
        let Axis { before, after, .. } = axis;
        let scale = before.len as f64 / axis.resized as f64;
        let support = scale.max(1.0);
        let inverse_support = 1.0 / support;

        self.stride = most_taps(axis);
        self.values.clear();
        self.values.resize(after.shown.len() * self.stride, 0);
        self.windows.clear();
        self.taps = 0;
        let (mut lowest, mut highest, mut end) = (usize::MAX, 0, 0);
        for position in after.shown.clone() {
            // Positions fit in 32 bits, which convert to and from floats faster.
            let center = (f64::from(after.source_of(position) as i32) + 0.5) * scale;
            let weight = |x: usize| {
                (1.0 - ((f64::from(x as i32) - center + 0.5) * inverse_support).abs()).max(0.0)
            };
            let first = ((center - support + 0.5) as i32).max(0) as usize;
            let last = ((center + support + 0.5) as i32 as usize).min(before.len);
            let total = (first..last).fold(0.0, |total, x| total + weight(x));

            // Padding counts towards the total, but its pixels are zero and need no weight.
            let shown = first.max(before.shown.start)..last.min(before.shown.end);
            if shown.is_empty() {
                continue;
            }
            let values = &mut self.values[self.windows.len() * self.stride..][..shown.len()];
            for (value, x) in values.iter_mut().zip(shown.clone()) {
                *value = (0.5 + weight(x) / total * f64::from(1 << PRECISION)) as u32;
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

    /// The weights of window `index`.
    #[inline]
    pub fn of(&self, index: usize) -> &[u32] {
        &self.values[index * self.stride..][..self.windows[index].len]
    }

    pub fn trim(&mut self) {
        trim(&mut self.windows);
        trim(&mut self.values);
    }
}
