//! Takes each row through a conversion's passes while it is in the CPU's cache.

use forebay_columns::{Buffer, Column, Dense, RowError, Values};
use forebay_plan::DType;

use super::{Affine, Change, Convert, DrawKeys, Eraser, kernels, planar_axis, transpose_shape};
use crate::{
    context::{StageRef, fault},
    rows::{self, RowWriter, reuse},
};

/// One pass over a row. Erasing works in place, and the others write a new array.
pub(super) enum Pass<'a> {
    Copy,
    Planes,
    Numbers(Numbers<'a>),
    Erase { eraser: &'a Eraser, keys: &'a Column, planar: bool },
}

/// At least one pass, of which the first writes a new array.
pub(super) struct Passes<'a>(Vec<(StageRef, Pass<'a>)>);

impl<'a> Passes<'a> {
    pub fn new(mut passes: Vec<(StageRef, Pass<'a>)>) -> Self {
        if let (origin, Pass::Erase { .. }) = passes[0] {
            passes.insert(0, (origin, Pass::Copy));
        }
        Self(passes)
    }

    pub fn run(&self, column: &Column, field: &str) -> Result<Column, RowError> {
        let Self(passes) = self;
        let (first, transposes) = (passes[0].0, matches!(passes[0].1, Pass::Planes));
        let output = passes.iter().fold(column.dtype(), |dtype, (_, pass)| pass.output(dtype));
        let last_writer = passes.iter().rposition(|(_, pass)| !matches!(pass, Pass::Erase { .. }));
        if let (Values::Dense(dense), 0) = (&column.values, column.rows()) {
            let mut shape = dense.shape[1..].to_vec();
            if transposes {
                transpose_shape(&mut shape);
            }
            return Ok(Dense::stale(output, [vec![0], shape].concat()).into());
        }
        let mut writer = RowWriter::new(output, column.rows(), rows::is_uniform(column));
        let (mut shape, mut current, mut spare) =
            (Vec::new(), Buffer::default(), Buffer::default());
        for row in 0..column.rows() {
            let fail = |origin: StageRef, why: String| origin.annotate(fault(row, field, why));
            let (input, dims) =
                column.array(row).ok_or_else(|| fail(first, "it does not hold numbers".into()))?;
            dims.clone_into(&mut shape);
            if transposes && transpose_shape(&mut shape).is_none() {
                return Err(fail(first, format!("its shape {dims:?} is not that of an image")));
            }
            let out = writer.next(row, &shape).map_err(|why| fail(first, why))?;
            let mut dtype = column.dtype();
            for (index, (origin, pass)) in passes.iter().enumerate() {
                let in_output = Some(index) >= last_writer;
                let size = pass.output(dtype).size().unwrap_or(1);
                let data = if index == 0 { input } else { &current };
                let done = if let Pass::Erase { .. } = pass {
                    pass.apply(
                        row,
                        &shape,
                        (&[], dtype),
                        if in_output { out } else { &mut current },
                    )
                } else if in_output {
                    pass.apply(row, &shape, (data, dtype), out)
                } else {
                    let between = reuse(&mut spare, shape.iter().product::<usize>() * size);
                    let done = pass.apply(row, &shape, (data, dtype), between);
                    std::mem::swap(&mut current, &mut spare);
                    done
                };
                done.map_err(|why| fail(*origin, why))?;
                dtype = pass.output(dtype);
            }
        }
        Ok(writer.finish())
    }
}

impl Pass<'_> {
    fn output(&self, input: DType) -> DType {
        if let Self::Numbers(numbers) = self { numbers.dtype } else { input }
    }

    fn apply(
        &self,
        row: usize,
        shape: &[usize],
        (data, dtype): (&[u8], DType),
        out: &mut [u8],
    ) -> Result<(), String> {
        match self {
            Self::Copy => out.copy_from_slice(data),
            Self::Planes => {
                let (frame, size) = (&shape[planar_axis(shape.len())..], dtype.size().unwrap_or(1));
                let len = (frame.iter().product::<usize>() * size).max(1);
                for (data, out) in data.chunks(len).zip(out.chunks_mut(len)) {
                    kernels::to_planes(data, frame[0], size, out);
                }
            }
            Self::Numbers(numbers) => numbers.apply(shape, (data, dtype), out).map_err(|e| e.1)?,
            Self::Erase { eraser, keys, planar } => {
                eraser.erase(out, dtype, shape, *planar, DrawKeys::draws(keys, row))?;
            }
        }
        Ok(())
    }
}

/// A change of dtype or scale.
pub(super) struct Numbers<'a> {
    pub origin: StageRef,
    pub dtype: DType,
    pub affine: &'a Affine,
    pub planar: bool,
}

impl<'a> Numbers<'a> {
    /// `transposed` says that channels have been moved to the front beforehand.
    pub fn new(origin: StageRef, convert: &'a Convert, transposed: bool) -> Option<Self> {
        let Change::Numbers { dtype, affine, planar } = &convert.change else { return None };
        let planar = (*planar || transposed) && affine.channels() > 1;
        Some(Self { origin, dtype: *dtype, affine, planar })
    }

    /// Converts one array of this shape, or with interleaved channels any number of them.
    pub fn apply(
        &self,
        shape: &[usize],
        (data, from): (&[u8], DType),
        out: &mut [u8],
    ) -> Result<(), (usize, String)> {
        let (to, channels) = (self.dtype, self.affine.channels());
        if data.is_empty() {
            return Ok(());
        }
        let axis =
            if self.planar { planar_axis(shape.len()) } else { shape.len().saturating_sub(1) };
        if channels > 1 && shape.get(axis) != Some(&channels) {
            return Err((0, format!("its shape {shape:?} does not have {channels} channels")));
        }
        let planes = if self.planar { shape[..=axis].iter().product() } else { 1 };
        let slots = out.chunks_exact_mut(out.len() / planes);
        for (plane, (data, out)) in data.chunks_exact(data.len() / planes).zip(slots).enumerate() {
            (self.affine.apply(self.planar.then_some(plane % channels), (data, from), (out, to)))
                .map_err(|(at, value)| (at, format!("{value} does not fit {to}")))?;
        }
        Ok(())
    }
}
