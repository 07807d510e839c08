//! Random erasing.
//!
//! It usually follows `normalize`, so it has to be able to run on the trainer too. The worker draws
//! one key for each record, in a column that travels with the batch.

use forebay_columns::{Column, Dense, RowError, Table};
use forebay_plan::{DType, Draws};

use super::{number, planar_axis};
use crate::{
    context::{Context, Live, StageRef},
    image::round,
    op::TableOp,
    rows::repeat_into,
};

/// Adds the column of keys for a stage.
pub(crate) struct DrawKeys(pub StageRef);

impl DrawKeys {
    pub fn name(&self) -> String {
        format!("draws of stage {}", self.0.index + 1)
    }

    pub(super) fn draws(keys: &Column, row: usize) -> Draws {
        let key = keys.array(row).and_then(|(key, _)| key.first_chunk());
        Draws::new(u64::from_le_bytes(*key.expect("keys are uint64")))
    }
}

impl TableOp for DrawKeys {
    fn prune(&mut self, _: &mut Live) -> bool {
        true
    }

    fn touches(&self, _: &str) -> bool {
        false
    }

    fn describe(&self) -> String {
        self.name()
    }

    fn run(&self, table: &mut Table, context: &Context) -> Result<(), RowError> {
        let keys: Vec<_> =
            (0..table.rows).map(|row| context.draws(self.0.key, row).bits()).collect();
        table.set(self.name(), Dense::copy_of(&keys));
        Ok(())
    }
}

/// The arguments of `random_erasing`.
pub(crate) struct Eraser {
    pub p: f64,
    pub scale: [f64; 2],
    pub ratio: [f64; 2],
    /// The bytes of one value, or of one for each channel. `None` is normal noise.
    pub values: Option<Vec<Vec<u8>>>,
    /// Whether channels are the first dimension.
    pub planar: bool,
}

impl Eraser {
    /// The number of channels in images of these dimensions.
    pub fn channels(&self, dims: &[Option<usize>]) -> Option<usize> {
        let frames = planar_axis(dims.len());
        dims.get(frames + if self.planar { 0 } else { 2 }).copied().unwrap_or(Some(1))
    }

    /// Whether it has values for every image of these dimensions.
    pub fn fits(&self, dims: &[Option<usize>]) -> bool {
        let count = self.values.as_ref().map_or(1, Vec::len);
        count == 1 || self.channels(dims) == Some(count)
    }

    /// The top, left, height and width of the rectangle, unless ten in a row do not fit.
    fn rectangle(&self, height: usize, width: usize, draws: &mut Draws) -> Option<[usize; 4]> {
        (0..10).find_map(|_| {
            let area = (height * width) as f64 * draws.uniform(self.scale[0], self.scale[1]);
            let ratio = draws.log_uniform(self.ratio[0], self.ratio[1]);
            let (rows, columns) = (round((area * ratio).sqrt()), round((area / ratio).sqrt()));
            (rows < height && columns < width).then(|| {
                let top = draws.below((height - rows + 1) as u64) as usize;
                [top, draws.below((width - columns + 1) as u64) as usize, rows, columns]
            })
        })
    }

    pub(super) fn erase(
        &self,
        image: &mut [u8],
        dtype: DType,
        shape: &[usize],
        planar: bool,
        mut draws: Draws,
    ) -> Result<(), String> {
        let (height, width, channels) = match *shape {
            [height, width] => (height, width, 1),
            [channels, height, width] if planar => (height, width, channels),
            [height, width, channels] => (height, width, channels),
            [_, ref frame @ ..] if frame.len() == 3 => {
                // All frames of a clip get the same draws.
                let len = frame.iter().product::<usize>() * dtype.size().unwrap_or(1);
                let mut frames = image.chunks_mut(len.max(1));
                return frames
                    .try_for_each(|own| self.erase(own, dtype, frame, planar, draws.clone()));
            }
            _ => return Err(format!("its shape {shape:?} is not that of an image")),
        };
        let values = self.values.as_deref().unwrap_or_default();
        if values.len() > 1 && values.len() != channels {
            return Err(format!("it has {channels} channels, but value has {}", values.len()));
        }
        let chosen = draws.chance(self.p) && !image.is_empty();
        let rectangle = chosen.then(|| self.rectangle(height, width, &mut draws)).flatten();
        let Some([top, left, rows, columns]) = rectangle else { return Ok(()) };

        let (size, planes) = (dtype.size().unwrap_or(1), if planar { channels } else { 1 });
        let (pixel, one_pixel) = (size * channels / planes, values.concat());
        // Noise is drawn pixel by pixel in either layout, so that the planner may move channels.
        let (mut noise, mut picked) = (Vec::new(), Vec::new());
        for y in top..top + rows {
            if self.values.is_none() {
                noise.resize((columns * channels).next_multiple_of(2), 0.0);
                noise.as_chunks_mut().0.fill_with(|| draws.normal_pair());
            }
            for plane in 0..planes {
                let line =
                    &mut image[((plane * height + y) * width + left) * pixel..][..columns * pixel];
                match values {
                    [] => {
                        picked.clear();
                        picked.extend(noise.iter().skip(plane).step_by(planes));
                        number::store_floats(&picked, dtype, line).expect("noise goes into floats");
                    }
                    _ if planar => repeat_into(line, &values[plane % values.len()]),
                    _ => repeat_into(line, &one_pixel),
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rectangles_are_spread_as_torchvisions_are() {
        let eraser =
            Eraser { p: 1.0, scale: [0.02, 0.33], ratio: [0.3, 3.3], values: None, planar: false };
        let mut draws = Draws::new(1);
        let draw = || eraser.rectangle(40, 90, &mut draws).unwrap();
        crate::tests::assert_spread(draw, [9.05, 31.57, 21.9, 26.66], [7.27, 19.92, 8.25, 12.37]);
    }
}
