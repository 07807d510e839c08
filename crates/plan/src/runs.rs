//! Cutting a run of consecutive positions, each of which has a row in a batch.

/// Calls `take` with the first position that is left and the rows from it on, until it has taken all.
pub(crate) fn cut_run(first: u64, mut rows: Vec<u32>, mut take: impl FnMut(u64, &mut Vec<u32>)) {
    let len = rows.len();
    while !rows.is_empty() {
        take(first.wrapping_add((len - rows.len()) as u64), &mut rows);
    }
}

/// Takes out the first `most` rows, or all.
pub(crate) fn take_rows(rows: &mut Vec<u32>, most: u64) -> Vec<u32> {
    if most >= rows.len() as u64 {
        std::mem::take(rows)
    } else {
        rows.drain(..most as usize).collect()
    }
}
