//! Makes sliding windows of rows, after taking each through the stages before `sliding_window` once.

use forebay_columns::{Dense, RowError};
use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_plan::{Error, RecordId, Result};
use forebay_transforms::Phase;

use crate::{
    stages::{STORED_NUMBER, StageRunner},
    task::TaskContext,
};

/// The windows of `width` rows that begin at `starts`. Each has its first record's stored number,
/// and is bad if any of its records is.
pub(super) async fn slide(
    stages: &StageRunner,
    input: &InputPlan,
    rows: Rows,
    starts: &[u32],
    width: usize,
    task: &TaskContext,
) -> Result<Rows> {
    let stored = rows.table.values::<u64>(STORED_NUMBER)?.to_vec();
    let part = stages.run_in_parts(Phase::BeforeJoining, input, rows, 0, task).await?;
    let is_valid = part.has_each_row(stored.len());
    let (mut valid_before, mut count) = (vec![0], 0);
    for &is_valid in &is_valid {
        count += usize::from(is_valid);
        valid_before.push(count);
    }

    let (mut windows, mut faults) = (Vec::with_capacity(starts.len()), Vec::new());
    for (index, start) in starts.iter().map(|&start| start as usize).enumerate() {
        let mut window = valid_before[start]..valid_before[start + width];
        if window.len() < width {
            let bad_row = (start..).find(|&row| !is_valid[row]).unwrap_or(start);
            let (file, number) = input.branch.origin(RecordId::new(stored[bad_row]));
            let url = forebay_plan::shown_url(&file.url);
            let is_its_error =
                |error: &&Error| error.path() == Some(&*url) && error.record() == Some(number);
            let cause = part.skipped.iter().find(is_its_error).map_or("", Error::message);
            faults.push(RowError::new(
                index,
                format!("the window that begins here holds the bad record {number}: {cause}"),
            ));
            window = 0..0;
        }
        windows.push(window);
    }
    let (mut table, uneven) = forebay_transforms::slide(part.table, &windows)?;
    faults.extend(uneven);
    faults.sort_by_key(|fault| fault.row);
    faults.dedup_by_key(|fault| fault.row);
    let firsts: Vec<_> = starts.iter().map(|&start| stored[start as usize]).collect();
    table.set(STORED_NUMBER, Dense::copy_of(&firsts));
    Ok(Rows { table, faults })
}
