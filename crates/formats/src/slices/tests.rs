use std::{
    fs,
    io::Write,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use arrow_array::{ArrayRef, BinaryArray, Int64Array, ListArray, RecordBatch, types::Int32Type};
use forebay_plan::ErrorOrigin;
use parquet::{arrow::ArrowWriter, file::properties::WriterProperties};

use super::*;
use crate::{
    MAX_BLOCK_BYTES,
    format::check_block_size,
    numpy::tests::npy,
    testing::{IO, KEEP_CUT, Opened, block_on, gzip},
    tfrecord::tests::shard,
};

const MIB: usize = 1 << 20;

fn open(kind: &str, rest: &str, file: &[u8]) -> Opened {
    Opened::new(kind, rest, &[("shard", file)]).unwrap()
}

fn path(data: &Opened) -> &str {
    &data.job.manifest().shards[0].file.url
}

/// Checks that the slices of `records` are small and equal a read, and returns their lengths.
fn check_slices(data: &Opened, records: Range<u64>) -> Vec<usize> {
    let mut parts = Vec::new();
    for slice in data.slices(0, records.clone()).unwrap() {
        let Slice::Rows(rows) = slice.unwrap() else { panic!("nothing is damaged") };
        assert!(rows.table.held_bytes() < 4 * MIB, "{}", rows.table.held_bytes());
        parts.push(rows);
    }
    let lens = parts.iter().map(|rows| rows.table.rows).collect();
    assert!(Rows::concat(parts).unwrap() == data.read(0, records.clone()).unwrap(), "{records:?}");
    lens
}

/// The stored bytes that `work` reads.
fn bytes_read<T>(data: &Opened, work: impl FnOnce() -> T) -> usize {
    let before = data.storage.stats().bytes;
    work();
    (data.storage.stats().bytes - before) as usize
}

/// Changes a byte of the shard, as decay on a disk would: its version stays.
fn decay(data: &Opened, position: usize) {
    let modified = fs::metadata(path(data)).unwrap().modified().unwrap();
    let mut bytes = fs::read(path(data)).unwrap();
    bytes[position] ^= 1;
    let mut file = fs::File::create(path(data)).unwrap();
    file.write_all(&bytes).unwrap();
    file.set_modified(modified).unwrap();
}

/// The rows before the stream fails, and its error.
fn failure(slices: Slices) -> (usize, forebay_plan::Error) {
    let (mut rows, mut errors) = (0, Vec::new());
    for slice in slices {
        match slice {
            Ok(Slice::Rows(slice)) => rows += slice.table.rows,
            Ok(Slice::StartOver) => panic!("it should fail"),
            Err(error) => errors.push(error),
        }
    }
    assert_eq!(errors.len(), 1);
    (rows, errors.remove(0))
}

/// Many small records, with a cluster of large ones among them.
fn uneven_records() -> Vec<Vec<u8>> {
    let len = |number| if (9000..9020).contains(&number) { 300_000 } else { 10 };
    (0..20_000u32).map(|number| vec![number as u8; len(number)]).collect()
}

#[test]
fn records_come_in_slices_of_their_real_size() {
    let mut plain = shard(&uneven_records());
    // One record does not match its checksum.
    plain[3 * MIB] ^= 1;
    for file in [gzip(&plain), zstd::encode_all(&plain[..], 1).unwrap(), plain] {
        let data = open("read_tfrecord", "", &file);
        assert_eq!(check_slices(&data, 0..20_000).len(), 4);
        assert_eq!(data.read(0, 0..20_000).unwrap().faults.len(), 1);
        for records in [0..1, 9001..9019, 8999..19_999, 19_999..20_000] {
            check_slices(&data, records);
        }
        assert_eq!(data.slices(0, 5..5).unwrap().count(), 0);
        assert_eq!(bytes_read(&data, || data.slices(0, 0..20_000).unwrap().count()), file.len());
    }
}

#[test]
fn short_lines_that_make_wide_rows_come_in_small_slices() {
    let text: String = (0..4000).map(|line| format!("{{\"{}\": {line}}}\n", line % 200)).collect();
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(check_slices(&open("read_jsonl", "", &utf16), 0..4000).len(), 4);
}

#[test]
fn overlapping_parts_of_a_packed_file_are_read_in_one_pass() {
    let plain = shard(&uneven_records());
    let blocks =
        [19_990..20_000, 3..40, 0..5, 9010..9011, 6..7].map(|records| Block { shard: 0, records });
    let read = |data: &Opened| block_on(data.dataset.read(&blocks)).unwrap();
    let file = gzip(&plain);
    let packed = open("read_tfrecord", "", &file);
    assert!(read(&packed) == read(&open("read_tfrecord", "", &plain)));
    assert_eq!(bytes_read(&packed, || read(&packed)), file.len());
}

#[test]
fn the_last_slice_waits_for_the_checksum_unless_the_file_is_cut() {
    let file = gzip(&shard(&uneven_records()));
    let data = open("read_tfrecord", "", &file);
    decay(&data, file.len() - 6);
    let (rows, error) = failure(data.slices(0, 0..20_000).unwrap());
    assert!((9000..20_000).contains(&rows) && error.message().contains("damaged"), "{error}");
    assert_eq!(error.path(), Some(path(&data)));

    let data = open("read_tfrecord", KEEP_CUT, &file[..file.len() - 100]);
    check_slices(&data, 0..data.job.manifest().records());
}

/// Row groups of these many rows, each with a number, a list and `len(row)` bytes.
fn parquet_file(groups: &[i64], len: impl Fn(i64) -> usize) -> Vec<u8> {
    let batch = |rows: i64| {
        let lists = (0..rows).map(|row| (row % 7 != 0).then(|| vec![Some(1); row as usize % 5]));
        let bytes = (0..rows).map(|row| vec![row as u8; len(row)]);
        let columns: [(&str, ArrayRef); 3] = [
            ("id", Arc::new(Int64Array::from_iter_values(0..rows))),
            ("list", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists))),
            ("bytes", Arc::new(BinaryArray::from_iter_values(bytes))),
        ];
        RecordBatch::try_from_iter(columns).unwrap()
    };
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_data_page_row_count_limit(500)
        .set_write_batch_size(500);
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch(groups[0]).schema(), Some(properties.build()))
            .unwrap();
    for &rows in groups {
        writer.write(&batch(rows)).unwrap();
        writer.flush().unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn a_row_group_is_read_page_by_page() {
    let file = parquet_file(&[10, 20_000], |_| 1000);
    let data = open("read_parquet", "", &file);
    assert_eq!(check_slices(&data, 10..20_010).len(), 10);
    assert!(!data.slices(0, 10..20_010).unwrap().may_start_over());
    let streamed = bytes_read(&data, || data.slices(0, 10..20_010).unwrap().count());
    assert_eq!(streamed, bytes_read(&data, || data.read(0, 10..20_010)));
    assert!(bytes_read(&data, || data.slices(0, 10..20_010).unwrap().next()) < 4 * MIB);

    let whole = data.read(0, 0..20_010).unwrap();
    for rows in [0..100, 12_345..17_000, 20_009..20_010] {
        let records = rows.start.into()..rows.end.into();
        check_slices(&data, records.clone());
        assert!(data.read(0, records).unwrap() == whole.slice(rows).unwrap());
    }
    assert!(bytes_read(&data, || data.read(0, 0..100)) < 2 * MIB);
}

#[test]
fn each_row_group_has_its_own_size() {
    let file = parquet_file(&[3000, 2000], |row| if row < 2000 { 10 } else { 3000 });
    let data = open("read_parquet", "", &file);
    let blocks = [0..3000, 3000..5000].map(|records| Block { shard: 0, records });
    let decoded = block_on(data.dataset.decoded_sizes(&blocks)).unwrap();
    let most = block_on(data.dataset.read_sizes(&blocks)).unwrap();
    for (number, block) in blocks.into_iter().enumerate() {
        let stored = bytes_read(&data, || data.read(0, block.records.clone())) as u64;
        let held = data.read(0, block.records).unwrap().table.held_bytes() as u64;
        assert!((held * 3 / 4..held * 3 / 2).contains(&decoded[number]), "{decoded:?}: {held}");
        assert!(most[number] >= stored + held, "{most:?}: {stored} + {held}");
    }
}

#[test]
fn a_damaged_row_group_starts_over_as_bad_records_if_they_can_be_skipped() {
    let mut file = parquet_file(&[6000], |_| 1000);
    // Over a page of bytes, so that a header is among them.
    file[4 * MIB..5 * MIB].fill(0xff);
    let skip = |limit| format!("[[stage]]\nkind = 'skip_errors'\nlimit = {limit}");

    let data = open("read_parquet", &skip(6000), &file);
    let mut slices = data.slices(0, 0..6000).unwrap();
    assert!(slices.may_start_over());
    assert!(matches!(slices.next(), Some(Ok(Slice::Rows(rows))) if rows.faults.is_empty()));
    let rows = slices.join().unwrap();
    assert_eq!(rows.faults.len(), 6000);
    assert!(rows == data.read(0, 0..6000).unwrap());

    let data = open("read_parquet", &skip(5999), &file);
    let (_, error) = failure(data.slices(0, 0..6000).unwrap());
    assert_eq!(error.to_string(), data.read(0, 0..6000).unwrap_err().to_string());
}

#[test]
fn a_storage_fault_is_not_taken_for_damage() {
    let skip = "[[stage]]\nkind = 'skip_errors'\nlimit = 20000";
    for (kind, file, records) in [
        ("read_parquet", parquet_file(&[6000], |_| 1000), 6000),
        ("read_tfrecord", gzip(&shard(&uneven_records())), 20_000),
        ("read_numpy", npz(&[("x", &npy("'|u1'", false, "(9,)", &[0; 9]))]), 9),
    ] {
        let data = open(kind, skip, &file);
        // Opening a stream must not read, since it runs on an async thread.
        assert_eq!(bytes_read(&data, || data.slices(0, 0..records)), 0, "{kind}");
        let slices = data.slices(0, 0..records).unwrap();
        fs::write(path(&data), "something else").unwrap();
        let (_, error) = failure(slices);
        assert_eq!(error.origin(), Some(ErrorOrigin::Storage), "{error}");
        assert!(error.message().starts_with("the file was changed"), "{error}");
    }
}

/// A deflated archive of these arrays.
fn npz(arrays: &[(&str, &[u8])]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut archive = rawzip::ZipArchiveWriter::new(&mut file);
    for (name, array) in arrays {
        let name = format!("{name}.npy");
        let entry =
            archive.new_file(name.as_str()).compression_method(rawzip::CompressionMethod::DEFLATE);
        let (mut entry, config) = entry.start().unwrap();
        let encoder = flate2::write::DeflateEncoder::new(&mut entry, flate2::Compression::none());
        let mut writer = config.wrap(encoder);
        writer.write_all(array).unwrap();
        let (encoder, descriptor) = writer.finish().unwrap();
        encoder.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap();
    file
}

#[test]
fn arrays_are_inflated_side_by_side() {
    let values = Vec::from_iter(0..251).repeat(80_000);
    let wide = npy("'|u1'", false, "(5000, 4016)", &values);
    let narrow = npy("'>u2'", false, "(5000,)", &values[..10_000]);
    let archive = npz(&[("wide", &wide), ("narrow", &narrow)]);
    for file in [&archive, &zstd::encode_all(&wide[..], 1).unwrap(), &wide] {
        let data = open("read_numpy", "", file);
        assert_eq!(check_slices(&data, 0..5000).len(), 10);
        let part = data.slices(0, 1234..2000).unwrap().join().unwrap();
        assert!(part == data.read(0, 0..5000).unwrap().slice(1234..2000).unwrap());
        assert!(bytes_read(&data, || check_slices(&data, 0..10)) < MIB);
    }
    let data = open("read_numpy", "", &archive);
    decay(&data, MIB);
    let (rows, error) = failure(data.slices(0, 0..5000).unwrap());
    assert!(rows < 5000 && error.message().contains("wrong checksum"), "{error}");
}

#[test]
fn a_stream_from_a_server_is_opened_on_the_runtime_and_read_off_it() {
    let array = npy("'|u1'", false, "(5000, 1004)", &Vec::from_iter(0..251).repeat(20_000));
    for (kind, file, records) in [
        ("read_parquet", parquet_file(&[20_000], |_| 1000), 0..20_000),
        ("read_parquet", parquet_file(&[10, 3000], |_| 1000), 2000..3000),
        ("read_tfrecord", gzip(&shard(&uneven_records())), 0..20_000),
        ("read_tfrecord", shard(&uneven_records()), 10..9015),
        ("read_numpy", npz(&[("x", &array), ("y", &array)]), 0..5000),
    ] {
        let served = Opened::served(kind, &file).unwrap();
        let block = Block { shard: 0, records: records.clone() };
        let slices = IO.block_on(served.dataset.slices(block)).unwrap();
        assert!(
            slices.join().unwrap() == open(kind, "", &file).read(0, records).unwrap(),
            "{kind}"
        );
    }
}

#[test]
fn blocks_past_a_limit_are_refused() {
    let empty_rows = |rows: u64| npy("'|u1'", false, &format!("({rows}, 0)"), &[]);
    for file in [npz(&[("x", &empty_rows(1 << 32))]), gzip(&empty_rows(1 << 32))] {
        let error = Opened::error("read_numpy", "", &[("shard", &file)]);
        assert!(error.contains("over the limit of 4294967295; write smaller ones"), "{error}");
    }
    let data = open("read_numpy", "", &gzip(&empty_rows(u32::MAX.into())));
    assert_eq!(data.job.manifest().records(), u64::from(u32::MAX));
    assert!(check_block_size("it", MAX_BLOCK_BYTES).is_ok());
    let error = check_block_size("it", MAX_BLOCK_BYTES + 1).unwrap_err();
    assert!(error.message().contains("over 256"), "{error}");
}

#[test]
fn a_scan_counts_each_stored_byte_once() {
    let plain = shard(&uneven_records());
    for (kind, file) in [
        ("read_tfrecord", gzip(&plain)),
        ("read_tfrecord", plain),
        ("read_parquet", parquet_file(&[100], |_| 1000)),
    ] {
        let (data, progress) = (open(kind, "", &file), Arc::new(AtomicU64::new(7)));
        let (source, shard) = (data.job.plan.source(), &data.job.manifest().shards[0]);
        block_on(crate::scan_counting(&data.storage, source, &shard.file, progress.clone()))
            .unwrap();
        assert_eq!(progress.load(Relaxed), 7 + file.len() as u64, "{kind}");
    }
}
