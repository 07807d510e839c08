use forebay_columns::{Arrays, Bounds, Column, Dense, Element, Ragged, Shapes, Strings, Views};
use forebay_plan::ErrorKind;
use half::{bf16, f16};

use super::*;

pub fn numbers<T: Element>(values: &[Option<T>]) -> Column {
    let filled: Vec<_> = values.iter().map(|value| value.unwrap_or(T::zeroed())).collect();
    let nulls = Some(values.iter().map(Option::is_none).collect());
    Column { nulls, ..Dense::copy_of(&filled).into() }
}

pub fn booleans(values: &[Option<bool>]) -> Column {
    let bytes: Vec<_> = values.iter().map(|value| u8::from(*value == Some(true))).collect();
    let nulls = Some(values.iter().map(Option::is_none).collect());
    Column { nulls, ..Dense { dtype: DType::Bool, ..Dense::copy_of(&bytes) }.into() }
}

pub fn strings(dtype: DType, values: &[Option<&str>]) -> Column {
    let views = Views::copy_of(values.iter().map(|value| value.unwrap_or("").as_bytes()));
    let nulls = Some(values.iter().map(Option::is_none).collect());
    Column { nulls, ..Strings { dtype, views }.into() }
}

/// Four rows, of which the last is mostly missing.
fn table() -> Table {
    let mut table = Table::new(4);
    table.set("n", numbers(&[Some(1_i32), Some(-7), Some(0), None]));
    table.set("big", Dense::copy_of(&[u64::MAX, (1 << 53) + 1, 1 << 53, 0]));
    table.set("x", numbers(&[Some(0.1_f32), Some(0.7), Some(f32::NAN), None]));
    table.set("half", Dense::copy_of(&[0.1, f32::INFINITY, 0.0, 1.0].map(f16::from_f32)));
    table.set("brain", Dense::copy_of(&[0.1, 0.2, 0.3, 0.4].map(bf16::from_f32)));
    table.set("ok", booleans(&[Some(true), Some(false), Some(true), None]));
    let texts = [Some("Été"), Some(" 50% it's\n"), Some(""), None];
    table.set("text", strings(DType::Str, &texts));
    table.set("image/class/text", strings(DType::Bytes, &texts));
    table.set("image.path", strings(DType::Str, &[Some("a.jpg"), Some("b.png"), None, None]));
    table.set("blank", strings(DType::Str, &[None; 4]));
    let items = Box::new(strings(DType::Str, &[Some("cat"), None, Some("dog")]));
    let tags = Ragged { offsets: vec![0, 2, 3, 3, 3], items };
    table.set("tags", Column { nulls: Some(vec![false, false, false, true]), ..tags.into() });
    table.set("pair", Dense { shape: vec![4, 2], ..Dense::copy_of(&[1_u8, 2, 3, 4, 5, 6, 7, 1]) });
    table
}

fn kept_in(table: &Table, text: &str) -> Vec<usize> {
    let condition = Condition::parse(text).unwrap_or_else(|error| panic!("{error}"));
    let kept = condition.evaluate(table).unwrap().unwrap();
    assert_eq!(kept.len(), table.rows);
    (0..table.rows).filter(|&row| kept[row]).collect()
}

fn assert_kept(cases: &[(&str, &[usize])]) {
    for (text, rows) in cases {
        assert_eq!(kept_in(&table(), text), *rows, "{text}");
    }
}

fn mistake(text: &str) -> String {
    let result = Condition::parse(text).and_then(|condition| condition.evaluate(&table()));
    let error = result.expect_err("it should be refused");
    assert_eq!(error.kind(), ErrorKind::Pipeline);
    error.to_string()
}

#[test]
fn logic_has_three_values() {
    assert_kept(&[
        ("ok", &[0, 2]),
        ("not ok", &[1]),
        ("ok IS NOT TRUE", &[1, 3]),
        ("ok = 1 AND n == 1 -- a comment", &[0]),
        ("ok OR big = 0", &[0, 2, 3]),
        ("NOT (ok AND big > 0)", &[1, 3]),
        ("n = 1 IS NOT TRUE", &[1, 2, 3]),
        ("NOT n + 1 IS NULL AND n < 0 OR big = 0", &[1, 3]),
        ("n <> 1", &[1, 2]),
        ("n NOT IN (1, -7)", &[2]),
        ("n NOT IN (1, NULL)", &[]),
        ("0 IN (n, big)", &[2, 3]),
        ("n NOT BETWEEN -7 AND 0", &[0]),
        ("TRUE", &[0, 1, 2, 3]),
        ("blank > 3 OR blank OR length(blank) = 0 OR contains(blank, 1)", &[]),
        ("coalesce(blank, n, 5) = 5", &[3]),
    ]);
}

#[test]
fn integers_are_exact() {
    assert_kept(&[
        ("big = 18446744073709551615", &[0]),
        ("big + 1 = 18446744073709551616", &[0]),
        ("big > 9007199254740992.0", &[0, 1]),
        ("big IN (9007199254740992.0, 0.5)", &[2]),
        ("n / 2 = -3.5", &[1]),
        ("n % 4 = -3", &[1]),
        ("1 / n IS NULL AND 1 % n IS NULL", &[2, 3]),
        ("-n * 2 + 1 = 15 AND abs(n) = 7", &[1]),
    ]);
    let overflows = Condition::parse("FALSE AND big * big > 0").unwrap();
    let fault = overflows.evaluate(&table()).unwrap().unwrap_err();
    assert!(fault.row == 0 && fault.message.contains("column 11 of the condition overflows"));
    assert_eq!(overflows.decide(&|_| None), None);
}

#[test]
fn literals_take_the_precision_of_floats_and_nan_is_null() {
    assert_kept(&[
        ("x = 0.1 AND half = 0.1 AND brain = 0.1", &[0]),
        ("x >= 0.7", &[1]),
        ("x <= 0.1", &[0]),
        ("x IN (0.1, 0.7) AND -x BETWEEN -0.7 AND -0.1", &[0, 1]),
        ("x * 100 >= 70", &[1]),
        ("coalesce(x, 0.1) = 0.1", &[0, 2, 3]),
        ("half > 1e6", &[1]),
        ("half < 1e-10", &[2]),
        ("x != 0.1", &[1]),
        ("x IS NULL AND isnan(x)", &[2, 3]),
    ]);
}

#[test]
fn strings_and_lists() {
    assert_kept(&[
        ("length(text) = 3 AND length(`image/class/text`) = 5", &[0]),
        ("\"image/class/text\" IN ('Été', '')", &[0, 2]),
        ("lower(text) = 'été' AND UPPER(text) = 'ÉTÉ'", &[0]),
        ("trim(text) = '50% it''s'", &[1]),
        ("starts_with(image.path, 'a') OR ends_with(image.path, 'png')", &[0, 1]),
        ("contains(text, 't')", &[0, 1]),
        ("text LIKE '_t_' AND `image/class/text` LIKE '__t__'", &[0]),
        ("text ILIKE 'éT%'", &[0]),
        ("text LIKE '%!%%' ESCAPE '!'", &[1]),
        ("text NOT LIKE '%t_%'", &[2]),
        ("contains(tags, 'dog')", &[1]),
        ("NOT contains(tags, 'dog')", &[0, 2]),
        ("length(tags) = 0", &[2]),
        ("tags IS NULL", &[3]),
        ("length(pair) = 2 AND contains(pair, 1)", &[0, 3]),
        ("contains(pair, -n - 3)", &[1]),
    ]);
}

#[test]
fn a_record_of_the_wrong_shape_is_that_records_fault() {
    let mut table = Table::new(2);
    let views = Views::copy_of([&[1_u8][..], &[2, 3]].into_iter());
    let shapes = Shapes::Each(vec![vec![], vec![2]]);
    table.set("a", Arrays { dtype: DType::U8, shapes, views });
    let fault = |text| Condition::parse(text).unwrap().evaluate(&table).unwrap().unwrap_err();
    assert_eq!((fault("a > 0").row, fault("length(a) > 0").row), (1, 0));
    assert_eq!(kept_in(&table, "a IS NOT NULL"), [0, 1]);
}

#[test]
fn keywords_can_name_fields() {
    let names = "user date value text order index count key left position select case interval \
                 current_date in like between escape is end année";
    for name in names.split(' ') {
        let text = format!("{name} > 1 AND NOT {name} IN (2) OR abs({name}) IS NULL");
        assert_eq!(Condition::parse(&text).unwrap().fields(), [name]);
    }
    assert_eq!(Condition::parse("not.or = \"and\"").unwrap().fields(), ["not.or", "and"]);
}

#[test]
fn a_mistake_gives_its_place_and_a_remedy() {
    assert_eq!(
        mistake("n > 1 AND\n  text > 3"),
        "line 2, column 3 of the condition, at `text > 3`: a string cannot be compared with a number"
    );
    for (text, expected) in [
        ("", "it is empty"),
        ("n >", "column 4 of the condition, at the end: the condition is unfinished"),
        ("n BETWEEN 1 OR 2", "column 13 of the condition, at `OR 2`: unexpected OR"),
        ("text = 'a", "unterminated string"),
        ("(n > 1", "never closed"),
        ("n > 1)", "never opened"),
        ("n > 1 ok", "column 7 of the condition, at `ok`: unexpected ok"),
        ("ok, ok", "unexpected ,"),
        ("(ok, ok)", "not supported"),
        ("ok; DROP TABLE t", "no semicolon"),
        ("n IN (SELECT n FROM t)", "no query or subquery"),
        ("CASE WHEN ok THEN 1 END", "CASE and CAST"),
        ("len(text) > 1", "no function \"len\"; the functions are abs, coalesce,"),
        ("length() > 1", "length takes 1 argument, not 0"),
        ("N > 1", "no field \"N\"; the fields are \"n\", \"big\","),
        ("text = \"en\"", "a string takes single quotes"),
        ("image/class/text = 'a'", "a name with / or - in it takes double quotes"),
        ("image/class/text = 1", "a name with / or - in it takes double quotes"),
        ("(n > 1) & ok", "write AND"),
        ("ok | ok", "write OR"),
        ("~ok", "write NOT"),
        ("n is not None", "write IS NULL"),
        ("n = NULL", "write IS NULL"),
        ("n in [1, 2]", "a list takes parentheses"),
        ("'cat' in tags", "contains(field, x)"),
        ("0 < n < 5", "use AND or BETWEEN"),
        ("or > 1", "double quotes"),
        ("not > 1", "double quotes"),
        ("n", "field \"n\" is a number, but has to be true or false"),
        ("1 + 1", "has to be true or false"),
        ("n IN (1, 'a')", "a string cannot be compared with a number"),
        ("text + 1 > 0", "field \"text\" is a string, but has to be a number"),
        ("tags = 'cat'", "use length or contains"),
        ("length(n) > 0", "has to be a string or a list"),
        ("text LIKE text", "a pattern has to be a string"),
        ("text LIKE 'a!' ESCAPE '!'", "ends with its escape"),
        ("n > 1e999", "too large"),
    ] {
        assert!(mistake(text).contains(expected), "{text}: {}", mistake(text));
    }
}

#[test]
fn checking_uses_what_is_known() {
    let condition = Condition::parse("a > 1 AND b = 'x' AND a < 5").unwrap();
    assert_eq!(condition.fields(), ["a", "b"]);
    let a = |dtype| [("a".to_owned(), Some((dtype, Shape::SCALAR)))];
    assert!(condition.check(&a(DType::I8), true).is_ok());
    assert!(condition.check(&a(DType::I8), false).is_err());
    assert!(condition.check(&a(DType::Str), true).is_err());
    assert!(condition.check(&[("a".into(), None), ("b".into(), None)], false).is_ok());
}

#[test]
fn long_and_deep_conditions_fit_a_small_stack() {
    let nested = |open: &str, inner: &str, close: &str, depth: usize| {
        format!("{}{inner}{}", open.repeat(depth), close.repeat(depth))
    };
    let test = move || {
        let terms: Vec<_> = (1..=10_000).map(|n| format!("n = {n}")).collect();
        let list: Vec<_> = (1..=100_000).map(|n| format!("-{n}")).collect();
        for (text, rows) in [
            (terms.join(" OR "), &[0][..]),
            (format!("n IN ({})", list.join(",")), &[1]),
            (nested("abs(", "n", ")", 99) + " = 7", &[1]),
            (nested("NOT ", "ok", "", 100), &[0, 2]),
            (nested("ok IN (", "ok", ")", 100), &[0, 2]),
            (nested("", "n", " + 0", 99) + " = 1", &[0]),
        ] {
            assert_eq!(kept_in(&table(), &text), rows);
            assert_eq!(Condition::parse(&text).unwrap().decide(&|_| None), None);
        }
        for (text, expected) in [
            (nested("(", "ok", ")", 10_000), "levels deep"),
            (nested("NOT ", "ok", "", 10_000), "levels deep"),
            (nested("", "n", "+n", 50_000), "levels deep"),
            (nested("", "n", "+n", 49_990) + " IS 3", "unexpected 3"),
            (nested("NOT (", "n IS 3", ")", 45), "unexpected 3"),
            (nested("abs(", "n IS 3", ")", 99), "unexpected 3"),
            (nested("", "n", "+n", 50_001), "over 50000 operators"),
            (" ".repeat(2 << 20), "over 1.0 MiB long"),
            (format!("text LIKE '%{}%'", "a_".repeat(65)), "over 128 bytes"),
        ] {
            assert!(mistake(&text).contains(expected), "{}", mistake(&text));
        }
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(test).unwrap().join().unwrap();
}

#[test]
fn a_pattern_that_would_make_a_matcher_backtrack_ends() {
    let mut table = Table::new(1);
    table.set("text", strings(DType::Str, &[Some(&"a".repeat(100_000))]));
    assert_eq!(kept_in(&table, &format!("text NOT LIKE '{}%b%'", "%a_".repeat(1000))), [0]);
}

#[test]
fn statistics_decide_what_they_can() {
    let statistics = |name: &str| {
        let (dtype, nulls, bounds) = match name {
            "year" => (DType::I32, Some(0), Some(Bounds::Integers(2020, 2022))),
            "ok" => (DType::Bool, Some(0), Some(Bounds::Integers(1, 1))),
            "lang" => (DType::Str, Some(0), Some(Bounds::Bytes("en".into(), "en".into()))),
            "x" => (DType::F32, None, Some(Bounds::Floats(0.0, 0.7_f32.into()))),
            "gone" => (DType::I64, Some(10), None),
            _ => return None,
        };
        Some(Statistics { dtype, rows: 10, nulls, bounds })
    };
    for (text, expected) in [
        ("year >= 2020 AND lang IN ('de', 'en') AND ok AND gone IS NULL", Some(true)),
        ("year BETWEEN 2000 AND 2030 OR other", Some(true)),
        ("year > 2022 AND length(text) % 2 = 0", Some(false)),
        ("year IN (2019, 2023) OR lang != 'en' OR gone = 1 OR x > 0.7", Some(false)),
        ("year = 2021", None),
        ("x >= 0.7", None),
        ("x >= 0", None),
        ("year > 2022 AND lang = 1", None),
    ] {
        assert_eq!(Condition::parse(text).unwrap().decide(&statistics), expected, "{text}");
    }
}
