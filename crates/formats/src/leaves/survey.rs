//! Finding out whether lists of lists are equally long, which no metadata tells.

use arrow_array::{Array, ArrayRef, cast::AsArray};
use forebay_plan::{DType, ErrorKind, Field, Result, Shape};

use super::{Leaf, Nested, nested::lists};
use crate::{index::Index, selection::Selection};

/// After this many numbers in lists of one length, the rest of a shard is taken to be alike. That
/// keeps a scan from reading the whole of a column of large arrays.
const MAX_VALUES: usize = 4 << 20;
/// About the numbers to decode at a time.
const STEP_VALUES: u64 = 64 << 10;
const MAX_STEP_ROWS: u64 = 4096;

/// What has been seen of the inner lists of one leaf.
pub struct InnerLists {
    /// For each inner level, the length of its first list.
    lens: Vec<Option<usize>>,
    /// Whether they have no tensor form: their lengths differ, or are 0, or something is null.
    are_uneven: bool,
    values: usize,
}

impl InnerLists {
    /// The rows to decode at a time, of `rows` that hold this many `values`.
    pub fn rows_per_step(rows: u64, values: u64) -> u64 {
        (STEP_VALUES / (values / rows.max(1)).max(1)).clamp(1, MAX_STEP_ROWS)
    }

    /// Whether more rows could change the outcome.
    pub fn wants_more(&self) -> bool {
        !self.are_uneven && self.values < MAX_VALUES
    }

    /// Takes in some rows of the top-level column that holds `leaf`.
    pub fn add(&mut self, leaf: &Leaf, top: ArrayRef) {
        let (mut array, mut members, mut depth) = (top, leaf.path[1..].iter(), 0_usize);
        loop {
            // Only a whole row may be missing.
            self.are_uneven |= depth > 0 && array.null_count() > 0;
            if let Some((offsets, items)) = lists(&array) {
                if let Some(len) = depth.checked_sub(1).and_then(|level| self.lens.get_mut(level)) {
                    for ends in offsets.windows(2) {
                        let own = (ends[1] - ends[0]) as usize;
                        self.are_uneven |= own == 0 || *len.get_or_insert(own) != own;
                    }
                }
                (array, depth) = (items, depth + 1);
            } else if let Some(lists) = array.as_fixed_size_list_opt() {
                (array, depth) = (lists.values().clone(), depth + 1);
            } else if let Some(member) =
                array.as_struct_opt().and_then(|all| all.column_by_name(members.next()?))
            {
                array = member.clone();
            } else {
                self.values += array.len();
                return;
            }
        }
    }
}

/// Makes ragged fields of the lists of lists that are equally long. `read` has to add a leaf's rows
/// to the [`InnerLists`], from the first on, while those want more.
pub fn survey_lists(
    leaves: &[Leaf],
    selection: &Selection,
    index: &mut Index,
    mut read: impl FnMut(&Leaf, &mut InnerLists) -> Result<()>,
) -> Result<()> {
    for leaf in leaves {
        let Some(Nested::Lists { dtype, inner }) = &leaf.nested else { continue };
        let name = leaf.name();
        let given = selection.dtype(&name);
        if selection.wants_json(&name) || given == Some(DType::Str) {
            continue;
        }
        let mut seen = InnerLists { lens: inner.clone(), are_uneven: false, values: 0 };
        match read(leaf, &mut seen) {
            // Damage is reported, or skipped, when its records are read.
            Err(error) if error.kind() != ErrorKind::Data => return Err(error),
            _ => {}
        }
        // A few odd lists are bad records if the user has asked for numbers.
        if seen.are_uneven && given.is_none() {
            continue;
        }
        if seen.lens.contains(&None) {
            index.untyped.push(name.clone());
        }
        let dims = seen.lens.iter().map(|len| len.unwrap_or(1)).collect();
        index.schema.set(Field::new(name, *dtype, Shape::Ragged(dims)));
    }
    Ok(())
}
