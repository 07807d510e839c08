//! Parquet: a record for each row, and a block for each row group.
//!
//! The index holds the footer, so a block costs only the reads of the columns that it needs.

mod depth;
mod leaves;

use std::{
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use bytes::Bytes;
use forebay_columns::{Buffer, RowError, Table};
use forebay_plan::{DType, Error, Field, Result, Shape, human_bytes, sources::TableOptions};
use forebay_storage::{Cursor, from_io};
use parquet::{
    arrow::{
        ProjectionMask,
        arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder},
    },
    errors::ParquetError,
    file::{
        metadata::{ColumnChunkMetaData, ParquetMetaDataReader},
        reader::{ChunkReader, Length},
    },
};

use self::leaves::Leaf;
use crate::{
    Rows,
    builder::{assemble, missing},
    format::{Format, Options, Wanted, check_block_size, check_not_pointer, has_extension},
    index::Index,
    merge::Rules,
    selection::Selection,
};

const MAX_FOOTER_BYTES: u64 = 256 << 20;
/// The rows decoded at a time. Most row groups are smaller, and then nothing is joined afterwards.
const BATCH_ROWS: usize = 1 << 21;

struct Parquet(Selection);

pub(crate) fn new(options: &TableOptions) -> Box<dyn Format> {
    Box::new(Parquet(Selection::new(&options.columns)))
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

struct Footer {
    metadata: ArrowReaderMetadata,
    leaves: Vec<Leaf>,
}

impl Footer {
    fn parse(bytes: &[u8]) -> Result<Self> {
        depth::check(bytes)?;
        let raw = Arc::new(ParquetMetaDataReader::decode_metadata(bytes).map_err(damaged_by)?);
        let open = |options| ArrowReaderMetadata::try_new(raw.clone(), options).map_err(damaged_by);
        let fields = open(ArrowReaderOptions::new())?.schema().fields().clone();
        let schema =
            arrow_schema::Schema::new(fields.iter().map(leaves::with_views).collect::<Vec<_>>());
        let (metadata, mut leaves) =
            (open(ArrowReaderOptions::new().with_schema(Arc::new(schema)))?, Vec::new());
        for field in metadata.schema().fields() {
            leaves::collect(
                field.data_type(),
                std::slice::from_ref(field.name()),
                Ok(Shape::SCALAR),
                &mut leaves,
            );
        }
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
    /// The leaf of each field.
    columns: Vec<usize>,
}

impl Prepared {
    fn of<'a>(wanted: &'a Wanted) -> Result<&'a Self> {
        wanted.index.prepared(|| {
            let footer = guarded(|| Footer::parse(&wanted.index.details))?;
            let names: Vec<_> = footer.leaves.iter().map(|leaf| leaf.path.join(".")).collect();
            let find = |name: &str| names.iter().position(|leaf| leaf == name);
            let columns =
                wanted.fields.iter().map(|field| find(&field.name)).collect::<Option<_>>();
            Ok(Self { footer, columns: columns.ok_or_else(|| wanted.mismatch(0))? })
        })
    }

    /// The row groups that hold `records`.
    fn groups(&self, records: &Range<u64>) -> Vec<RowGroup> {
        let (mut groups, mut start) = (Vec::new(), 0);
        for (index, metadata) in self.footer.metadata.metadata().row_groups().iter().enumerate() {
            let end = start + metadata.num_rows() as u64;
            if start.max(records.start) < end.min(records.end) {
                groups.push(RowGroup { index, records: start..end });
            }
            start = end;
        }
        groups
    }

    fn chunks(&self, records: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.groups(records).into_iter().flat_map(|group| {
            let group = self.footer.metadata.metadata().row_group(group.index);
            self.columns.iter().map(|&leaf| {
                let (start, len) = group.column(leaf).byte_range();
                start..start + len
            })
        })
    }
}

/// The column chunks that were fetched, by their offsets in the file and in that order.
struct Chunks(Vec<(u64, Bytes)>);

impl Chunks {
    fn rest_from(&self, offset: u64) -> parquet::errors::Result<Bytes> {
        let started = &self.0[..self.0.partition_point(|(start, _)| *start <= offset)];
        match started.last() {
            Some((start, bytes)) if offset - start <= bytes.len() as u64 => {
                Ok(bytes.slice((offset - start) as usize..))
            }
            _ => Err(outside()),
        }
    }
}

fn outside() -> ParquetError {
    ParquetError::EOF("a page lies outside its column".into())
}

impl Length for Chunks {
    fn len(&self) -> u64 {
        self.0.last().map_or(0, |(start, bytes)| start + bytes.len() as u64)
    }
}

impl ChunkReader for Chunks {
    type T = io::Cursor<Bytes>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        self.rest_from(start).map(io::Cursor::new)
    }

    fn get_bytes(&self, start: u64, len: usize) -> parquet::errors::Result<Bytes> {
        let rest = self.rest_from(start)?;
        if len <= rest.len() { Ok(rest.slice(..len)) } else { Err(outside()) }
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
    check_not_pointer(&tail)?;
    let len = match tail[..] {
        [.., a, b, c, d, b'P', b'A', b'R', b'1'] => u64::from(u32::from_le_bytes([a, b, c, d])),
        [.., b'P', b'A', b'R', b'E'] => {
            return Err(Error::data("encrypted Parquet is not supported"));
        }
        _ => {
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

impl Parquet {
    fn describe(&self, footer: &Footer, size: u64) -> Result<Index> {
        let (mut index, mut read) = (Index::default(), Vec::new());
        let mut names = std::collections::HashSet::new();
        for (leaf, Leaf { path, form, unit }) in footer.leaves.iter().enumerate() {
            let name = path.join(".");
            match form {
                _ if !names.insert(name.clone()) => {
                    index.warnings.push(format!("only the first column named {name:?} is read"));
                }
                Err(reason) => index.schema.left_out.push((name, reason.clone())),
                Ok((dtype, shape)) => {
                    if self.0.covers(&name) {
                        read.push((leaf, *dtype));
                    }
                    if dtype.is_none() {
                        index.untyped.push(name.clone());
                    }
                    if let Some(unit) = unit {
                        index.units.insert(name.clone(), unit.clone());
                    }
                    let dtype = dtype.or(self.0.dtype(&name)).unwrap_or(DType::F64);
                    index.schema.fields.push(Field::new(name, dtype, shape.clone()));
                }
            }
        }
        let summary = &mut index.summary;
        for group in
            footer.metadata.metadata().row_groups().iter().filter(|group| group.num_rows() != 0)
        {
            let (rows, mut bytes) = (u32::try_from(group.num_rows()).map_err(damaged_by)?, 0u64);
            for &(leaf, dtype) in &read {
                let (chunk, (start, len)) = (group.column(leaf), group.column(leaf).byte_range());
                if start + len > size || chunk.num_values() < rows.into() {
                    return Err(
                        damaged("a column does not fit the file").at_record(summary.records)
                    );
                }
                bytes = bytes.saturating_add(decoded_bytes(chunk, dtype));
            }
            check_block_size("a row group", bytes)
                .map_err(|error| error.at_record(summary.records))?;
            summary.blocks.push(rows.into());
            summary.records += u64::from(rows);
            summary.bytes += bytes;
        }
        Ok(index)
    }
}

impl Format for Parquet {
    fn wanted(&self) -> fn(&str) -> bool {
        // Hive and Athena write their files with no extension.
        |name| {
            !name.starts_with('_')
                && (!name.contains('.') || has_extension(name, &["parquet", "parq", "pq", "pqt"]))
        }
    }

    fn rules(&self) -> Rules<'_> {
        Rules { selection: Some(&self.0), ..Rules::default() }
    }

    fn scan(&self, mut cursor: Cursor, _: Options) -> Result<Index> {
        let details = read_footer(&mut cursor)?;
        let index = guarded(|| self.describe(&Footer::parse(&details)?, cursor.size()))?;
        Ok(Index { details, ..index })
    }

    fn locate(&self, wanted: &Wanted, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        ranges.extend(Prepared::of(wanted)?.chunks(&wanted.records));
        Ok(())
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        if wanted.fields.is_empty() {
            return Ok(assemble(wanted.rows(), &[], [], Vec::new()));
        }
        let prepared = Prepared::of(wanted)?;
        let (Footer { metadata, leaves }, groups) =
            (&prepared.footer, prepared.groups(&wanted.records));
        let starts = prepared.chunks(&wanted.records).map(|range| range.start);
        let mut chunks: Vec<_> =
            starts.zip(buffers.iter_mut().map(|b| std::mem::take(b).freeze())).collect();
        chunks.sort_by_key(|chunk| chunk.0);
        let decode = || {
            let mask =
                ProjectionMask::leaves(metadata.parquet_schema(), prepared.columns.iter().copied());
            let mut reader = ParquetRecordBatchReaderBuilder::new_with_metadata(
                Chunks(chunks),
                metadata.clone(),
            )
            .with_projection(mask)
            .with_row_groups(groups.iter().map(|group| group.index).collect())
            .with_batch_size(wanted.rows().min(BATCH_ROWS));
            let group_rows: u64 =
                groups.iter().map(|group| group.records.end - group.records.start).sum();
            if group_rows != wanted.rows() as u64 {
                let skipped = wanted.records.start - groups[0].records.start;
                reader = reader.with_offset(skipped as usize).with_limit(wanted.rows());
            }
            let (mut tables, mut faults, mut rows) = (Vec::new(), Vec::new(), 0);
            for batch in reader.build().map_err(damaged_by)? {
                let (batch, mut found) = (batch.map_err(damaged_by)?, Vec::new());
                let column = |(field, &leaf): (&crate::format::Selected, &usize)| {
                    let path = &leaves[leaf].path;
                    let top = batch
                        .column_by_name(&path[0])
                        .ok_or_else(|| damaged("a column is missing"))?;
                    leaves::column(top, &path[1..], &field.field, &mut found)
                };
                let columns = wanted.fields.iter().zip(&prepared.columns).map(column);
                let columns = columns.collect::<Result<Vec<_>>>()?;
                let mut part = assemble(batch.num_rows(), wanted.fields, columns, found);
                for fault in &mut part.faults {
                    fault.row += rows;
                }
                faults.append(&mut part.faults);
                tables.push(part.table);
                rows += batch.num_rows();
                if rows > wanted.rows() {
                    break;
                }
            }
            if rows != wanted.rows() {
                return Err(damaged("a row group has other rows than the footer says"));
            }
            Ok(Rows { table: Table::concat(tables)?, faults })
        };
        guarded(decode).or_else(|error| skip_block(wanted, error))
    }
}

/// Makes a bad record of each row of a damaged block, if the pipeline can skip that many.
fn skip_block(wanted: &Wanted, error: Error) -> Result<Rows> {
    let (rows, cause) = (wanted.rows(), error.message());
    if rows as u64 > wanted.skip_limit {
        let remedy = format!("copy it again, or lose this row group with skip_errors({rows})");
        return Err(Error::data(format!("{cause}; {remedy}"))
            .at_record(wanted.records.start)
            .caused_by(error));
    }
    let columns = wanted.fields.iter().map(|selected| missing(&selected.field, rows));
    let faults = (0..rows).map(|row| RowError::new(row, cause)).collect();
    Ok(assemble(rows, wanted.fields, columns, faults))
}

#[cfg(test)]
pub(crate) mod tests {
    use crate::testing::Opened;

    /// Written by pyarrow, in two row groups. See `fixtures/make.py`.
    pub const FILE: &[u8] = include_bytes!("../fixtures/types.parquet");

    #[test]
    fn nested_types_become_flat_fields() {
        let data = Opened::new("read_parquet", "", &[("a.parquet", FILE)]).unwrap();
        assert_eq!(data.job.manifest.shards[0].summary.blocks, [2, 1]);
        assert_eq!(
            data.schema(),
            "n: int32, word: str, image.bytes: bytes, image.path: str, tokens: int64[ragged], \
             point: float32[2], objects.box: int16[ragged, 2], price: float64, time: int64"
        );
        for (name, expected) in [
            ("n", ["1", "-", "300"]),
            ("word", ["a", "é", "a"]),
            ("image.bytes", ["x", "-", "yz"]),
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
        let error = Opened::error("read_parquet", "columns = ['nested']", &files);
        assert!(error.contains("\"nested\" cannot be read: it holds lists of lists"), "{error}");
        assert!(
            Opened::error("read_parquet", "", &[("a.parquet", &FILE[..500])]).contains("cut short")
        );
    }
}
