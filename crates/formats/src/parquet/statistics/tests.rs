use forebay_plan::Block;

use super::*;
use crate::testing::{Opened, block_on};

/// Written by pyarrow, in two row groups of two rows. See `fixtures/make.py`.
const FILE: &[u8] = include_bytes!("../../../fixtures/statistics.parquet");
const CONVERTED: &[u8] = include_bytes!("../../../fixtures/converted.parquet");

fn open(arguments: &str, file: &[u8]) -> Opened {
    Opened::new("read_parquet", arguments, &[("a.parquet", file)]).unwrap()
}

/// Each field's name, bounds and nulls.
fn described(data: &Opened, records: std::ops::Range<u64>) -> Vec<String> {
    let describe = |(name, known): (String, Statistics)| {
        assert_eq!(known.dtype, data.job.manifest().schema.field(&name).unwrap().dtype);
        let bounds = match known.bounds {
            None => "?".into(),
            Some(Bounds::Integers(least, greatest)) => format!("{least}..{greatest}"),
            Some(Bounds::Floats(least, greatest)) => format!("{least:?}..{greatest:?}"),
            Some(Bounds::Bytes(least, greatest)) => {
                format!("{}..{}", least.escape_ascii(), greatest.escape_ascii())
            }
        };
        format!("{name} {bounds} {}", known.nulls.map_or("?".into(), |nulls| nulls.to_string()))
    };
    let statistics = block_on(data.dataset.statistics(&Block { shard: 0, records }));
    statistics.unwrap().into_iter().map(describe).collect()
}

#[test]
fn a_row_group_tells_only_what_is_certain() {
    let data = open("", FILE);
    assert_eq!(
        described(&data, 0..2),
        [
            "n -5..7 0",
            "id 1..18446744073709551615 0",
            "x 0.10000000149011612..0.10000000149011612 ?",
            "half -1.5..2.0 ?",
            "ok 1..1 0",
            "word z..\\xc3\\xa9 0",
            "raw a..\\xff 0",
            "image.width 3..3 ?",
            "price ? ?",
            "time 1000..2000 0",
            "nothing ? 2",
        ]
    );
    assert_eq!(data.column("time")[..2], ["1000", "2000"]);
    let second = described(&data, 3..4);
    for expected in ["n 300..300 1", "x ? 2", "half ? ?", "word ? 0"] {
        assert!(second.iter().any(|found| found == expected), "{expected}: {second:?}");
    }
}

#[test]
fn other_blocks_have_none() {
    assert!(described(&open("", FILE), 1..3).is_empty());
    assert!(described(&open("", FILE), 1..1).is_empty());
    assert!(described(&open("", crate::parquet::tests::FILE), 0..2).is_empty());
    let text = Opened::new("read_csv", "", &[("a.csv", b"n\n1\n")]).unwrap();
    assert!(described(&text, 0..1).is_empty());
}

#[test]
fn bounds_are_converted_unless_a_value_may_not_fit() {
    let data = open("columns = { n = 'int8', id = 'float32', x = 'int64', raw = 'str' }", FILE);
    assert_eq!(described(&data, 0..2), ["n -5..7 0", "id 1.0..1.8446744073709552e19 0"]);
    assert_eq!(described(&data, 2..4), ["id 9007199254740992.0..9007199254740992.0 0", "x ? 2"]);

    let files = [("a.parquet", FILE), ("b.parquet", CONVERTED)];
    let merged = Opened::new("read_parquet", "columns = ['n']", &files).unwrap();
    assert_eq!(described(&merged, 0..2), ["n -5.0..7.0 0"]);
}

#[test]
fn times_that_are_stored_in_another_form_have_no_bounds() {
    let data = open("columns = ['day', 'old_time']", CONVERTED);
    assert_eq!(data.column("day"), ["86400000", "172800000"]);
    let found = described(&data, 0..2);
    assert!(found[0] == "day ? 0" && found.iter().all(|field| !field.contains("..")), "{found:?}");
}

#[test]
fn the_order_of_old_writers_holds_only_for_signed_integers() {
    let old = Stored::int32(Some(-1), Some(1), None, Some(0), true);
    let unsigned = ColumnOrder::TYPE_DEFINED_ORDER(SortOrder::UNSIGNED);
    assert!(is_ordered(&old, ColumnOrder::UNDEFINED, DType::I32));
    assert!(!is_ordered(&old, unsigned, DType::U32));
    let new = Stored::byte_array(Some("a".into()), Some("b".into()), None, Some(0), false);
    assert!(is_ordered(&new, unsigned, DType::Str));
    assert!(!is_ordered(&new, ColumnOrder::UNDEFINED, DType::Str));
    assert!(!is_ordered(&new, ColumnOrder::UNKNOWN, DType::Str));
}
