//! Any bytes are refused as an Example, or read the same whether or not their keys are predicted.
//!
//! Run `cargo +nightly fuzz run --fuzz-dir .fuzz example`.
#![no_main]

use std::sync::{LazyLock, atomic::AtomicUsize};

use forebay_columns::{RowError, Strings, Table, Views};
use forebay_plan::{DType, Field, Pipeline, RecordId, Schema};
use forebay_transforms::{Context, Program, resolve};

const INFERRED: &str = "source.kind = 'read_tfrecord'\n[[stage]]\nkind = 'parse_example'\n";
const FEATURES: &str = "
    features.i = { dtype = 'int64', default = 1 }
    features.f = { dtype = 'float32', default = 1 }
    features.b = { dtype = 'bytes', default = 'none' }
    features.p = { dtype = 'int64', shape = [2], default = 1 }
    features.I = { dtype = 'int64', ragged = true }
    features.F = { dtype = 'float32', ragged = true }
    features.B = { dtype = 'bytes', ragged = true }
    features.iiiiiiiiiiiiii = { dtype = 'int64', default = 1 }";

/// Kept between inputs as a worker keeps it, so that its predictions come from other records.
static PROGRAM: LazyLock<Program> =
    LazyLock::new(|| compile(&Pipeline::from_toml(&[INFERRED, FEATURES].concat()).unwrap()));
static OPEN: LazyLock<Pipeline> = LazyLock::new(|| Pipeline::from_toml(INFERRED).unwrap());

fn compile(pipeline: &Pipeline) -> Program {
    Program::compile(pipeline, &Schema::new(vec![Field::scalar("record", DType::Bytes)])).unwrap()
}

/// One record, with `slack` bytes after it. The fast paths need some to read ahead.
fn table(record: &[u8], slack: usize) -> Table {
    let buffer = [record, &vec![0x0a; slack]].concat();
    let views = Views::packed(buffer.into(), [record.len()]);
    let mut table = Table::new(1);
    table.set("record", Strings { dtype: DType::Bytes, views });
    table
}

fn parse(program: &Program, table: Table) -> Result<Table, RowError> {
    let records = &[RecordId { number: 0, repeat: 0 }];
    program.run(table, &Context { seed: 0, epoch: 0, records, progress: &AtomicUsize::new(0) })
}

libfuzzer_sys::fuzz_target!(|record: &[u8]| {
    let general = parse(&PROGRAM, table(record, 0));
    for _ in 0..2 {
        assert_eq!(parse(&PROGRAM, table(record, 200)), general);
    }
    // Features inferred from a record must fit that record.
    if let Ok(resolved) = resolve(&OPEN, &table(record, 0)) {
        parse(&compile(&resolved), table(record, 200)).unwrap();
    }
});
