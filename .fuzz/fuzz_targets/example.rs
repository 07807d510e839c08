//! Any bytes are refused as an Example, or read the same whether or not their keys are predicted.
//!
//! Run `cargo +nightly fuzz run --fuzz-dir .fuzz example`.
#![cfg_attr(fuzzing, no_main)]

use std::sync::{LazyLock, atomic::AtomicUsize};

use forebay_columns::{RowError, Strings, Table, Views};
use forebay_plan::{DType, Field, Plan, RecordId, Schema};
use forebay_transforms::{Context, Program, infer_features};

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
    LazyLock::new(|| compile(&Plan::from_toml(&[INFERRED, FEATURES].concat()).unwrap()));
static TO_INFER: LazyLock<Plan> = LazyLock::new(|| Plan::from_toml(INFERRED).unwrap());

fn compile(plan: &Plan) -> Program {
    Program::compile(plan, &Schema::new(vec![Field::scalar("record", DType::Bytes)])).unwrap()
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
    let records = &[RecordId::new(0)];
    program.run(table, &Context { seed: 0, epoch: 0, records, progress: &AtomicUsize::new(0) })
}

fn check(record: &[u8]) {
    let general = parse(&PROGRAM, table(record, 0));
    for _ in 0..2 {
        assert_eq!(parse(&PROGRAM, table(record, 200)), general);
    }
    // Features inferred from a record must fit that record.
    if let Ok(features) = infer_features(&TO_INFER, &table(record, 0)) {
        let plan = TO_INFER.with_features(features).unwrap();
        parse(&compile(&plan), table(record, 200)).unwrap();
    }
}

forebay_fuzz::main!(check);
