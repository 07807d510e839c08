//! Parquet: a record for each row, and a block for each row group.
//!
//! The index holds the footer, so a block costs only the reads of the columns that it needs.

mod chunks;
mod depth;
mod read;
mod statistics;

use std::{
    io::{BufRead, Read, Seek, SeekFrom},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use arrow_schema::{DataType, FieldRef};
use forebay_columns::{Buffer, Statistics};
use forebay_plan::{DType, Error, Result, Shape, human_bytes, sources::ParquetOptions};
use forebay_storage::{Cursor, OpenFile, from_io};
use parquet::{
    arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions},
    file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader},
};

use crate::{
    Rows,
    builder::assemble,
    folder::is_table_log,
    foreign::{check_is_data, check_no_other_format},
    format::{
        Format, Options, Selected, Sizes, Wanted, check_block_records, check_block_size,
        has_extension,
    },
    index::Index,
    leaves::{self, Leaf},
    merge::Rules,
    partitions,
    selection::Selection,
    slices::SliceReader,
};

const MAX_FOOTER_BYTES: u64 = 256 << 20;

struct Parquet(Selection);

pub(crate) fn new(options: &ParquetOptions, json_fields: &[String]) -> Box<dyn Format> {
    Box::new(Parquet(Selection::new(&options.columns).with_json(json_fields)))
}

fn damaged(reason: &str) -> Error {
    Error::data(format!("the Parquet data is damaged or unsupported ({reason})"))
}

fn damaged_by(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    damaged(&error.to_string()).caused_by(error)
}

/// The parquet crate panics on some damaged files.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(damaged("it contradicts itself")))
}

/// The same field with its strings read as views, which need no copy and have no 2 GiB limit.
fn with_views(field: &FieldRef) -> FieldRef {
    fn convert(kind: &DataType) -> DataType {
        match kind {
            DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
            DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
            DataType::Dictionary(_, values) => convert(values),
            DataType::List(item) => DataType::List(with_views(item)),
            DataType::LargeList(item) => DataType::LargeList(with_views(item)),
            DataType::FixedSizeList(item, len) => DataType::FixedSizeList(with_views(item), *len),
            DataType::Struct(members) => DataType::Struct(members.iter().map(with_views).collect()),
            other => other.clone(),
        }
    }
    Arc::new(field.as_ref().clone().with_data_type(convert(field.data_type())))
}

struct Footer {
    metadata: ArrowReaderMetadata,
    /// One for each primitive column.
    leaves: Vec<Leaf>,
}

impl Footer {
    fn parse(bytes: &[u8]) -> Result<Self> {
        depth::check(bytes)?;
        let raw = Arc::new(ParquetMetaDataReader::decode_metadata(bytes).map_err(damaged_by)?);
        let open = |options| ArrowReaderMetadata::try_new(raw.clone(), options).map_err(damaged_by);
        let fields = open(ArrowReaderOptions::new())?.schema().fields().clone();
        let schema = arrow_schema::Schema::new(fields.iter().map(with_views).collect::<Vec<_>>());
        let metadata = open(ArrowReaderOptions::new().with_schema(Arc::new(schema)))?;
        let leaves = leaves::of_schema(metadata.schema().fields(), &|_, _| false);
        if leaves.len() != metadata.parquet_schema().num_columns() {
            return Err(damaged("its schema does not match its columns"));
        }
        Ok(Self { metadata, leaves })
    }
}

struct RowGroup {
    index: usize,
    records: Range<u64>,
}

/// A shard that is ready to be read.
struct Prepared {
    footer: Footer,
    /// The leaf of each field that this shard has.
    leaves: Vec<Option<Leaf>>,
    /// The row groups that hold records.
    groups: Vec<RowGroup>,
}

impl Prepared {
    fn of<'a>(wanted: &'a Wanted) -> Result<&'a Self> {
        wanted.index.prepared(|| {
            let footer = guarded(|| Footer::parse(&wanted.index.details))?;
            let leaves = leaves::of_wanted(footer.metadata.schema().fields(), wanted)?;
            let (mut groups, mut start) = (Vec::new(), 0);
            for (index, group) in footer.metadata.metadata().row_groups().iter().enumerate() {
                let end = start + group.num_rows() as u64;
                if start < end {
                    groups.push(RowGroup { index, records: start..end });
                }
                start = end;
            }
            Ok(Self { footer, leaves, groups })
        })
    }

    /// The primitive columns that are read.
    fn columns(&self) -> impl Iterator<Item = usize> {
        self.leaves.iter().flatten().flat_map(|leaf| leaf.stored.clone())
    }

    /// The row groups that hold `records`.
    fn groups(&self, records: &Range<u64>) -> &[RowGroup] {
        let first = self.groups.partition_point(|group| group.records.end <= records.start);
        let end = self.groups.partition_point(|group| group.records.start < records.end);
        &self.groups[first..end]
    }

    /// What the footer tells of a block's size. A part of a row group counts as its share.
    fn sizes(&self, wanted: &Wanted) -> Sizes {
        let mut sizes = Sizes::default();
        for RowGroup { index, records } in self.groups(&wanted.records) {
            let group = self.footer.metadata.metadata().row_group(*index);
            let mut decoded = 0u64;
            for (selected, leaf) in wanted.fields.iter().zip(&self.leaves) {
                let (field, mut values) = (&selected.field, 0u64);
                for chunk in leaf.iter().flat_map(|leaf| &group.columns()[leaf.stored.clone()]) {
                    values = values.saturating_add(decoded_bytes(chunk, Some(field.dtype)));
                    sizes.scratch = sizes.scratch.saturating_add(scratch_bytes(chunk, field.dtype));
                }
                // A column of nulls has one value for each row, whatever its field's shape.
                let fixed = (records.end - records.start) * selected.fixed_bytes();
                decoded = decoded.saturating_add(match field.shape {
                    Shape::Ragged(_) => values.saturating_add(fixed),
                    _ => values.max(fixed),
                });
            }
            let rows =
                records.end.min(wanted.records.end) - records.start.max(wanted.records.start);
            let share = rows as f64 / (records.end - records.start) as f64;
            sizes.decoded = sizes.decoded.saturating_add((decoded as f64 * share) as u64);
        }
        sizes
    }

    fn chunks(&self, records: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.groups(records).iter().flat_map(|group| {
            let group = self.footer.metadata.metadata().row_group(group.index);
            self.columns().map(|column| {
                let (start, len) = group.column(column).byte_range();
                start..start + len
            })
        })
    }
}

fn read_footer(cursor: &mut Cursor) -> Result<Vec<u8>> {
    let size = cursor.size();
    let mut read = |len: u64, before: u64| {
        let mut bytes = vec![0; len as usize];
        cursor.seek(SeekFrom::Start(size - before - len))?;
        cursor.read_exact(&mut bytes).map(|()| bytes)
    };
    // One read usually brings the whole footer, which spares a store a second request.
    let tail = read(size.min(64 << 10), 0).map_err(from_io)?;
    let len = match tail[..] {
        [.., a, b, c, d, b'P', b'A', b'R', b'1'] => u64::from(u32::from_le_bytes([a, b, c, d])),
        [.., b'P', b'A', b'R', b'E'] => {
            return Err(Error::data("encrypted Parquet is not supported"));
        }
        _ => {
            cursor.rewind().map_err(from_io)?;
            let head = cursor.fill_buf().map_err(from_io)?;
            check_is_data(head)?;
            if !head.starts_with(b"PAR1") {
                check_no_other_format(head)?;
            }
            return Err(Error::data(
                "this is not a Parquet file, or it is cut short; copy it again",
            ));
        }
    };
    if len + 8 > size {
        return Err(damaged("the footer is longer than the file"));
    } else if len > MAX_FOOTER_BYTES {
        let limit = human_bytes(MAX_FOOTER_BYTES);
        return Err(Error::data(format!(
            "the footer is over {limit}; write fewer, larger row groups"
        )));
    }
    read(len, 8).map_err(from_io)
}

/// About the bytes that a column chunk takes once decoded.
fn decoded_bytes(chunk: &ColumnChunkMetaData, dtype: Option<DType>) -> u64 {
    let values = chunk.num_values().max(0) as u64;
    values.saturating_mul(dtype.and_then(DType::size).unwrap_or(16) as u64).saturating_add(
        match dtype {
            Some(DType::Str | DType::Bytes) => chunk
                .uncompressed_size()
                .max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0))
                .max(0) as u64,
            _ => 0,
        },
    )
}

/// The most that decoding a whole column chunk holds, besides two copies of its decoded bytes.
fn scratch_bytes(chunk: &ColumnChunkMetaData, dtype: DType) -> u64 {
    // Each value in a list has two levels of 16 bits, and narrow numbers are first decoded wider.
    let levels = if chunk.column_descr().max_rep_level() > 0 { 4 } else { 0 };
    let widened = if dtype.size().is_some_and(|size| size < 8) { 8 } else { 0 };
    let values = chunk.num_values().max(0) as u64;
    values.saturating_mul(levels + widened).saturating_add(chunk.byte_range().1)
}

impl Parquet {
    fn describe(&self, footer: &Footer, file: &OpenFile) -> Result<Index> {
        let (mut index, mut read) = (Index::default(), Vec::new());
        let leaves = leaves::describe(footer.metadata.schema().fields(), &self.0, &mut index);
        // The count of bytes decides the default shuffle, which saved states depend on. Maps and
        // lists of lists are no part of it, unless they are asked for by name or are all there is.
        let has_plain = leaves.iter().any(|leaf| leaf.nested.is_none());
        for leaf in &leaves {
            let is_counted = leaf.nested.is_none() || !has_plain || self.0.names(&leaf.name());
            let dtype = leaf.form.as_ref().ok().and_then(|(dtype, _)| *dtype);
            read.extend(leaf.stored.clone().map(|column| (column, dtype, is_counted)));
        }
        let summary = &mut index.summary;
        for group in
            footer.metadata.metadata().row_groups().iter().filter(|group| group.num_rows() != 0)
        {
            let (rows, mut bytes) = (u64::try_from(group.num_rows()).map_err(damaged_by)?, 0u64);
            check_block_records("a row group", rows)
                .map_err(|error| error.at_record(summary.records))?;
            for &(leaf, dtype, is_counted) in &read {
                let (chunk, (start, len)) = (group.column(leaf), group.column(leaf).byte_range());
                if start + len > file.size() || chunk.num_values() < group.num_rows() {
                    return Err(
                        damaged("a column does not fit the file").at_record(summary.records)
                    );
                }
                if is_counted {
                    bytes = bytes.saturating_add(decoded_bytes(chunk, dtype));
                }
            }
            check_block_size("a row group", bytes)
                .map_err(|error| error.at_record(summary.records))?;
            summary.blocks.push(rows);
            summary.records += rows;
            summary.bytes += bytes;
        }
        let survey = |leaf: &Leaf, seen: &mut _| read::survey(footer, file, leaf, seen);
        leaves::survey_lists(&leaves, &self.0, &mut index, survey)?;
        Ok(index)
    }
}

impl Format for Parquet {
    fn wanted(&self) -> fn(&str) -> bool {
        // Hive and Athena write their files with no extension.
        |name| {
            let is_named = has_extension(name, &["parquet", "parq", "pq", "pqt"]);
            (!name.starts_with('_') && (is_named || !name.contains('.'))) || is_table_log(name)
        }
    }

    fn rules(&self) -> Rules<'_> {
        Rules { selection: Some(&self.0), ..Rules::default() }
    }

    fn scan(&self, mut cursor: Cursor, _: Options) -> Result<Index> {
        let details = read_footer(&mut cursor)?;
        let index = guarded(|| self.describe(&Footer::parse(&details)?, cursor.file()))?;
        Ok(Index { details, ..index })
    }

    fn locate(&self, wanted: &Wanted, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        ranges.extend(Prepared::of(wanted)?.chunks(&wanted.records));
        Ok(())
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        if buffers.is_empty() {
            let column =
                |own: &Selected| partitions::column(&wanted.file.url, &own.field, wanted.rows());
            let columns = wanted.fields.iter().map(column).collect::<Result<Vec<_>>>()?;
            return Ok(assemble(wanted.rows(), wanted.fields, columns, Vec::new()));
        }
        read::whole(wanted, buffers)
    }

    fn sizes(&self, wanted: &Wanted) -> Result<Sizes> {
        Ok(Prepared::of(wanted)?.sizes(wanted))
    }

    fn statistics(&self, wanted: &Wanted) -> Result<Vec<(String, Statistics)>> {
        let prepared = Prepared::of(wanted)?;
        let [group] = prepared.groups(&wanted.records) else { return Ok(Vec::new()) };
        let mut known = Vec::new();
        for (Selected { field, .. }, leaf) in wanted.fields.iter().zip(&prepared.leaves) {
            let Some(leaf) = leaf.as_ref().filter(|leaf| !leaf.is_json && leaf.nested.is_none())
            else {
                continue;
            };
            let column = leaf.stored.start;
            let statistics = statistics::of_chunk(&prepared.footer, group.index, column, field);
            known.extend(statistics.map(|statistics| (field.name.clone(), statistics)));
        }
        Ok(known)
    }

    fn can_stream(&self, wanted: &Wanted) -> Result<bool> {
        Ok(Prepared::of(wanted)?.columns().next().is_some())
    }

    fn slice_reader(&self, wanted: &Wanted, file: &OpenFile) -> Result<Box<dyn SliceReader>> {
        Ok(Box::new(read::PageStream::new(wanted, file)?))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use crate::testing::Opened;

    /// Written by pyarrow, in two row groups. See `fixtures/make.py`.
    pub const FILE: &[u8] = include_bytes!("../fixtures/types.parquet");

    #[test]
    fn nested_types_become_flat_fields() {
        let data = Opened::new("read_parquet", "", &[("a.parquet", FILE)]).unwrap();
        assert_eq!(data.job.manifest().shards[0].summary.blocks, [2, 1]);
        assert_eq!(
            data.schema(),
            "n: int32, word: str, image.bytes: bytes, image.path: str, nested: str, \
             tokens: int64[ragged], point: float32[2], objects.box: int16[ragged, 2], \
             price: float64, time: int64"
        );
        for (name, expected) in [
            ("n", ["1", "-", "300"]),
            ("word", ["a", "é", "a"]),
            ("image.bytes", ["x", "-", "yz"]),
            ("nested", ["[[1],[2,3]]", "[]", "-"]),
            ("tokens", ["[1, -]", "-", "[]"]),
            ("point", ["1.0 NaN", "3.0 4.0", "5.0 6.0"]),
            ("objects.box", ["[1 2, 3 4]", "[]", "[5 6]"]),
            ("price", ["1.1", "-", "-0.05"]),
            ("time", ["0", "1500", "-"]),
        ] {
            assert_eq!(data.column(name), expected, "{name}");
        }
    }

    #[test]
    fn columns_are_chosen_and_converted() {
        let files = [("a.parquet", FILE)];
        let data = Opened::new("read_parquet", "columns = { image = 'str', n = 'uint8' }", &files)
            .unwrap();
        assert_eq!(data.schema(), "image.bytes: str, image.path: str, n: uint8");
        assert_eq!(data.column("n"), ["1", "-", "!"]);
        let numbers = Opened::new("read_parquet", "columns = { nested = 'int8' }", &files).unwrap();
        assert_eq!(numbers.column("nested"), ["!", "[]", "-"]);
        assert!(
            Opened::error("read_parquet", "", &[("a.parquet", &FILE[..500])]).contains("cut short")
        );
    }
}
