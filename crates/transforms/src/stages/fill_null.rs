//! `fill_null`: replaces missing values. NaN counts as missing, since a missing float is NaN.

use forebay_columns::{Column, RowError, Table, Values, View};
use forebay_plan::{DType, Result, stages};

use crate::{
    context::{Context, Live, fault},
    convert::number,
    literal,
    op::{Op, TableOp},
    program::list,
    rows::{self, RowWriter},
    scope::Scope,
};

pub(super) fn plan(stage: stages::FillNull, scope: &mut Scope) -> Result<Op> {
    let values = stage.values.0;
    for (name, value) in &values {
        if let Some(known) = scope.get(name)? {
            literal::encode(value, known.dtype)
                .map_err(|error| error.context(format_args!("field {name:?}")))?;
        }
    }
    Ok(Op::table(FillNull(values)))
}

struct FillNull(toml::Table);

impl TableOp for FillNull {
    fn prune(&mut self, live: &mut Live) -> bool {
        self.0.retain(|name, _| live.contains(name));
        !self.0.is_empty()
    }

    fn touches(&self, field: &str) -> bool {
        self.0.contains_key(field)
    }

    fn describe(&self) -> String {
        list(&self.0.keys().collect::<Vec<_>>())
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        for (name, column) in &mut table.columns {
            let Some(value) = self.0.get(&**name) else { continue };
            let value =
                literal::encode(value, column.dtype()).map_err(|why| fault(0, name, why))?;
            fill(column, value).map_err(|error| fault(error.row, name, error.message))?;
        }
        Ok(())
    }
}

fn fill(column: &mut Column, value: Vec<u8>) -> Result<(), RowError> {
    let (dtype, nulls) = (column.dtype(), column.nulls.take().unwrap_or_default());
    let missing = (0..nulls.len()).filter(|&row| nulls[row]);
    match &mut column.values {
        Values::Dense(dense) => {
            let len = dense.row_bytes();
            for row in missing {
                rows::repeat_into(&mut dense.data[row * len..][..len], &value);
            }
            replace_nans(&mut dense.data, dtype, &value);
        }
        Values::Arrays(_) if nulls.is_empty() && !dtype.is_float() => {}
        Values::Arrays(arrays) => {
            let (count, uniform) = (arrays.views.len(), arrays.common_shape().is_ok());
            let mut writer = RowWriter::new(dtype, count, uniform);
            for (row, data) in arrays.views.iter().enumerate() {
                let out = writer.next(row, arrays.shapes.get(row));
                let out = out.map_err(|why| RowError::new(row, why))?;
                if nulls.get(row) == Some(&true) {
                    rows::repeat_into(out, &value);
                } else {
                    out.copy_from_slice(data);
                    replace_nans(out, dtype, &value);
                }
            }
            *column = writer.finish();
        }
        Values::Strings(strings) => {
            let view = View::new(strings.views.buffers.len() as u32, 0..value.len());
            strings.views.buffers.push(value.into());
            for row in missing {
                strings.views.views[row] = view;
            }
        }
        // A missing list is empty already.
        Values::Ragged(ragged) => fill(&mut ragged.items, value)?,
    }
    Ok(())
}

fn replace_nans(data: &mut [u8], dtype: DType, value: &[u8]) {
    if !dtype.is_float() {
        return;
    }
    let mut floats = [0.0; 256];
    for block in data.chunks_mut(floats.len() * value.len()) {
        number::load_floats(block, dtype, &mut floats);
        for (slot, float) in block.chunks_exact_mut(value.len()).zip(&floats) {
            if float.is_nan() {
                slot.copy_from_slice(value);
            }
        }
    }
}
