//! Damaged files of every format give rows or an error that names the file, and never a panic.

use forebay_plan::ErrorKind;

use crate::{
    arrow, csv, jsonl, numpy, parquet,
    testing::{KEEP_CUT, Opened, cell, gzip},
    tfrecord, tokens, webdataset,
};

const ROUNDS: usize = 150;

fn survive(kind: &str, args: &str, original: &[u8]) {
    survive_beside(kind, args, ("shard", original), None);
}

/// Damages one file, and leaves any `other` of the data set as it is.
fn survive_beside(
    kind: &str,
    args: &str,
    (name, original): (&str, &[u8]),
    other: Option<(&str, &[u8])>,
) {
    let mut state = original.len() as u64;
    let mut random = |below: usize| {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % below
    };
    let mut survivors = 0;
    for round in 0..ROUNDS {
        let mut bytes = original.to_vec();
        for _ in 0..=random(3) {
            let (position, other) = (random(bytes.len()), bytes[random(bytes.len())]);
            match random(8) {
                0 => bytes.truncate(position + 1),
                1 => bytes.insert(position, other),
                2..5 => bytes[position] ^= 1 << random(8),
                _ => bytes[position] = other,
            }
        }
        let read = || {
            let rest = format!("{args}\n{}", if round % 2 == 0 { KEEP_CUT } else { "" });
            let files: Vec<_> = [(name, &bytes[..])].into_iter().chain(other).collect();
            let data = Opened::new(kind, &rest, &files)?;
            let shard = files.len() - 1;
            let records = data.job.manifest().records().min(1000);
            for range in [0..records, records / 2..records] {
                let streamed = data.slices(shard, range.clone())?.collect::<Result<Vec<_>, _>>();
                let rows = data.read(shard, range.clone())?;
                streamed.expect("what can be read can be streamed");
                assert_eq!(rows.table.rows, range.count());
                for (_, column) in &rows.table.columns {
                    assert_eq!(column.rows(), rows.table.rows);
                    for row in 0..column.rows() {
                        cell(column, row);
                    }
                }
            }
            Ok::<_, forebay_plan::Error>(())
        };
        match read() {
            Ok(()) => survivors += 1,
            Err(error) => assert!(
                (error.kind() == ErrorKind::Data && error.path().is_some())
                    || error.kind() == ErrorKind::Pipeline,
                "{kind}, round {round}: {error:?}"
            ),
        }
    }
    assert!(survivors > 0, "{kind} never got as far as reading");
}

#[test]
fn record_files() {
    let shard = tfrecord::tests::shard(&tfrecord::tests::records()[..20]);
    survive("read_tfrecord", "", &shard);
    survive("read_tfrecord", "", &gzip(&shard));
    survive("read_webdataset", "", &webdataset::tests::archive());
}

#[test]
fn arrays_and_tables() {
    survive("read_numpy", "", &numpy::tests::npy("'>u2'", true, "(3, 2, 2)", &[7; 24]));
    for archive in numpy::tests::ARCHIVES {
        survive("read_numpy", "columns = ['name', 'x']", archive);
    }
    survive("read_parquet", "", parquet::tests::FILE);
}

#[test]
fn arrow_and_nested_columns() {
    let json = "json_fields = ['image', 'nested', 'objects']";
    survive("read_parquet", json, parquet::tests::FILE);
    for file in arrow::tests::FILES {
        survive("read_arrow", "", file);
        survive("read_arrow", json, file);
    }
}

#[test]
fn token_files() {
    let [index, data] = tokens::tests::PAIR;
    for args in ["", "length = 2"] {
        survive_beside("read_tokens", args, index, Some(data));
    }
    survive("read_tokens", "length = 2", &tokens::tests::llm_c(&[7; 9]));
    survive("read_tokens", "length = 2", &numpy::tests::npy("'<i8'", false, "(5,)", &[0; 40]));
    survive("read_tokens", "dtype = 'uint32'\nlength = 2", &[7; 40]);
}

#[test]
fn text() {
    survive("read_csv", "", csv::tests::CLEAN.as_bytes());
    survive(
        "read_csv",
        "",
        &Vec::from_iter(csv::tests::CLEAN.encode_utf16().flat_map(u16::to_le_bytes)),
    );
    survive("read_jsonl", "", jsonl::tests::CLEAN.as_bytes());
    survive("read_jsonl", "", jsonl::tests::indented_array().as_bytes());
    survive("read_text", "encoding = 'shift_jis'", b"\x93\xfa\x96\x7b\nsome more\n");
    survive("read_text", "", "é\r\n\nsome more\rtext\n".as_bytes());
}
