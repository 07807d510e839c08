use crate::testing::{Opened, gzip};

pub const CLEAN: &str =
    "name,size,count,ok\n\"a, \"\"b\"\"\",1.5,1,true\n\"é\n😀\",NA,,False\nc,-2,30,TRUE\n";

fn open(rest: &str, text: &str) -> Opened {
    Opened::new("read_csv", rest, &[("a.csv", text.as_bytes())]).unwrap()
}

fn error(rest: &str, text: &[u8]) -> String {
    Opened::error("read_csv", rest, &[("a.csv", text)])
}

#[test]
fn files_as_people_save_them_read_like_the_clean_one() {
    let with = |separator| CLEAN.replace(',', separator).replace(&format!("a{separator} "), "a, ");
    let utf16 = |to: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{}", with("\t")).encode_utf16().flat_map(to).collect()
    };
    let ends = |end: &str| CLEAN.replace('\n', end).replace(&format!("é{end}"), "é\n");
    let texts = [
        CLEAN.into(),
        format!("\u{feff}{}", CLEAN.trim_end()),
        ends("\r\n"),
        ends("\r"),
        ends(",\n  \n,,,,\n"),
        with(" , "),
        with("|"),
        with(";").replace("1.5", "1,5"),
        format!("sep=;\r\n{}", with(";")),
        format!("Report,,,\nMade,2024\n\n{CLEAN}"),
        format!("Who,,,What\n{CLEAN}"),
        format!("```csv\n{CLEAN}```\n"),
    ];
    let encoded: [Vec<u8>; 2] = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        for bytes in [gzip(&bytes), bytes] {
            let data = Opened::new("read_csv", "", &[("a.CSV", &bytes)]).unwrap();
            let shown = String::from_utf8_lossy(&bytes);
            assert_eq!(
                data.schema(),
                "name: str, size: float64, count: int64, ok: bool",
                "{shown}"
            );
            assert_eq!(data.column("name"), ["a, \"b\"", "é\n😀", "c"]);
            assert_eq!(data.column("size"), ["1.5", "-", "-2.0"]);
            assert_eq!(data.column("count"), ["1", "-", "30"]);
        }
    }
}

#[test]
fn every_row_of_every_shard_decides_the_types() {
    let early = format!("a,b,c,zip\n{}", "1,2,,01234\n".repeat(40_000));
    let files =
        [("0.csv", early.as_bytes()), ("1.csv", b"zip,c,b,a\n5,true,x,0.5\n"), ("2.csv", b"")];
    let data = Opened::new("read_csv", "", &files).unwrap();
    assert_eq!(data.schema(), "a: float64, b: str, c: bool, zip: str");
    assert_eq!(crate::testing::strings(&data.read(0, 39_999..40_000).unwrap(), "zip"), [b"01234"]);
    let files = [("0.csv", &b"a,b\n1,2"[..]), ("1.csv", b"a\n1")];
    assert!(Opened::error("read_csv", "", &files).contains("field \"b\" is not here"));
    assert_eq!(Opened::new("read_csv", "columns = ['a']", &files).unwrap().column("a"), ["1", "1"]);
}

#[test]
fn a_bad_row_costs_only_itself() {
    let data = open(
        "columns = { n = 'uint8', id = 'str' }",
        "id,n\nNA,12.0\nb,300\nc\nd,1,2\ne,x\nf,?\ng,7",
    );
    assert_eq!(data.column("n"), ["12", "!", "!", "!", "!", "-", "7"]);
    assert_eq!(data.column("id")[0], "NA");
}

#[test]
fn what_cannot_be_guessed_is_named() {
    assert!(error("", b"5.1,3.5,rose\n4.9,3,iris\n").contains("header=False"));
    assert_eq!(open("header = false", "5.1,rose\n4.9,iris\n").column("column_2"), ["rose", "iris"]);
    assert!(error("", b"a,b\n\"x,1\ny,2\n\"z\",3\n").contains("record 0: a quote is not closed"));
    assert_eq!(open("quotes = false", "a\tb\n\"x\t1\n").column("a"), ["\"x"]);
    assert!(error("", b"gr\xf6\xdfe,b\n1,2\n").contains("UTF-8"));
    assert!(error("columns = ['B']", b"a,b\n1,2\n").contains("the fields are \"a\", \"b\""));
    assert_eq!(open("", "a;b\n1,234;x\n").column("a"), ["1,234"]);
}

#[test]
fn numbers_that_stay_text_are_warned_of() {
    let warns = |cells: &[&str]| {
        let (mut survey, dialect) =
            (super::Survey::default(), super::Dialect { separator: b';', quotes: true });
        cells.iter().for_each(|cell| survey.add(cell, 0, dialect));
        survey.warning("x").is_some()
    };
    assert!(warns(&["1,234.5", "$7", "1 500 kg", "12%", "(3)"]) && warns(&["1", "2", "#DIV/0!"]));
    assert!(!warns(&["31.01.2024"]) && !warns(&["3rd", "1"]) && !warns(&["1,5", "2"]));
}
