//! Widens the rows of `read_tokens`, which the engine reads as byte strings of uint16 or int32.

use forebay_columns::{Dense, Table, Values, prefetch};
use forebay_plan::{DType, Source, sources::Format};

/// Gives a table that has just been read from `source` the type that its schema has.
pub(crate) fn widen(source: &Source, table: &mut Table) {
    let Format::Tokens(options) = &source.format else { return };
    let Some(length) = options.length.map(|length| length as usize) else { return };
    for (_, column) in &mut table.columns {
        let Values::Strings(strings) = &column.values else { continue };
        let mut wide = Dense::stale(DType::I32, vec![table.rows, length]);
        for (row, out) in wide.data.typed_mut::<i32>().chunks_exact_mut(length).enumerate() {
            // The rows lie all over a window.
            if row + 1 < table.rows {
                prefetch(strings.views.get(row + 1));
            }
            let stored = strings.views.get(row);
            if stored.len() == size_of_val(out) {
                bytemuck::cast_slice_mut(out).copy_from_slice(stored);
                continue;
            }
            for (slot, id) in out.iter_mut().zip(stored.as_chunks().0) {
                *slot = u16::from_le_bytes(*id).into();
            }
        }
        *column = wide.into();
    }
}
