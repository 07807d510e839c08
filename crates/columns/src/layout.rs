//! The one description of a column's buffers, for whatever sends or stores tables.
//!
//! [`take_apart`] gives a column's [`Layout`] and borrows its values' bytes. [`put_together`] is
//! the reverse, and trusts nothing that it is given. The wire spells a layout as protobuf, while
//! [packets](crate::packet) and `from_arrays` use its JSON form, as `forebay/_layout.py` does.
//! Cache entries store that JSON, so its names may not change.

use std::{borrow::Cow, ops::Range};

use bytes::Bytes;
use forebay_plan::DType;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::{Arrays, Buffer, Column, Dense, Ragged, Shapes, Strings, Values, View, Views};

/// Shorter rows are copied out of a shared buffer, since stages are quicker on contiguous columns.
const MIN_SHARED_ROW: usize = 2048;

/// All there is to know of a column, except its number of rows and its values' bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout<'a> {
    /// The type of the values.
    pub dtype: DType,
    /// The rows whose value is missing.
    #[serde(default, skip_serializing_if = "Nulls::is_empty")]
    pub nulls: Nulls<'a>,
    /// How the bytes divide into rows.
    pub form: Form<'a>,
}

/// How a column's bytes, which lie back to back, divide into rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form<'a> {
    /// Arrays that all have this shape.
    Same(Cow<'a, [usize]>),
    /// Arrays, with the shape of each.
    Each(Cow<'a, [Vec<usize>]>),
    /// Strings, with their offsets among the bytes. JSON has their lengths instead.
    #[serde(serialize_with = "offsets_to_lengths", deserialize_with = "offsets_from_lengths")]
    Strings(Cow<'a, [i64]>),
    /// Lists, with their offsets among the items, and the layout of the items.
    Ragged(Cow<'a, [i64]>, Box<Layout<'a>>),
}

/// The rows whose value is missing. JSON always has their indices.
#[derive(Clone, Debug, Default)]
pub enum Nulls<'a> {
    /// There are none.
    #[default]
    None,
    /// A flag for each row.
    Flags(Cow<'a, [bool]>),
    /// Their indices.
    Indices(Vec<usize>),
}

/// The bytes of a column's values. Those of a ragged column are its items'.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    /// In one run.
    Contiguous(&'a [u8]),
    /// In a run for each row.
    Scattered(&'a Views),
}

/// Where [`put_together`] finds the bytes of a column's values.
#[derive(Debug)]
pub enum Source<'a> {
    /// A buffer that holds them and nothing else. The column takes it over, with no copy.
    Owned(Buffer),
    /// Part of a larger buffer, which the column points into or copies from.
    Shared {
        /// The whole buffer.
        bytes: &'a Bytes,
        /// Where the values start. It is moved to their end.
        cursor: &'a mut usize,
    },
}

/// Describes a column, and borrows its values' bytes.
pub fn take_apart(column: &Column) -> (Layout<'_>, Data<'_>) {
    let (form, data) = match &column.values {
        Values::Dense(dense) => {
            (Form::Same(dense.shape[1..].into()), Data::Contiguous(&dense.data))
        }
        Values::Arrays(Arrays { shapes: Shapes::Same(shape), views, .. }) => {
            (Form::Same(shape.into()), Data::Scattered(views))
        }
        Values::Arrays(Arrays { shapes: Shapes::Each(shapes), views, .. }) => {
            (Form::Each(shapes.into()), Data::Scattered(views))
        }
        Values::Strings(Strings { views, .. }) => {
            let mut offsets = Vec::with_capacity(views.len() + 1);
            let mut end = 0;
            offsets.push(end);
            for view in &views.views {
                end += i64::from(view.len);
                offsets.push(end);
            }
            (Form::Strings(offsets.into()), Data::Scattered(views))
        }
        Values::Ragged(Ragged { offsets, items }) => {
            let (items, data) = take_apart(items);
            (Form::Ragged(offsets.into(), Box::new(items)), data)
        }
    };
    let nulls = match &column.nulls {
        Some(flags) => Nulls::Flags(flags.into()),
        None => Nulls::None,
    };
    (Layout { dtype: column.dtype(), nulls, form }, data)
}

/// The column of `rows` rows that `layout` describes, or `None` if the three arguments disagree.
///
/// Every size and offset is checked here, because stages and NumPy trust them.
pub fn put_together(layout: Layout<'_>, rows: usize, source: Source<'_>) -> Option<Column> {
    build(layout, rows, source, MIN_SHARED_ROW)
}

fn build(
    layout: Layout<'_>,
    rows: usize,
    source: Source<'_>,
    min_shared_row: usize,
) -> Option<Column> {
    let Layout { dtype, nulls, form } = layout;
    let values = match form {
        Form::Same(row_shape) => {
            let row_bytes = array_bytes(dtype, &row_shape)?;
            let len = row_bytes.checked_mul(rows)?;
            if matches!(source, Source::Shared { .. }) && row_bytes >= min_shared_row {
                let views = source.into_views(len, std::iter::repeat_n(row_bytes, rows))?;
                Values::Arrays(Arrays { dtype, shapes: Shapes::Same(row_shape.into()), views })
            } else {
                let shape = [&[rows], &row_shape[..]].concat();
                Values::Dense(Dense { dtype, shape, data: source.into_buffer(len)? })
            }
        }
        Form::Each(shapes) => {
            if shapes.len() != rows || dtype.size().is_none() {
                return None;
            }
            let mut lengths = Vec::with_capacity(rows);
            let mut len = 0_usize;
            for shape in shapes.iter() {
                let row_bytes = array_bytes(dtype, shape)?;
                lengths.push(row_bytes);
                len = len.checked_add(row_bytes)?;
            }
            let views = source.into_views(len, lengths.into_iter())?;
            Values::Arrays(Arrays { dtype, shapes: Shapes::Each(shapes.into()), views })
        }
        Form::Strings(offsets) => {
            if dtype.size().is_some() {
                return None;
            }
            let len = last_valid_offset(&offsets, rows)?;
            Values::Strings(Strings { dtype, views: source.into_views(len, lengths(&offsets))? })
        }
        Form::Ragged(offsets, items) => {
            let item_count = last_valid_offset(&offsets, rows)?;
            // Stages expect the numbers of a list to be dense, however long its items are.
            let items = build(*items, item_count, source, usize::MAX)?;
            Values::Ragged(Ragged { offsets: offsets.into(), items: Box::new(items) })
        }
    };
    let nulls = match nulls {
        Nulls::None => None,
        nulls => Some(nulls.into_flags(rows)?.into()),
    };
    Some(Column { values, nulls })
}

/// The bytes in an array, or `None` if that overflows or `dtype` is no number.
fn array_bytes(dtype: DType, shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(dtype.size()?, |bytes, &dim| bytes.checked_mul(dim))
}

/// The last offset, if the offsets bound `rows` rows, start at 0 and never fall.
fn last_valid_offset(offsets: &[i64], rows: usize) -> Option<usize> {
    if offsets.first() != Some(&0) || offsets.len() - 1 != rows || !offsets.is_sorted() {
        return None;
    }
    usize::try_from(offsets[rows]).ok()
}

fn lengths(offsets: &[i64]) -> impl ExactSizeIterator<Item = usize> {
    offsets.windows(2).map(|pair| (pair[1] - pair[0]) as usize)
}

impl Layout<'_> {
    /// The bytes in the longest array or string, which in a ragged column is one item.
    pub fn longest_value(&self) -> usize {
        let bytes = |shape: &[usize]| array_bytes(self.dtype, shape).unwrap_or(usize::MAX);
        match &self.form {
            Form::Same(shape) => bytes(shape),
            Form::Each(shapes) => shapes.iter().map(|shape| bytes(shape)).max().unwrap_or(0),
            Form::Strings(offsets) => lengths(offsets).max().unwrap_or(0),
            Form::Ragged(_, items) => items.longest_value(),
        }
    }
}

impl Form<'_> {
    /// Reads a form as Python spells it.
    pub fn from_json(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }
}

impl<'a> Nulls<'a> {
    /// A flag for each of `rows` rows, or `None` if these nulls do not fit that many.
    pub fn into_flags(self, rows: usize) -> Option<Cow<'a, [bool]>> {
        let indices = match self {
            Self::Flags(flags) if flags.len() == rows => return Some(flags),
            Self::Flags(_) => return None,
            Self::Indices(indices) => indices,
            Self::None => Vec::new(),
        };
        // Rows of empty arrays take no bytes, so nothing else has bounded this allocation.
        if u32::try_from(rows).is_err() {
            return None;
        }
        let mut flags = vec![false; rows];
        for row in indices {
            *flags.get_mut(row)? = true;
        }
        Some(flags.into())
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::None => true,
            Self::Flags(flags) => !flags.contains(&true),
            Self::Indices(indices) => indices.is_empty(),
        }
    }
}

impl<'a> Data<'a> {
    /// The runs of bytes, in order.
    pub fn runs(self) -> impl Iterator<Item = &'a [u8]> {
        let count = match self {
            Self::Contiguous(_) => 1,
            Self::Scattered(views) => views.len(),
        };
        (0..count).map(move |row| match self {
            Self::Contiguous(bytes) => bytes,
            Self::Scattered(views) => views.get(row),
        })
    }
}

impl Source<'_> {
    /// The column's `len` bytes, in a buffer of their own.
    fn into_buffer(mut self, len: usize) -> Option<Buffer> {
        let range = self.claim(len)?;
        Some(match self {
            Self::Owned(buffer) => buffer,
            Self::Shared { bytes, .. } => Buffer::copy_of(&bytes[range]),
        })
    }

    /// The column's `len` bytes where they are, as values whose `lengths` add up to that.
    fn into_views(
        mut self,
        len: usize,
        lengths: impl ExactSizeIterator<Item = usize>,
    ) -> Option<Views> {
        let range = self.claim(len)?;
        let mut views = Vec::with_capacity(lengths.len());
        let mut start = range.start;
        for len in lengths {
            views.push(View { start: start as u64, len: u32::try_from(len).ok()?, buffer: 0 });
            start += len;
        }
        debug_assert_eq!(start, range.end);
        let bytes = match self {
            Self::Owned(buffer) => buffer.freeze(),
            Self::Shared { bytes, .. } => bytes.clone(),
        };
        Some(Views { buffers: vec![bytes], views })
    }

    /// Where the column's `len` bytes are, if the buffer has them.
    fn claim(&mut self, len: usize) -> Option<Range<usize>> {
        match self {
            Self::Owned(buffer) => (buffer.len() == len).then_some(0..len),
            Self::Shared { bytes, cursor } => {
                let start = **cursor;
                **cursor = start.checked_add(len)?;
                (**cursor <= bytes.len()).then_some(start..**cursor)
            }
        }
    }
}

impl Serialize for Nulls<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::None => serializer.collect_seq([0_usize; 0]),
            Self::Flags(flags) => {
                serializer.collect_seq((0..flags.len()).filter(|&row| flags[row]))
            }
            Self::Indices(indices) => serializer.collect_seq(indices),
        }
    }
}

impl<'de> Deserialize<'de> for Nulls<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let indices = Vec::deserialize(deserializer)?;
        Ok(if indices.is_empty() { Self::None } else { Self::Indices(indices) })
    }
}

fn offsets_to_lengths<S: Serializer>(offsets: &[i64], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(lengths(offsets))
}

fn offsets_from_lengths<'de, 'a, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Cow<'a, [i64]>, D::Error> {
    let lengths = Vec::<u64>::deserialize(deserializer)?;
    let mut offsets = Vec::with_capacity(lengths.len() + 1);
    let mut end = 0_i64;
    offsets.push(end);
    for len in lengths {
        end = end.checked_add_unsigned(len).ok_or_else(|| D::Error::custom("too many bytes"))?;
        offsets.push(end);
    }
    Ok(offsets.into())
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::Table;

    /// Two rows, with a column of each form.
    pub(crate) fn every_form() -> Table {
        let views = || Views::copy_of([&b"abc"[..], b""].into_iter());
        let text = Column {
            nulls: Some(vec![false, true]),
            ..Strings { dtype: DType::Str, views: views() }.into()
        };
        let shapes = Shapes::Each(vec![vec![1, 3], vec![0, 3]]);
        let numbers = Box::new(Dense::copy_of(&[7_i64, 8, 9]).into());
        let mut table = Table::new(2);
        table.set("number", Dense::copy_of(&[1.5_f32, -2.0]));
        table.set("text", text.clone());
        table.set("array", Arrays { dtype: DType::U8, shapes, views: views() });
        table.set("numbers", Ragged { offsets: vec![0, 1, 3], items: numbers });
        table.set("words", Ragged { offsets: vec![0, 0, 2], items: Box::new(text) });
        table
    }

    #[test]
    fn every_form_is_put_together_as_it_was() {
        for (name, column) in every_form().columns {
            let (layout, data) = take_apart(&column);
            let bytes = data.runs().collect::<Vec<_>>().concat();
            let owned = Source::Owned(Buffer::copy_of(&bytes));
            assert_eq!(put_together(layout.clone(), 2, owned).as_ref(), Some(&column), "{name}");

            let padded = Bytes::from([b"before", &bytes[..], b"after"].concat());
            let mut cursor = 6;
            let shared = Source::Shared { bytes: &padded, cursor: &mut cursor };
            assert_eq!(put_together(layout, 2, shared).as_ref(), Some(&column), "{name}");
            assert_eq!(cursor, 6 + bytes.len(), "{name}");
        }
    }

    #[test]
    fn an_owned_buffer_is_not_copied() {
        for (name, column) in every_form().columns {
            let (layout, data) = take_apart(&column);
            let buffer = Buffer::copy_of(&data.runs().collect::<Vec<_>>().concat());
            let address = buffer.as_ptr();
            let column = put_together(layout, 2, Source::Owned(buffer)).unwrap();
            assert_eq!(take_apart(&column).1.runs().next().unwrap().as_ptr(), address, "{name}");
        }
    }

    #[test]
    fn long_rows_stay_in_a_shared_buffer_unless_they_are_items() {
        let bytes = Bytes::from(vec![1; 4096]);
        let is_shared = |json: &str| {
            let source = Source::Shared { bytes: &bytes, cursor: &mut 0 };
            let column = put_together(serde_json::from_str(json).unwrap(), 2, source).unwrap();
            take_apart(&column).1.runs().next().unwrap().as_ptr() == bytes.as_ptr()
        };
        let long = r#"{"dtype":"uint8","form":{"same":[2048]}}"#;
        assert!(is_shared(long));
        assert!(!is_shared(r#"{"dtype":"uint8","form":{"same":[2047]}}"#));
        assert!(!is_shared(&format!(
            r#"{{"dtype":"uint8","form":{{"ragged":[[0,1,2],{long}]}}}}"#
        )));
    }

    #[test]
    fn a_layout_that_does_not_fit_its_rows_or_bytes_is_refused() {
        let fits = |dtype: &str, rest: &str, rows: usize, len: usize| {
            let json = format!(r#"{{"dtype":"{dtype}","form":{rest}}}"#);
            let source = Source::Owned(Buffer::zeroed(len));
            put_together(serde_json::from_str(&json).unwrap(), rows, source).is_some()
        };
        let list = |offsets: &str| {
            format!(r#"{{"ragged":[{offsets},{{"dtype":"uint8","form":{{"same":[]}}}}]}}"#)
        };
        assert!(fits("int16", r#"{"same":[2]},"nulls":[1]"#, 2, 8));
        assert!(!fits("int16", r#"{"same":[2]},"nulls":[2]"#, 2, 8));
        assert!(!fits("int16", r#"{"same":[2]}"#, 2, 7));
        assert!(!fits("int16", r#"{"same":[2]}"#, 2, 9));
        assert!(!fits("int16", r#"{"same":[4294967296,4294967296]}"#, 0, 0));
        assert!(!fits("int16", r#"{"same":[0]},"nulls":[0]"#, 1 << 60, 0));
        assert!(!fits("str", r#"{"same":[]}"#, 2, 2));

        assert!(fits("uint8", r#"{"each":[[1],[2]]}"#, 2, 3));
        assert!(!fits("uint8", r#"{"each":[[1],[2]]}"#, 3, 3));
        assert!(!fits("bytes", r#"{"each":[]}"#, 0, 0));

        assert!(fits("bytes", r#"{"strings":[1,2]}"#, 2, 3));
        assert!(!fits("bytes", r#"{"strings":[1,2]}"#, 1, 3));
        assert!(!fits("bytes", r#"{"strings":[1,3]}"#, 2, 3));
        assert!(!fits("uint8", r#"{"strings":[1,2]}"#, 2, 3));

        assert!(fits("uint8", &list("[0,1,3]"), 2, 3));
        for offsets in ["[]", "[0,3]", "[1,1,3]", "[0,4,3]", "[0,1,2]", "[0,-1,3]"] {
            assert!(!fits("uint8", &list(offsets), 2, 3), "{offsets}");
        }
    }
}
