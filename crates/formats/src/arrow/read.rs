//! Arrow arrays for some rows of a batch, made from only those rows' bytes.
//!
//! All strings come out as binary, so that one that is not UTF-8 spoils only its own record.
//! Dictionaries come out as their values.

use std::{ops::Range, sync::Arc};

use arrow_array::{
    Array, ArrayRef, BinaryViewArray, BooleanArray, FixedSizeListArray, LargeBinaryArray,
    LargeListArray, MapArray, NullArray, StructArray, builder::LargeBinaryBuilder, cast::AsArray,
    make_array,
};
use arrow_buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, FieldRef};
use arrow_select::{
    concat::concat,
    take::{TakeOptions, take},
};
use forebay_plan::{Error, Result, human_bytes};

use super::{
    buffers::{BufferReader, Origin},
    damaged, damaged_by,
    layout::{Layout, Node},
};
use crate::leaves::MAX_STRING_BYTES;

/// A string view is its length, then either the string or its start, its buffer and its offset.
const VIEW_BYTES: usize = 16;
const MAX_INLINE_BYTES: u64 = 12;

/// Reads one array. Each range of rows should begin no earlier than the last one ended.
pub struct ArrayReader {
    kind: DataType,
    len: u64,
    buffers: Vec<BufferReader>,
    children: Vec<(Field, ArrayReader)>,
    /// The values of its dictionary, if the file has any.
    dictionary: Option<ArrayRef>,
}

impl ArrayReader {
    /// Of each struct it reads only the next of `members`, until those run out.
    pub fn new(
        layout: &Layout,
        kind: &DataType,
        node: &Node,
        members: &[String],
        origin: &Arc<Origin>,
    ) -> Result<Self> {
        let mut children = Vec::new();
        for child in node.children_towards(kind, members) {
            let reader =
                Self::new(layout, child.field.data_type(), child.node, child.members, origin)?;
            children.push((child.field.clone(), reader));
        }
        let dictionary = match kind {
            DataType::Dictionary(_, values) => {
                read_dictionary(layout, values, node, members, origin)?
            }
            _ => None,
        };
        let open = |&(start, end)| BufferReader::new(origin, start..end, node.compression);
        let buffers = node.buffers.iter().map(open).collect();
        Ok(Self { kind: kind.clone(), len: node.len, buffers, children, dictionary })
    }

    pub fn read(&mut self, rows: Range<u64>) -> Result<ArrayRef> {
        use DataType as T;
        if rows.end > self.len {
            return Err(damaged("an array is shorter than its parent says"));
        }
        let count = (rows.end - rows.start) as usize;
        let nulls = match self.buffers.first_mut().filter(|validity| !validity.is_empty()) {
            Some(validity) => Some(NullBuffer::new(bits(validity, &rows)?)),
            None => None,
        };
        Ok(match self.kind.clone() {
            T::Null => Arc::new(NullArray::new(count)),
            T::Boolean => Arc::new(BooleanArray::new(bits(&mut self.buffers[1], &rows)?, nulls)),
            T::Utf8 | T::Binary => self.strings::<4>(&rows, nulls)?,
            T::LargeUtf8 | T::LargeBinary => self.strings::<8>(&rows, nulls)?,
            T::Utf8View | T::BinaryView => self.string_views(&rows, nulls)?,
            T::List(_) => self.lists::<4>(&rows, nulls)?,
            T::LargeList(_) => self.lists::<8>(&rows, nulls)?,
            T::FixedSizeList(_, len) => {
                let (field, items) = self.child(0, scaled(&rows, len as u64))?;
                Arc::new(FixedSizeListArray::try_new(field, len, items, nulls).map_err(damaged_by)?)
            }
            T::Map(..) => self.maps(&rows, nulls)?,
            T::Struct(_) => {
                let members = (0..self.children.len()).map(|child| self.child(child, rows.clone()));
                let (fields, arrays): (Vec<_>, Vec<_>) = members.collect::<Result<_>>()?;
                let structs = StructArray::try_new_with_length(fields.into(), arrays, nulls, count);
                Arc::new(structs.map_err(damaged_by)?)
            }
            T::Dictionary(key_type, _) => {
                let keys = self.fixed_width(*key_type, &rows, nulls)?;
                match &self.dictionary {
                    Some(values) => take(values, &keys, Some(TakeOptions { check_bounds: true }))
                        .map_err(damaged_by)?,
                    None if keys.null_count() == count => Arc::new(NullArray::new(count)),
                    None => return Err(damaged("a dictionary is missing")),
                }
            }
            other => self.fixed_width(other, &rows, nulls)?,
        })
    }

    /// Some rows of a child, with a field that has the type in which they came out.
    fn child(&mut self, position: usize, rows: Range<u64>) -> Result<(FieldRef, ArrayRef)> {
        let (field, reader) = &mut self.children[position];
        let array = reader.read(rows)?;
        let is_nullable = field.is_nullable() || array.logical_null_count() > 0;
        let field = field.clone().with_data_type(array.data_type().clone());
        Ok((Arc::new(field.with_nullable(is_nullable)), array))
    }

    fn fixed_width(
        &mut self,
        kind: DataType,
        rows: &Range<u64>,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef> {
        let width = match kind {
            DataType::FixedSizeBinary(len) => usize::try_from(len).ok(),
            _ => kind.primitive_width(),
        };
        let width = width.ok_or_else(|| damaged(&format!("it holds {kind}")))?;
        let values = self.buffers[1].read(scaled(rows, width as u64))?;
        let data = ArrayData::builder(kind).len((rows.end - rows.start) as usize).nulls(nulls);
        let data = data.add_buffer(values.into()).align_buffers(true);
        Ok(make_array(data.build().map_err(damaged_by)?))
    }

    /// The rows' offsets, which take `WIDTH` bytes each, counted from the first. With them comes the
    /// range of items or bytes that they cover.
    fn offsets<const WIDTH: usize>(
        &mut self,
        rows: &Range<u64>,
    ) -> Result<(OffsetBuffer<i64>, Range<u64>)> {
        // An empty array need not have even one offset.
        if rows.is_empty() {
            return Ok((OffsetBuffer::new_empty(), 0..0));
        }
        let stored = self.buffers[1].read(scaled(&(rows.start..rows.end + 1), WIDTH as u64))?;
        let widen = |bytes: &[u8; WIDTH]| {
            let mut wide = [0; 8];
            wide[..WIDTH].copy_from_slice(bytes);
            i64::from_le_bytes(wide)
        };
        let mut offsets: Vec<i64> = stored.as_chunks().0.iter().map(widen).collect();
        let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
        if first < 0 || !offsets.is_sorted() {
            return Err(damaged("its offsets are out of order"));
        }
        for offset in &mut offsets {
            *offset -= first;
        }
        Ok((OffsetBuffer::new(offsets.into()), first as u64..last as u64))
    }

    fn strings<const WIDTH: usize>(
        &mut self,
        rows: &Range<u64>,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef> {
        let (offsets, bytes) = self.offsets::<WIDTH>(rows)?;
        check_string_bytes(bytes.end - bytes.start)?;
        let values = self.buffers[2].read(bytes)?.into();
        Ok(Arc::new(LargeBinaryArray::try_new(offsets, values, nulls).map_err(damaged_by)?))
    }

    fn string_views(&mut self, rows: &Range<u64>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let views = self.buffers[1].read(scaled(rows, VIEW_BYTES as u64))?;
        let (mut strings, mut total) = (LargeBinaryBuilder::new(), 0);
        for (row, view) in views.as_chunks::<VIEW_BYTES>().0.iter().enumerate() {
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                strings.append_null();
                continue;
            }
            let word =
                |position: usize| u64::from(u32::from_le_bytes(view.as_chunks().0[position]));
            let (len, buffer, offset) = (word(0), word(2), word(3));
            total += len;
            check_string_bytes(total)?;
            if len <= MAX_INLINE_BYTES {
                strings.append_value(&view[4..][..len as usize]);
            } else {
                let buffer = self.buffers.get_mut(2 + buffer as usize);
                let buffer = buffer.ok_or_else(|| damaged("a string lies in no buffer"))?;
                strings.append_value(buffer.read(offset..offset + len)?);
            }
        }
        Ok(Arc::new(strings.finish()))
    }

    fn lists<const WIDTH: usize>(
        &mut self,
        rows: &Range<u64>,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef> {
        let (offsets, items) = self.offsets::<WIDTH>(rows)?;
        let (field, items) = self.child(0, items)?;
        Ok(Arc::new(LargeListArray::try_new(field, offsets, items, nulls).map_err(damaged_by)?))
    }

    fn maps(&mut self, rows: &Range<u64>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let (offsets, entries) = self.offsets::<4>(rows)?;
        let offsets = OffsetBuffer::new(offsets.iter().map(|&offset| offset as i32).collect());
        let (field, entries) = self.child(0, entries)?;
        let entries = entries.as_struct_opt().ok_or_else(|| damaged("a map has no keys"))?;
        let maps = MapArray::try_new(field, offsets, entries.clone(), nulls, false);
        Ok(Arc::new(maps.map_err(damaged_by)?))
    }
}

/// All values of the dictionary that `node` uses.
fn read_dictionary(
    layout: &Layout,
    kind: &DataType,
    node: &Node,
    members: &[String],
    origin: &Arc<Origin>,
) -> Result<Option<ArrayRef>> {
    let mut parts = Vec::new();
    for part in layout.dictionary_parts(node.dictionary) {
        let values = ArrayReader::new(layout, kind, part, members, origin)?.read(0..part.len)?;
        // Picking views copies no string, however many rows repeat it.
        parts.push(match values.as_binary_opt::<i64>() {
            Some(strings) => Arc::new(BinaryViewArray::from(strings)),
            None => values,
        });
    }
    if parts.len() <= 1 {
        return Ok(parts.pop());
    }
    let parts: Vec<&dyn Array> = parts.iter().map(AsRef::as_ref).collect();
    concat(&parts).map(Some).map_err(damaged_by)
}

fn bits(bitmap: &mut BufferReader, rows: &Range<u64>) -> Result<BooleanBuffer> {
    if rows.is_empty() {
        return Ok(BooleanBuffer::new_set(0));
    }
    let bytes = bitmap.read(rows.start / 8..rows.end.div_ceil(8))?;
    Ok(BooleanBuffer::new(bytes.into(), rows.start as usize % 8, (rows.end - rows.start) as usize))
}

/// The bytes or items of `rows` that have `each` of them.
fn scaled(rows: &Range<u64>, each: u64) -> Range<u64> {
    rows.start.saturating_mul(each)..rows.end.saturating_mul(each)
}

fn check_string_bytes(bytes: u64) -> Result<()> {
    if bytes <= MAX_STRING_BYTES {
        return Ok(());
    }
    let limit = human_bytes(MAX_STRING_BYTES);
    Err(Error::data(format!("the strings of a few rows take over {limit}; write shorter ones")))
}
