//! Boxes, and how they follow the pixels.

use std::ops::Range;

use forebay_columns::{Column, Dense, RowError, Values};
use forebay_image::{Affine, Size, Step};
use forebay_plan::{DType, Result, Shape, stages::BoxFormat};

use crate::{
    context::fault,
    convert::number,
    flat, rows,
    scope::{Scope, Type},
};

const SHAPES: &str = "boxes are [count, 4], or a list of four numbers for each";

/// The type of a field that must hold boxes.
pub(crate) fn box_type(scope: &Scope, name: &str) -> Result<Option<Type>> {
    if let Some(known) = scope.get(name)?.filter(|known| known.dtype == DType::Str) {
        let cause = "as lists are if some differ in length; to find those records in JSON Lines, \
                     give the field a dtype in columns=";
        return Err(known.refuse(name, cause));
    }
    let Some(known) = scope.numbers(name)? else { return Ok(None) };
    let fits = match &known.shape {
        Shape::Ragged(item) => matches!(item[..], [] | [4]),
        Shape::Array(dims) => match dims[..] {
            [count] => count.is_none_or(|count| count.is_multiple_of(4)),
            [_, numbers] => numbers.is_none_or(|numbers| numbers == 4),
            _ => false,
        },
        Shape::Unknown => true,
    };
    if fits { Ok(Some(known)) } else { Err(known.refuse(name, &format!("but {SHAPES}"))) }
}

/// The dtype of boxes that have been moved, which seldom leaves whole numbers.
pub(super) fn moved_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// The boxes of all rows of a column.
pub(crate) struct Boxes {
    column: Column,
    boxes: Vec<[f64; 4]>,
    /// Each row's first box, then the number of all.
    starts: Vec<usize>,
}

impl Boxes {
    pub fn read(column: Column, field: &str) -> Result<Self, RowError> {
        let is_list = matches!(column.values, Values::Ragged(_));
        let null = if is_list { rows::first_null_item(&column) } else { rows::first_null(&column) };
        if let Some(row) = null.filter(|_| !column.dtype().is_float()) {
            return Err(rows::missing(row, field));
        }
        let mut starts = vec![0];
        for row in 0..column.rows() {
            let count = match flat::shape(&column, row)[..] {
                [count, 4] => count,
                [numbers] if numbers.is_multiple_of(4) => numbers / 4,
                [0, ..] => 0,
                ref shape => {
                    return Err(fault(row, field, format!("its shape is {shape:?}, but {SHAPES}")));
                }
            };
            starts.push(starts[row] + count);
        }
        let mut boxes = vec![[0.0; 4]; starts[column.rows()]];
        number::load_floats(&flat::bytes(&column), column.dtype(), boxes.as_flattened_mut());
        Ok(Self { column, boxes, starts })
    }

    /// The indices of a row's boxes.
    pub fn of_row(&self, row: usize) -> Range<usize> {
        self.starts[row]..self.starts[row + 1]
    }

    /// The boxes, and the column that they were read from.
    pub fn into_parts(self) -> (Vec<[f64; 4]>, Column) {
        (self.boxes, self.column)
    }

    /// Changes the edges of a row's boxes. They are rounded at once, so that it makes no difference
    /// whether the next stage is fused with this one.
    pub(super) fn change(
        &mut self,
        row: usize,
        format: BoxFormat,
        change: impl Fn([f64; 4]) -> [f64; 4],
    ) {
        let (is_double, range) = (self.column.dtype() == DType::F64, self.of_row(row));
        let round = |value: f64| if is_double { value } else { f64::from(value as f32) };
        // NaN stands for a missing box.
        for own in self.boxes[range].iter_mut().filter(|own| !own.iter().any(|x| x.is_nan())) {
            *own = format.box_of(change(format.to_edges(*own))).map(round);
        }
    }

    pub(super) fn finish(self) -> Column {
        let dtype = moved_dtype(self.column.dtype());
        let mut values = Dense::stale(dtype, vec![4 * self.boxes.len()]);
        number::store_floats(self.boxes.as_flattened(), dtype, &mut values.data)
            .expect("any number goes into floats");
        flat::shaped_like(&self.column, values)
    }
}

/// A box's edges after steps on an image of `size`. As in torchvision, a crop clamps them.
pub(super) fn after_steps(mut edges: [f64; 4], mut size: Size, steps: &[Step]) -> [f64; 4] {
    for &step in steps {
        let ([left, top, right, bottom], width) = (edges, size.width as f64);
        edges = match step {
            Step::Crop { top: y, left: x, size } => {
                let (x, y) = (x as f64, y as f64);
                clamp([left - x, top - y, right - x, bottom - y], size)
            }
            Step::Resize(new, _) => {
                let (x, y) = (new.width as f64 / width, new.height as f64 / size.height as f64);
                [left * x, top * y, right * x, bottom * y]
            }
            Step::Flip => [width - right, top, width - left, bottom],
        };
        size = size.after(&[step]);
    }
    edges
}

/// The edges of the smallest box around a box's moved corners, within the image.
pub(super) fn after_warp(
    [left, top, right, bottom]: [f64; 4],
    size: Size,
    map: Affine,
) -> [f64; 4] {
    let corners = [[left, top], [right, top], [left, bottom], [right, bottom]];
    let corners = corners.map(|corner| map.moved(corner));
    let least = |axis: usize| corners.iter().fold(f64::INFINITY, |least, at| least.min(at[axis]));
    let most = |axis: usize| corners.iter().fold(f64::NEG_INFINITY, |most, at| most.max(at[axis]));
    clamp([least(0), least(1), most(0), most(1)], size)
}

fn clamp([left, top, right, bottom]: [f64; 4], size: Size) -> [f64; 4] {
    let x = |x: f64| x.clamp(0.0, size.width as f64);
    let y = |y: f64| y.clamp(0.0, size.height as f64);
    [x(left), y(top), x(right), y(bottom)]
}
