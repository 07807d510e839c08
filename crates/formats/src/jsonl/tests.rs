use forebay_plan::{Plan, Source};

use crate::{index_key, testing::Opened};

pub const CLEAN: &str = r#"{"id": 1, "text": "a\n\u00e9", "m": {"x": 1, "y": {"z": true}}, "v": [1, 2], "box": [[1, 2]]}
{"v": [], "id": 2, "m": null, "chat": [{"role": "user"}], "box": [[3, 4], [5, 6.5]], "id": 3}
{"id": 4, "text": null, "m": {"x": NaN}, "v": [null, 7]}
"#;

fn open(rest: &str, text: &str) -> Opened {
    Opened::new("read_jsonl", rest, &[("a.jsonl", text.as_bytes())]).unwrap()
}

#[test]
fn objects_are_flattened_and_lists_are_ragged() {
    let array = format!("[\n{}]", CLEAN.replace("}\n", "},\r\n\n"));
    for text in [CLEAN, &array] {
        let data = open("", text);
        assert_eq!(
            data.schema(),
            "id: int64, text: str, m.x: float64, m.y.z: bool, v: int64[ragged], \
             box: float64[ragged, 2], chat: str"
        );
        assert_eq!(data.column("id"), ["1", "3", "4"]);
        assert_eq!(data.column("text"), ["a\né", "-", "-"]);
        assert_eq!(data.column("m.x"), ["1.0", "-", "NaN"]);
        assert_eq!(data.column("v"), ["[1, 2]", "[]", "[-, 7]"]);
        assert_eq!(data.column("box"), ["[1.0 2.0]", "[3.0 4.0, 5.0 6.5]", "-"]);
        assert_eq!(data.column("chat")[1], r#"[{"role": "user"}]"#);
    }
    assert_eq!(open("columns = ['v', 'm.y']", CLEAN).schema(), "v: int64[ragged], m.y.z: bool");
    assert_eq!(open("columns = { m = 'str' }", CLEAN).column("m")[1..], ["-", r#"{"x": NaN}"#]);
}

#[test]
fn json_fields_are_text_whatever_they_hold() {
    let asked = "json_fields = ['v', 'm', 'id', 'absent']";
    let data = open(asked, CLEAN);
    assert_eq!(
        data.schema(),
        "id: int64, text: str, m: str, v: str, box: float64[ragged, 2], chat: str"
    );
    assert_eq!(data.column("v"), ["[1, 2]", "[]", "[null, 7]"]);
    assert_eq!(open(&format!("{asked}\ncolumns = ['v', 'm']"), CLEAN).schema(), "v: str, m: str");
    assert_eq!(open(asked, r#"{"v": [], "m": null}"#).schema(), "v: str, m: str");
    assert_eq!(open("columns = { v = 'json' }", CLEAN).column("v")[1], "[]");

    let source = data.job.plan.source();
    assert_eq!(Plan::new(source.to_pipeline()).unwrap().source(), source);
    let plain = Source::new(source.paths.clone(), source.format.clone());
    let file = &data.job.manifest().shards[0].file;
    assert_ne!(index_key(source, file), index_key(&plain, file));
}

#[test]
fn shards_may_differ() {
    let files = [
        ("0.jsonl", &br#"{"m": null, "v": [], "n": 1}"#[..]),
        ("1.jsonl", br#"{"m": {"x": 1}, "v": ["a"], "n": "x"}"#),
    ];
    let data = Opened::new("read_jsonl", "", &files).unwrap();
    assert_eq!(data.schema(), "v: str[ragged], n: str, m.x: int64");
    assert_eq!([data.column("v"), data.column("n")].concat(), ["[]", "[a]", "1", "x"]);
}

#[test]
fn a_bad_line_costs_only_itself() {
    let deep = format!("{{\"n\": {}{}}}", "[".repeat(9999), "]".repeat(9999));
    let text = format!("{{\"n\": 1}}\n{{\"n\": \"x\", \"odd\": \n[1]\n{deep}\n{{\"n\": 300}}");
    assert_eq!(open("", &text).schema(), "n: int64");
    assert_eq!(open("", &text).column("n"), ["1", "!", "!", "!", "300"]);
    assert_eq!(open("columns = { n = 'uint8' }", &text).column("n")[4], "!");
    for text in ["[1, 2]", "[{\"a\": 1}]\n[{\"a\": 2}]"] {
        assert!(Opened::error("read_jsonl", "", &[("a.json", text.as_bytes())]).contains("jq -c"));
    }
}

/// The records of [`CLEAN`] as one indented array.
pub fn indented_array() -> String {
    format!("[{}]\n", CLEAN.trim_end().replace('\n', ", ").replace(", \"", ",\n  \""))
}

#[test]
fn arrays_and_indented_objects_read_as_lines_do() {
    let one_line = format!("[{}]", CLEAN.trim_end().replace('\n', ","));
    for text in [one_line, indented_array(), CLEAN.replace(", \"", ",\r\n  \"")] {
        let (data, lines) = (open("", &text), open("", CLEAN));
        assert_eq!(data.schema(), lines.schema());
        for name in ["id", "text", "box", "chat"] {
            assert_eq!(data.column(name), lines.column(name));
        }
    }
    let odd = r#"[{"s": "]}\"\\"}, null, {"s": 1,}, {"s": "\ud83d\ude00\ud83d \\ud83d"}]"#;
    assert_eq!(open("", odd).column("s"), ["]}\"\\", "!", "!", "😀\u{fffd} \\ud83d"]);
    assert_eq!(open("", " [ ] ").job.manifest().records(), 0);
}

#[test]
fn an_array_that_is_not_closed_is_cut() {
    for text in [r#"[{"n": 1}, {"n": 2}"#, r#"[{"n": 1}, {"n": 2}, {"n"#] {
        let error = Opened::error("read_jsonl", "", &[("a.json", text.as_bytes())]);
        assert!(error.contains("record 2: the file is cut short"), "{error}");
        assert_eq!(open(crate::testing::KEEP_CUT, text).column("n"), ["1", "2"]);
    }
}
