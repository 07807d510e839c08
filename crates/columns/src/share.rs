//! Turning dense rows into views, which are gathered and joined without a copy.

use crate::{Arrays, Column, Shapes, Values, Views};

/// Below this, copying a row when tables are joined costs less than keeping track of it.
const MIN_LONG_ROW: usize = 16 << 10;
/// The limit of one record's value, which is well within what a view can span.
const MAX_SHARED_ROW: usize = 1 << 30;

/// Turns a dense column of long rows into views, so that joining tables does not copy them.
pub fn share_long_rows(column: &mut Column) {
    share_rows_of_at_least(column, MIN_LONG_ROW);
}

/// Turns a dense column into views of its own buffer, if its rows have `min_bytes` or more.
pub fn share_rows_of_at_least(column: &mut Column, min_bytes: usize) {
    if let Values::Dense(dense) = &mut column.values
        && (min_bytes..=MAX_SHARED_ROW).contains(&dense.row_bytes())
    {
        let lens = std::iter::repeat_n(dense.row_bytes(), dense.shape[0]);
        let views = Views::packed(std::mem::take(&mut dense.data).freeze(), lens);
        let shapes = Shapes::Same(dense.shape[1..].to_vec());
        column.values = Values::Arrays(Arrays { dtype: dense.dtype, shapes, views });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dense;

    fn two_rows(row_bytes: usize) -> Column {
        let values: Vec<u8> = (0..2 * row_bytes).map(|index| (index % 251) as u8).collect();
        let dense = Dense { shape: vec![2, row_bytes], ..Dense::copy_of(&values) };
        Column { nulls: Some(vec![false, true]), ..dense.into() }
    }

    #[test]
    fn long_rows_are_joined_where_they_are() {
        let mut column = two_rows(MIN_LONG_ROW);
        let address = column.array(1).unwrap().0.as_ptr();
        share_long_rows(&mut column);
        let joined = Column::concat(&[&column, &column]).unwrap();
        assert_eq!(joined.array(3), two_rows(MIN_LONG_ROW).array(1));
        assert_eq!(joined.array(3).unwrap().0.as_ptr(), address);
        assert_eq!(joined.nulls, Some(vec![false, true, false, true]));
    }

    #[test]
    fn short_rows_stay_dense() {
        let mut column = two_rows(MIN_LONG_ROW - 1);
        share_long_rows(&mut column);
        assert_eq!(column, two_rows(MIN_LONG_ROW - 1));
    }
}
