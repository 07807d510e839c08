//! A conversion of uint8 as a table, so that an accelerator can run it and get the same bits.

use forebay_columns::{Dense, Values};
use forebay_plan::{DType, Shape};

use super::{Conversion, planar_axis};

/// The closing stages of one field, for whoever has the accelerator to carry out.
#[derive(Clone, Debug)]
pub struct Lookup {
    /// The field, which arrives as uint8.
    pub field: String,
    /// The result for each of the 256 values, in each channel: `[256, channels]`. If there is one
    /// column, it serves all channels.
    pub table: Dense,
    /// Whether the channels arrive in front of the height and width, rather than last.
    pub is_planar: bool,
    /// Whether they then have to be moved there. An image of two dimensions gains a third.
    pub moves_channels: bool,
}

impl Conversion {
    /// The conversion as a table, unless it draws or its input is not uint8. The table is made by
    /// the conversion itself.
    pub fn as_lookup(&self) -> Option<Lookup> {
        let input = self.input().filter(|input| input.dtype == DType::U8)?;
        let Shape::Array(dims) = &input.shape else { return None };
        if dims.is_empty() || self.draw_keys().next().is_some() {
            return None;
        }
        let channels = self.numbers().map(|step| step.affine.channels()).max()?;
        let mut shape = vec![1; 1 + dims.len()];
        shape[0] = 256;
        shape[if input.planar { 1 + planar_axis(dims.len()) } else { dims.len() }] = channels;
        let mut ramp = Dense::stale(DType::U8, shape);
        for (value, row) in (0..=u8::MAX).zip(ramp.data.chunks_exact_mut(channels)) {
            row.fill(value);
        }
        let mut table = match self.column(ramp.into(), &[]).ok()?.values {
            Values::Dense(dense) => dense,
            Values::Arrays(arrays) => arrays.stack().ok()?,
            Values::Strings(_) | Values::Ragged(_) => return None,
        };
        table.shape = vec![256, channels];
        let (is_planar, moves_channels) = (input.planar, self.transposer().is_some());
        Some(Lookup { field: self.field.to_string(), table, is_planar, moves_channels })
    }
}
