//! Any text is refused as a condition, or is evaluated as its statistics decide.
//!
//! Run `cargo +nightly fuzz run --fuzz-dir .fuzz condition`.
#![cfg_attr(fuzzing, no_main)]

use forebay_columns::{Bounds, Dense, Statistics, Strings, Table, Views};
use forebay_condition::Condition;
use forebay_plan::DType;

fn statistics(name: &str) -> Option<Statistics> {
    let (dtype, nulls, bounds) = match name {
        "n" => (DType::I64, 0, Bounds::Integers(0, i64::MAX.into())),
        "x" => (DType::F32, 1, Bounds::Floats(0.5, 0.5)),
        _ => (DType::Str, 0, Bounds::Bytes("".into(), "été".into())),
    };
    Some(Statistics { dtype, rows: 2, nulls: Some(nulls), bounds: Some(bounds) })
}

fn check(text: &[u8]) {
    let Ok(condition) = Condition::parse(&String::from_utf8_lossy(text)) else { return };
    let mut table = Table::new(2);
    table.set("n", Dense::copy_of(&[0, i64::MAX]));
    table.set("x", Dense::copy_of(&[0.5, f32::NAN]));
    let views = Views::copy_of(["", "été"].map(str::as_bytes).into_iter());
    table.set("s", Strings { dtype: DType::Str, views });
    if let (Ok(kept), Some(decision)) = (condition.evaluate(&table), condition.decide(&statistics))
    {
        assert_eq!(kept, Ok(vec![decision; 2]));
    }
}

forebay_fuzz::main!(check);
