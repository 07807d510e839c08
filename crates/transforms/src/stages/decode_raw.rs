//! `decode_raw`: reads bytes as a little-endian array, without a copy.

use forebay_columns::{Arrays, RowError, Shapes, Table, Views};
use forebay_plan::{DType, Result, Shape, stages};

use crate::{
    args::ensure,
    context::{Context, Live, fault, take_column},
    op::{Op, TableOp},
    rows,
    scope::{Scope, Type},
};

/// NumPy allows 32 dimensions, and a batch adds one.
const MAX_RANK: usize = 31;

pub(super) fn plan(stage: stages::DecodeRaw, scope: &mut Scope) -> Result<Op> {
    let stages::DecodeRaw { field, dtype, shape } = stage;
    let shape = shape.0;
    ensure(dtype.size().is_some(), "dtype must be a type of number, such as uint8")?;
    ensure(shape.len() <= MAX_RANK, "shape may have up to 31 dimensions")?;
    ensure(
        shape.iter().all(|&dim| dim > 0 || dim == -1)
            && shape.iter().filter(|&&dim| dim == -1).count() <= 1,
        "each dimension of shape must be at least 1, except that one may be -1",
    )?;
    let dims: Vec<_> = shape.iter().map(|&dim| usize::try_from(dim).ok()).collect();
    let known: Vec<_> = dims.iter().flatten().copied().collect();
    let unit = rows::value_bytes(dtype, &known).map_err(forebay_plan::Error::pipeline)?;
    scope.bytes(&field)?;
    scope.set(&field, Some(Type::new(dtype, Shape::Array(dims.clone()))))?;
    Ok(Op::table(DecodeRaw { field, dtype, dims, unit }))
}

struct DecodeRaw {
    field: String,
    dtype: DType,
    dims: Vec<Option<usize>>,
    /// The bytes in an array whose open dimension, if it has one, is 1.
    unit: usize,
}

impl DecodeRaw {
    fn shape(&self, len: usize) -> Vec<usize> {
        self.dims.iter().map(|dim| dim.unwrap_or(len / self.unit)).collect()
    }

    fn type_name(&self) -> String {
        format!("{}{}", self.dtype, Shape::Array(self.dims.clone()))
    }
}

impl TableOp for DecodeRaw {
    fn prune(&mut self, live: &mut Live) -> bool {
        live.contains(&self.field)
    }

    fn touches(&self, field: &str) -> bool {
        self.field == field
    }

    fn describe(&self) -> String {
        format!("{} as {}", self.field, self.type_name())
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let mut views = rows::into_views(take_column(table, &self.field)?, &self.field)?;
        let (open, unit) = (self.dims.contains(&None), self.unit);
        let lens = views.views.iter().map(|view| view.len as usize);
        let wrong = |&(_, len): &(usize, usize)| if open { len % unit != 0 } else { len != unit };
        if let Some((row, len)) = lens.clone().enumerate().find(wrong) {
            let (name, some) = (self.type_name(), if open { "a multiple of " } else { "" });
            let problem = format!("it has {len} bytes, but {name} takes {some}{unit}");
            return Err(fault(row, &self.field, problem));
        }
        let first = lens.clone().next().unwrap_or(0);
        let shapes = if lens.clone().all(|len| len == first) {
            Shapes::Same(self.shape(first))
        } else {
            Shapes::Each(lens.map(|len| self.shape(len)).collect())
        };
        if self.dtype == DType::Bool {
            let flags: Vec<u8> = views.iter().flatten().map(|&byte| byte.min(1)).collect();
            views = Views::packed(flags.into(), views.iter().map(<[u8]>::len));
        }
        table.set(self.field.as_str(), Arrays { dtype: self.dtype, shapes, views });
        Ok(())
    }
}
