//! Making tables agree on their fields, so that they can be joined.

use forebay_plan::DType;

use crate::{Buffer, Column, Dense, Ragged, Table, Values};

/// Makes tables from a `map` agree where their records left it open: in the order of the fields,
/// and in the type of a column that holds only empty lists or missing values.
///
/// Any other difference stays, for joining the tables to report.
pub fn unify_fields(tables: &mut [Table]) {
    let Some(first) = tables.iter().find(|table| table.rows > 0) else { return };
    let names: Vec<_> = first.columns.iter().map(|(name, _)| name.clone()).collect();
    for table in tables.iter_mut() {
        if !table.columns.iter().map(|(name, _)| name).eq(&names) {
            table.columns.sort_by_cached_key(|(name, _)| names.iter().position(|n| n == name));
        }
    }
    for name in &names {
        unify_type(tables, name);
    }
}

/// Gives the blank columns of this name the type of the first that is not blank.
fn unify_type(tables: &mut [Table], name: &str) {
    let columns = || tables.iter().filter_map(|table| table.get(name));
    if !columns().any(is_blank) {
        return;
    }
    let Some(typed) = columns().find(|column| !is_blank(column)) else { return };
    let Ok(model) = Column::gather(&[typed], &[]) else { return };
    for (key, column) in tables.iter_mut().flat_map(|table| &mut table.columns) {
        if **key == *name && is_blank(column) {
            retype(column, &model);
        }
    }
}

/// Whether no value shows the column's type. Python sends a field that is always `None` as strings.
fn is_blank(column: &Column) -> bool {
    match &column.values {
        Values::Ragged(ragged) => ragged.items.rows() == 0,
        Values::Strings(_) => (0..column.rows()).all(|row| column.is_null(row)),
        Values::Dense(_) | Values::Arrays(_) => false,
    }
}

/// Gives a blank column the type of `model`, which has no rows.
fn retype(column: &mut Column, model: &Column) {
    let rows = column.rows();
    match (&mut column.values, &model.values) {
        (Values::Ragged(blank), Values::Ragged(model)) => blank.items.clone_from(&model.items),
        (Values::Strings(blank), Values::Strings(model)) => blank.dtype = model.dtype,
        (Values::Strings(_), Values::Dense(model)) => {
            let shape = [&[rows], &model.shape[1..]].concat();
            let data = Buffer::copy_of(&missing_number(model.dtype).repeat(shape.iter().product()));
            column.values = Values::Dense(Dense { dtype: model.dtype, shape, data });
        }
        (Values::Strings(_), Values::Ragged(model)) => {
            *column = Ragged { offsets: vec![0; rows + 1], items: model.items.clone() }.into();
        }
        _ => {}
    }
}

/// The bytes that stand in for a missing number: NaN, or zero for a type that has none.
pub fn missing_number(dtype: DType) -> Vec<u8> {
    match dtype {
        DType::F16 => half::f16::NAN.to_le_bytes().into(),
        DType::BF16 => half::bf16::NAN.to_le_bytes().into(),
        DType::F32 => f32::NAN.to_le_bytes().into(),
        DType::F64 => f64::NAN.to_le_bytes().into(),
        _ => vec![0; dtype.size().unwrap_or(0)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Strings, Views};

    fn table<const N: usize>(columns: [(&str, Column); N]) -> Table {
        let mut table = Table::new(1);
        for (name, column) in columns {
            table.set(name, column);
        }
        table
    }

    fn string(dtype: DType, value: &[u8]) -> Column {
        Strings { dtype, views: Views::copy_of([value].into_iter()) }.into()
    }

    fn missing(column: impl Into<Column>) -> Column {
        Column { nulls: Some(vec![true]), ..column.into() }
    }

    fn list(items: Dense) -> Column {
        Ragged { offsets: vec![0, items.shape[0] as i64], items: Box::new(items.into()) }.into()
    }

    /// What `blank` becomes beside `typed`, which comes later and must not change.
    fn unified(blank: Column, typed: impl Into<Column>) -> Column {
        let typed = table([("x", typed.into())]);
        let mut tables = [table([("x", blank)]), typed.clone()];
        unify_fields(&mut tables);
        assert_eq!(tables[1], typed);
        tables[0].remove("x").unwrap()
    }

    #[test]
    fn fields_take_the_order_of_the_first_table_with_rows() {
        let (a, b) = (string(DType::Str, b"a"), string(DType::Str, b"b"));
        let ordered = table([("b", b.clone()), ("a", a.clone())]);
        let mut tables = [Table::new(0), ordered.clone(), table([("a", a), ("b", b)])];
        unify_fields(&mut tables);
        assert_eq!(tables[2], ordered);
    }

    #[test]
    fn a_blank_column_takes_the_type_of_one_with_values() {
        let none = || missing(string(DType::Str, b""));
        let floats = || list(Dense::copy_of(&[1.5_f32]));
        let no_floats = list(Dense::copy_of::<f32>(&[]));
        assert_eq!(unified(list(Dense::copy_of::<i64>(&[])), floats()), no_floats);
        assert_eq!(unified(none(), floats()), no_floats);
        assert_eq!(unified(none(), string(DType::Bytes, b"x")), missing(string(DType::Bytes, b"")));
        assert_eq!(unified(none(), Dense::copy_of(&[7_i32])), missing(Dense::copy_of(&[0_i32])));
        let pair = |values: [f32; 2]| Dense { shape: vec![1, 2], ..Dense::copy_of(&values) };
        assert_eq!(unified(none(), pair([1.0, 2.0])), missing(pair([f32::NAN; 2])));
    }

    #[test]
    fn a_column_with_values_keeps_its_type() {
        let text = string(DType::Str, b"");
        assert_eq!(unified(text.clone(), Dense::copy_of(&[7_i32])), text);
    }

    #[test]
    fn a_missing_float_is_the_quiet_nan_of_its_type() {
        assert_eq!(missing_number(DType::F16), 0x7e00_u16.to_le_bytes());
        assert_eq!(missing_number(DType::BF16), 0x7fc0_u16.to_le_bytes());
        assert_eq!(missing_number(DType::F32), 0x7fc0_0000_u32.to_le_bytes());
        assert_eq!(missing_number(DType::F64), (0x7ff8_u64 << 48).to_le_bytes());
    }
}
