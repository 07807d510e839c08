//! Hands part of a resize to the JPEG decoder, which can make an image 2, 4 or 8 times smaller for
//! less than the whole one costs.
//!
//! The steps keep the coordinates of the full image. A crop then falls between the pixels of the
//! small one, and the resize reads it to the fraction, so that masks and boxes stay aligned.

use crate::Filter;
use crate::decode::Encoded;
use crate::pass::{Axis, Pass, View};

/// The smallest form of `image` that `pass` does not have to enlarge, and the pass for that form.
/// `None` if there is no smaller one, or the pass pads the image or must not blend its pixels.
pub(crate) fn reduce<'a>(image: &Encoded<'a>, pass: &Pass) -> Option<(Encoded<'a>, Pass)> {
    let Pass::Resize { filter, rows, columns } = pass else { return None };
    let is_padded = |axis: &Axis| axis.before.shown.len() < axis.before.len;
    if *filter == Filter::Nearest || is_padded(rows) || is_padded(columns) {
        return None;
    }
    let shrinkage = |axis: &Axis| axis.before.len / axis.resized;
    let most = shrinkage(rows).min(shrinkage(columns));
    let reduction = [8, 4, 2].into_iter().find(|&reduction| reduction <= most)?;
    let (small, overhang) = image.reduced(reduction)?;
    let pass = Pass::Resize {
        filter: *filter,
        rows: reduce_axis(rows, reduction, overhang.height),
        columns: reduce_axis(columns, reduction, overhang.width),
    };
    Some((small, pass))
}

/// The small image starts `overhang` full-size pixels before the full one.
fn reduce_axis(axis: &Axis, reduction: usize, overhang: usize) -> Axis {
    let Axis { before, resized, after, .. } = axis;
    let (start, end) = (before.source.start + overhang, before.source.end + overhang);
    let source = start / reduction..end.div_ceil(reduction);
    let inset = if before.reversed { source.end * reduction - end } else { start % reduction };
    let len = source.len();
    Axis {
        before: View { len, shown: 0..len, source, reversed: before.reversed },
        span: inset as f64 / reduction as f64..(inset + before.len) as f64 / reduction as f64,
        resized: *resized,
        after: after.clone(),
    }
}
