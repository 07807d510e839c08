//! The nearest-neighbour pass.

use std::ops::Range;

use crate::Size;
use crate::geometry::Rect;
use crate::pass::Axis;
use crate::scratch::trim;
use crate::sink::{Sink, Target};

/// Which source position each output position shows, along one axis.
#[derive(Default)]
struct Picks {
    /// The source position of every resized position.
    resized: Vec<u32>,
    /// For each output position that is not padding, counted from the start of the source range.
    picks: Vec<u32>,
}

impl Picks {
    /// Returns the source positions needed and the output positions that are not padding.
    fn plan(&mut self, axis: &Axis) -> (Range<usize>, Range<usize>) {
        // Pillow adds up the step rather than multiplying, which decides positions that fall on an
        // edge.
        let step = axis.before.len as f64 / axis.resized as f64;
        let centers = std::iter::successors(Some(step * 0.5), |center| Some(center + step));
        self.resized.clear();
        self.resized.extend(centers.take(axis.after.source.end).map(|center| center as u32));

        self.picks.clear();
        let mut end = 0;
        for position in axis.after.shown.clone() {
            let pick =
                (self.resized[axis.after.source_of(position)] as usize).min(axis.before.len - 1);
            if axis.before.shown.contains(&pick) {
                self.picks.push(axis.before.source_of(pick) as u32);
                end = position + 1;
            }
        }
        let (Some(&first), Some(&last)) = (self.picks.first(), self.picks.last()) else {
            return (0..0, 0..0);
        };
        let start = first.min(last);
        for pick in &mut self.picks {
            *pick -= start;
        }
        (start as usize..first.max(last) as usize + 1, end - self.picks.len()..end)
    }
}

/// The scratch of the nearest-neighbour pass.
#[derive(Default)]
pub(crate) struct Nearest {
    rows: Picks,
    columns: Picks,
}

impl Nearest {
    pub fn sink<'a>(
        &'a mut self,
        rows: &Axis,
        columns: &Axis,
        channels: usize,
        out: &'a mut [u8],
    ) -> impl Sink + 'a {
        let size = Size { height: rows.after.len, width: columns.after.len };
        let (rows, columns) = (self.rows.plan(rows), self.columns.plan(columns));
        NearestSink {
            rows: &self.rows.picks,
            columns: &self.columns.picks,
            region: Rect { rows: rows.0, columns: columns.0 },
            target: Target::new(out, size, channels, Rect { rows: rows.1, columns: columns.1 }),
            next: 0,
        }
    }

    pub fn trim(&mut self) {
        for axis in [&mut self.rows, &mut self.columns] {
            trim(&mut axis.resized);
            trim(&mut axis.picks);
        }
    }
}

struct NearestSink<'a> {
    rows: &'a [u32],
    columns: &'a [u32],
    region: Rect,
    target: Target<'a>,
    /// The next row of the target to write.
    next: usize,
}

impl Sink for NearestSink<'_> {
    fn region(&self) -> Rect {
        self.region.clone()
    }

    fn push(&mut self, y: usize, row: &[u8], channels: usize) {
        if y == 0 {
            self.next = 0;
        }
        while self.rows.get(self.next) == Some(&(y as u32)) {
            let out = self.target.row(self.next);
            match channels {
                1 => gather(row, self.columns, out, 1),
                2 => gather(row, self.columns, out, 2),
                3 => gather(row, self.columns, out, 3),
                4 => gather(row, self.columns, out, 4),
                8 => gather(row, self.columns, out, 8),
                _ => gather(row, self.columns, out, channels),
            }
            self.next += 1;
        }
    }
}

#[inline(always)]
fn gather(row: &[u8], picks: &[u32], out: &mut [u8], channels: usize) {
    for (pixel, &pick) in out.chunks_exact_mut(channels).zip(picks) {
        pixel.copy_from_slice(&row[pick as usize * channels..][..channels]);
    }
}
