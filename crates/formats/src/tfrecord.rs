//! TFRecord: each record is its length, a checksum of that, the payload and its checksum.

use forebay_columns::{Buffer, RowError, Strings, Table, View, Views};
use forebay_plan::{DType, Error, Field, Result, Schema};
use forebay_storage::Cursor;

use crate::{
    Rows,
    format::{Format, Options, Wanted, check_record_size, has_extension},
    index::{Index, Offsets},
    input::{Input, Stream},
    magic::{tfrecord_checksum, tfrecord_payload_len},
};

const HEADER: usize = 12;
const FOOTER: usize = 4;

struct TfRecord;

pub(crate) fn new() -> Box<dyn Format> {
    Box::new(TfRecord)
}

pub(crate) fn schema() -> Schema {
    Schema::new(vec![Field::scalar("record", DType::Bytes)])
}

impl Format for TfRecord {
    fn schema(&self) -> Option<Schema> {
        Some(schema())
    }

    fn wanted(&self) -> fn(&str) -> bool {
        // Shards go by many names, so only the usual companions are left out.
        |name| !has_extension(name, &["json", "txt", "md", "pbtxt", "idx", "index", "csv", "yaml"])
    }

    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index> {
        let mut input = Input::new(cursor, |head| tfrecord_payload_len(head).is_some())?;
        let (mut offsets, mut header) = (Offsets::default(), [0; HEADER]);
        let end = loop {
            let (start, record) = (input.position(), offsets.records());
            let count = input.read(&mut header)?;
            if count == HEADER {
                let Some(len) = tfrecord_payload_len(&header) else {
                    if !options.truncated || record == 0 {
                        return Err(broken(record, start));
                    }
                    input.skip(u64::MAX)?;
                    break start;
                };
                check_record_size(len).map_err(|error| error.at_record(record))?;
                if input.skip(len + FOOTER as u64)? {
                    offsets.push(start);
                    continue;
                }
            }
            break start;
        };
        input.index(offsets, end, schema(), options)
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let (views, faults) = payloads(wanted, &mut buffers[0])?;
        let mut table = Table::new(views.len());
        if let [record] = wanted.fields {
            let column = Strings { dtype: record.field.dtype, views }.into();
            table.columns = vec![(record.name.clone(), column)];
        }
        Ok(Rows { table, faults })
    }
}

/// A block's records, and those that fail their checksum, which are left empty.
pub(crate) fn payloads(wanted: &Wanted, buffer: &mut Buffer) -> Result<(Views, Vec<RowError>)> {
    let buffer = std::mem::take(buffer);
    let (bytes, first) = (&buffer[..], wanted.records.start);
    let (mut views, mut faults) = (Vec::with_capacity(wanted.rows()), Vec::new());
    let mut position = 0;
    for record in first - wanted.skipped()..wanted.records.end {
        let start = position + HEADER;
        let end = tfrecord_payload_len(&bytes[position..])
            .filter(|len| len.saturating_add((start + FOOTER) as u64) <= bytes.len() as u64)
            .ok_or_else(|| wanted.mismatch(record))? as usize
            + start;
        position = end + FOOTER;
        if record < first {
            continue;
        }
        if tfrecord_checksum(&bytes[start..end]) == bytes[end..position] {
            views.push(View::new(0, start..end));
        } else {
            faults.push(RowError::new(views.len(), "the record does not match its checksum"));
            views.push(View::new(0, 0..0));
        }
    }
    Ok((Views { buffers: vec![buffer.freeze()], views }, faults))
}

fn broken(record: u64, offset: u64) -> Error {
    Error::data(if record == 0 {
        "this is not a TFRecord file, or its start is damaged; check the paths".into()
    } else {
        format!(
            "the length at byte {offset} does not match its checksum; copy the file again, or keep \
             its readable start with skip_errors(truncated=True)"
        )
    })
    .at_record(record)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::testing::{KEEP_CUT, Opened, gzip, strings};

    pub fn shard(records: &[Vec<u8>]) -> Vec<u8> {
        let frame = |record: &Vec<u8>| {
            let len = (record.len() as u64).to_le_bytes();
            [&len[..], &tfrecord_checksum(&len), record, &tfrecord_checksum(record)].concat()
        };
        records.iter().flat_map(frame).collect()
    }

    pub fn records() -> Vec<Vec<u8>> {
        (0..70).map(|n| vec![n as u8; n * 7]).collect()
    }

    #[test]
    fn any_range_reads_back() {
        let records = records();
        let data =
            Opened::new("read_tfrecord", "", &[("a", &shard(&records)), ("b", b"")]).unwrap();
        assert_eq!(data.job.manifest().records(), 70);
        for range in [0..70, 5..5, 17..18, 31..66, 69..70] {
            let rows = data.read(0, range.clone()).unwrap();
            assert_eq!(strings(&rows, "record"), records[range.start as usize..range.end as usize]);
        }
    }

    #[test]
    fn compression_is_recognised_by_content() {
        let (records, bytes) = (records(), shard(&records()));
        let (head, tail) = bytes.split_at(1000);
        let mut zlib = Vec::new();
        let mut encoder = flate2::read::ZlibEncoder::new(&bytes[..], Default::default());
        std::io::copy(&mut encoder, &mut zlib).unwrap();
        let zstd = [head, tail].map(|part| zstd::encode_all(part, 1).unwrap()).concat();
        let padded = [gzip(head), gzip(b""), gzip(tail), vec![0; 100]].concat();
        for packed in [padded, zlib, zstd] {
            let data = Opened::new("read_tfrecord", "", &[("a", &packed)]).unwrap();
            assert_eq!(data.job.manifest().shards[0].summary.blocks, [70]);
            assert_eq!(strings(&data.read(0, 0..70).unwrap(), "record"), records);
            assert_eq!(strings(&data.read(0, 33..40).unwrap(), "record"), records[33..40]);

            let cut = [("a", &packed[..packed.len() * 3 / 4])];
            assert!(Opened::error("read_tfrecord", "", &cut).contains("cut short"));
            let kept = Opened::new("read_tfrecord", KEEP_CUT, &cut).unwrap();
            let count = kept.job.manifest().records();
            assert!((1..70).contains(&count));
            assert_eq!(
                strings(&kept.read(0, 0..count).unwrap(), "record"),
                records[..count as usize]
            );
        }
        // This length begins with gzip's magic number.
        let lookalike = Opened::new("read_tfrecord", "", &[("a", &shard(&[vec![7; 0x8b1f]]))]);
        assert_eq!(lookalike.unwrap().job.manifest().records(), 1);
    }

    #[test]
    fn a_flipped_payload_bit_costs_one_record() {
        let mut bytes = shard(&records());
        bytes[16 + HEADER] ^= 1;
        let rows = Opened::new("read_tfrecord", "", &[("a", &bytes)]).unwrap().read(0, 0..70);
        let rows = rows.unwrap();
        assert_eq!(rows.faults.iter().map(|fault| fault.row).collect::<Vec<_>>(), [1]);
        assert_eq!(strings(&rows, "record")[2..], records()[2..]);
    }

    #[test]
    fn a_cut_shard_fails_unless_accepted() {
        let bytes = shard(&records());
        let files = [("cut", &bytes[..bytes.len() - 3])];
        let error = Opened::new("read_tfrecord", "", &files).err().unwrap();
        assert!(error.path().unwrap().ends_with("cut") && error.record() == Some(69), "{error}");
        let data = Opened::new("read_tfrecord", KEEP_CUT, &files).unwrap();
        let summary = &data.job.manifest().shards[0].summary;
        assert_eq!((summary.records, summary.lost_bytes), (69, 69 * 7 + 13));
    }
}
