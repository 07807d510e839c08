//! Tells resizing from decoding, which take turns a row at a time.

use std::time::{Duration, Instant};

use crate::ImageError;
use crate::geometry::{Filter, Rect};
use crate::pass::Pass;
use crate::sink::Sink;

/// The time of some passes, and of the resizes in them.
#[derive(Default)]
pub(crate) struct Timing {
    total: Duration,
    resizes: Vec<Duration>,
}

impl Timing {
    /// Times `feed` as it fills the sink of `pass`.
    pub fn pass(
        &mut self,
        pass: &Pass,
        sink: &mut dyn Sink,
        feed: impl FnOnce(&mut dyn Sink) -> Result<(), ImageError>,
    ) -> Result<(), ImageError> {
        let (start, mut timed) = (Instant::now(), Timed { sink, time: Duration::ZERO });
        let result = feed(&mut timed);
        self.total += start.elapsed();
        // A draft that fails is followed by the same resize at full scale.
        result?;
        match (pass, self.resizes.last_mut()) {
            (Pass::Copy { .. }, _) => {}
            // A mask follows its image.
            (Pass::Resize { filter: Filter::Nearest, .. }, Some(last)) => *last += timed.time,
            (Pass::Resize { .. }, _) => self.resizes.push(timed.time),
        }
        Ok(())
    }

    pub fn shares(self) -> Vec<f64> {
        let total = self.total.max(Duration::from_nanos(1));
        self.resizes.iter().map(|time| time.div_duration_f64(total)).collect()
    }
}

struct Timed<'a> {
    sink: &'a mut dyn Sink,
    time: Duration,
}

impl Sink for Timed<'_> {
    fn region(&self) -> Rect {
        self.sink.region()
    }

    fn skips_fourth_byte(&self) -> bool {
        self.sink.skips_fourth_byte()
    }

    fn push(&mut self, y: usize, row: &[u8], pixel_bytes: usize) {
        let start = Instant::now();
        self.sink.push(y, row, pixel_bytes);
        self.time += start.elapsed();
    }
}
