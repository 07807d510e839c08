//! Gives a packed field its own type and shape again.

use forebay_columns::{Arrays, Column, Shapes, Values as ColumnValues, Views};
use forebay_plan::{DType, Field, Shape};

use super::ledger::shape_feature;
use crate::{
    builder::{Builder, Scalars},
    example::{Example, Values},
    number::Number,
};

/// One field of some records.
pub(super) struct Restored<'a> {
    field: &'a Field,
    builder: Builder,
    /// For arrays whose dimensions may differ: the feature that has them, and each row's. The
    /// builder then collects each row's numbers as a list.
    shapes: Option<(String, Vec<Vec<usize>>)>,
}

impl<'a> Restored<'a> {
    pub fn new(field: &'a Field, rows: usize) -> Self {
        let feature = shape_feature(field).filter(|_| !matches!(field.shape, Shape::Ragged(_)));
        let feature = feature.filter(|_| field.dtype.size().is_some());
        let builder = match feature {
            Some(_) => Builder::new(&Field::new("", field.dtype, Shape::Ragged(Vec::new())), rows),
            None => Builder::new(field, rows),
        };
        Self { field, builder, shapes: feature.map(|feature| (feature, Vec::new())) }
    }

    /// Adds a record's value. One that does not fit the field is an error, and counts as missing.
    pub fn push(&mut self, example: &Example) -> Result<(), String> {
        let (row, values) = (self.builder.rows(), example.get(&self.field.name));
        if values.is_some_and(|values| self.push_values(values, example).is_some()) {
            return Ok(());
        }
        self.builder.truncate(row);
        self.builder.push_missing();
        if let Some((_, shapes)) = &mut self.shapes {
            let rank = if let Shape::Array(dims) = &self.field.shape { dims.len() } else { 1 };
            shapes.push(vec![0; rank]);
        }
        values.map_or(Ok(()), |_| {
            Err(format!("it does not hold the ledger's {}; pack again", self.field))
        })
    }

    fn push_values(&mut self, values: &Values, example: &Example) -> Option<()> {
        let before = self.builder.values.len();
        push_list(&mut self.builder.values, values)?;
        let (count, item) =
            (self.builder.values.len() - before, self.builder.dims.iter().product());
        if let Some((feature, shapes)) = &mut self.shapes {
            let Values::Int64(dims) = example.get(feature)? else { return None };
            let dims: Vec<usize> =
                dims.value.iter().map(|&dim| dim.try_into().ok()).collect::<Option<_>>()?;
            let size = dims.iter().try_fold(1_usize, |size, &dim| size.checked_mul(dim))?;
            (size == count && fits(&dims, &self.field.shape)).then(|| shapes.push(dims))?;
        } else if count != item && !(self.builder.is_ragged() && count.is_multiple_of(item)) {
            return None;
        }
        self.builder.end_row();
        Some(())
    }

    pub fn finish(self) -> Column {
        let column = self.builder.finish();
        let Some((_, shapes)) = self.shapes else { return column };
        let ColumnValues::Ragged(lists) = column.values else {
            unreachable!("rows were built as lists")
        };
        let ColumnValues::Dense(numbers) = lists.items.values else {
            unreachable!("only numbers have shapes")
        };
        let (dtype, size) = (numbers.dtype, numbers.row_bytes());
        let lens = lists.offsets.windows(2).map(|bounds| (bounds[1] - bounds[0]) as usize * size);
        let views = Views::packed(numbers.data.freeze(), lens);
        Column {
            nulls: column.nulls,
            ..Arrays { dtype, shapes: Shapes::Each(shapes), views }.into()
        }
    }
}

fn fits(dims: &[usize], shape: &Shape) -> bool {
    let Shape::Array(known) = shape else { return true };
    known.len() == dims.len()
        && known.iter().zip(dims).all(|(known, dim)| known.is_none_or(|own| own == *dim))
}

fn push_list(scalars: &mut Scalars, values: &Values) -> Option<()> {
    match (values, scalars.dtype) {
        (Values::Bytes(list), DType::Bytes | DType::Str) => {
            for value in &list.value {
                (scalars.dtype == DType::Bytes || str::from_utf8(value).is_ok()).then_some(())?;
                scalars.push_bytes(value);
            }
            Some(())
        }
        (Values::Bytes(list), _) => list.value.iter().try_for_each(|raw| scalars.push_raw(raw)),
        (Values::Float(list), _) => list
            .value
            .iter()
            .try_for_each(|&value| scalars.push_number(Number::Float(value.into()))),
        (Values::Int64(list), _) => {
            list.value.iter().try_for_each(|&value| scalars.push_number(Number::Int(value.into())))
        }
    }
}
