//! `parse_example`, against prost as the reference reader.

use std::collections::BTreeMap;

use forebay_plan::Draws;
use prost::Message;

use super::*;
use crate::infer_features;

#[derive(Clone, PartialEq, Message)]
struct Example {
    #[prost(message, optional, tag = "1")]
    features: Option<Features>,
}

#[derive(Clone, PartialEq, Message)]
struct Features {
    #[prost(btree_map = "string, message", tag = "1")]
    feature: BTreeMap<String, Feature>,
}

#[derive(Clone, PartialEq, Message)]
struct Feature {
    #[prost(oneof = "Kind", tags = "1, 2, 3")]
    kind: Option<Kind>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
enum Kind {
    #[prost(message, tag = "1")]
    Bytes(BytesList),
    #[prost(message, tag = "2")]
    Floats(FloatList),
    #[prost(message, tag = "3")]
    Ints(IntList),
}

#[derive(Clone, PartialEq, Message)]
struct BytesList {
    #[prost(bytes = "vec", repeated, tag = "1")]
    value: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
struct FloatList {
    #[prost(float, repeated, tag = "1")]
    value: Vec<f32>,
}

#[derive(Clone, PartialEq, Message)]
struct IntList {
    #[prost(int64, repeated, tag = "1")]
    value: Vec<i64>,
}

fn varint(value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::encode_varint(value, &mut bytes);
    bytes
}

fn field(number: u8, body: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2], &varint(body.len() as u64)[..], body].concat()
}

fn entry(key: &str, feature: &[u8]) -> Vec<u8> {
    field(1, &[field(1, key.as_bytes()), field(2, feature)].concat())
}

fn ints(values: &[i64]) -> Vec<u8> {
    field(3, &IntList { value: values.to_vec() }.encode_to_vec())
}

fn floats(values: &[f32]) -> Vec<u8> {
    field(2, &FloatList { value: values.to_vec() }.encode_to_vec())
}

fn bytes(values: &[&str]) -> Vec<u8> {
    field(1, &values.iter().flat_map(|value| field(1, value.as_bytes())).collect::<Vec<_>>())
}

fn records(examples: &[&[(&str, Vec<u8>)]]) -> Table {
    let record = |entries: &&[(&str, Vec<u8>)]| {
        field(1, &entries.iter().flat_map(|(key, value)| entry(key, value)).collect::<Vec<_>>())
    };
    table([("record", strings(&examples.iter().map(record).collect::<Vec<_>>()))])
}

const INT_KEYS: [&str; 5] = ["", "a", "twelve_bytes", "image/class/label", "image/class/lapel"];

fn random_stage() -> String {
    let ints = INT_KEYS.map(|key| format!("'{key}'={{dtype='int64', default=-5}}")).join(", ");
    format!(
        "parse_example features={{{ints}, f={{dtype='float32', default=0.5}}, \
         list={{dtype='int64', ragged=true}}, text={{dtype='bytes', default='none'}}}}"
    )
}

/// A valid record, in one of the many ways that protobuf allows.
fn random_record(draws: &mut Draws) -> Vec<u8> {
    let mut int = || draws.bits() as i64 >> draws.below(64);
    let (a, b, c) = (int(), int(), int());
    let list = [(); 30].map(|()| int());
    let mut entries: Vec<_> = INT_KEYS.iter().map(|key| entry(key, &ints(&[int()]))).collect();
    entries.push(entry("f", &floats(&[a as f32])));
    entries.push(entry("list", &ints(&list[..draws.below(40).saturating_sub(10) as usize])));
    entries
        .extend(["b", "image/class/other", "image/class/else"].map(|key| entry(key, &ints(&[a]))));
    entries.push(entry("text", &bytes(&[&"x".repeat(draws.below(200) as usize)])));
    let unpacked = |value: i64| field(3, &[&[8], &varint(value as u64)[..]].concat());
    let oddities = [
        entry("a", &unpacked(b)),
        entry("a", &ints(&[c])),
        entry("a", &[]),
        entry("a", &[floats(&[1.0]), ints(&[c])].concat()),
        entry("f", &field(2, &[&[13], &2.5f32.to_le_bytes()[..]].concat())),
        entry("list", &[unpacked(a), ints(&[b, c])].concat()),
        entry("unwanted", &floats(&[1.0, 2.0])),
        field(1, &[field(2, &ints(&[b])), field(1, b"twelve_bytes")].concat()),
        field(1, &field(2, &ints(&[c]))),
        field(7, b"an unknown field"),
    ];
    entries.extend(oddities.into_iter().filter(|_| draws.chance(0.05)));
    entries.retain(|_| draws.chance(0.97));
    if draws.chance(0.3) {
        draws.shuffle(&mut entries);
    }
    let cut = if draws.chance(0.1) { draws.below(entries.len() as u64) as usize } else { 0 };
    let (first, second) = (field(1, &entries[..cut].concat()), field(1, &entries[cut..].concat()));
    // Field 2 is a SequenceExample's lists.
    [first, second, field(2, &entry("a", b""))][usize::from(cut == 0)..2 + cut % 2].concat()
}

/// What [`random_stage`] should make of records, if prost reads them and they fit.
fn reference(records: &[Vec<u8>]) -> Option<Table> {
    let examples = records.iter().map(|record| Example::decode(&record[..]).ok());
    let examples: Vec<_> = examples.collect::<Option<_>>()?;
    let kinds = |key: &'static str| {
        examples.iter().map(move |e| e.features.as_ref()?.feature.get(key)?.kind.as_ref())
    };
    macro_rules! column {
        ($key:expr, $kind:ident, $default:expr) => {
            kinds($key)
                .map(|kind| match kind {
                    Some(Kind::$kind(list)) if list.value.len() == 1 => Some(list.value[0].clone()),
                    Some(_) => None,
                    None => Some($default),
                })
                .collect::<Option<Vec<_>>>()?
        };
    }
    let mut table = Table::new(records.len());
    for key in INT_KEYS {
        table.set(key, scalars(&column!(key, Ints, -5)));
    }
    table.set("f", scalars(&column!("f", Floats, 0.5)));
    let (mut offsets, mut items) = (vec![0], Vec::<i64>::new());
    for kind in kinds("list") {
        match kind {
            Some(Kind::Ints(list)) => items.extend(&list.value),
            Some(_) => return None,
            None => {}
        }
        offsets.push(items.len() as i64);
    }
    table.set("list", ragged(&offsets, scalars(&items)));
    table.set("text", strings(&column!("text", Bytes, b"none".to_vec())));
    Some(table)
}

#[test]
fn every_valid_encoding_reads_as_prost_reads_it() {
    let mut draws = Draws::new(1);
    let records: Vec<_> = (0..1500).map(|_| random_record(&mut draws)).collect();
    let batch = run(&random_stage(), &table([("record", strings(&records))]));
    assert_eq!(batch.unwrap(), reference(&records).unwrap());
}

#[test]
fn a_damaged_record_reads_the_same_on_every_path_and_spoils_no_other() {
    let mut draws = Draws::new(2);
    let schema = Schema::new(vec![Field::scalar("record", DType::Bytes)]);
    let program = Program::compile(&pipeline(&random_stage()), &schema).unwrap();
    let parse =
        |records: &[Vec<u8>]| run_program(&program, &table([("record", strings(records))]), 9);
    let (mut read, mut refused) = (0, 0);
    for _ in 0..4000 {
        let good = random_record(&mut draws);
        let mut bad = good.clone();
        let index = draws.below(bad.len() as u64) as usize;
        match draws.below(5) {
            0 => bad.truncate(index),
            1 => bad[index] = draws.bits() as u8,
            2 => bad[index] = bad[index].wrapping_add(1),
            _ => bad[index] ^= 1 << draws.below(8),
        }
        // Between good records it is predicted. Alone, its end at least is read the general way.
        let records = [good.clone(), bad.clone(), good];
        let (among, alone) = (parse(&records), parse(&[bad]));
        // Unlike us, prost overlooks a wrong wire type on a map entry.
        let malformed = among.as_ref().is_err_and(|error| error.message.contains("not a valid"));
        if let Some(expected) = reference(&records).filter(|_| !malformed) {
            assert_eq!(among.as_ref(), Ok(&expected), "{:x?}", records[1]);
        }
        match (among, alone) {
            (Ok(among), Ok(alone)) => {
                assert_eq!(Table::gather(&[&among], &[(0, 1)]), Ok(alone));
                read += 1;
            }
            (Err(among), Err(alone)) => {
                assert_eq!((among.row, among.message), (1, alone.message));
                refused += 1;
            }
            other => panic!("{other:?} from {:x?}", records[1]),
        }
    }
    assert!(read > 500 && refused > 500, "{read} {refused}");
}

#[test]
fn shapes_and_defaults() {
    let source = records(&[
        &[
            ("box", floats(&[1.0, 2.0, 3.0, 4.0])),
            ("pair", bytes(&["a", "b"])),
            ("one", ints(&[3])),
        ],
        &[("words", bytes(&["c"]))],
    ]);
    let stage = "parse_example features={words={dtype='bytes', ragged=true}, \
        box={dtype='float32', shape=[2, 2], default=[[5, 6], [7, 8.5]]}, \
        pair={dtype='bytes', shape=[2], default=['no', {hex='ff'}]}, \
        one={dtype='int64', shape=[1], default=9}}";
    let expected = [
        ("words", ragged(&[0, 0, 1], strings(&["c"]))),
        ("box", array(&[2, 2, 2], &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.5])),
        ("pair", ragged(&[0, 2, 4], strings(&[&b"a"[..], b"b", b"no", b"\xff"]))),
        ("one", array(&[2, 1], &[3i64, 9])),
    ];
    assert_eq!(run(stage, &source), Ok(table(expected)));
}

#[test]
fn a_record_that_does_not_fit_says_why() {
    let parse = |second: &[(&str, Vec<u8>)]| {
        let source = records(&[&[("label", ints(&[1]))], second]);
        run("parse_example features={label={dtype='int64'}}", &source)
    };
    let misspelt = [("id", ints(&[1])), ("Label", ints(&[1]))];
    assert_fails(parse(&misspelt), 1, "\"label\" is missing; the record has \"Label\", \"id\"");
    assert_fails(parse(&[("label", Vec::new())]), 1, "has no value; give it a default");
    assert_fails(parse(&[("label", floats(&[1.0]))]), 1, "it holds float32, not int64");
    assert_fails(parse(&[("label", ints(&[1, 2]))]), 1, "its length is 2");
}

#[test]
fn features_are_inferred_from_the_good_records() {
    let good = records(&[
        &[
            ("n", ints(&[1])),
            ("box", floats(&[1.0, 2.0])),
            ("ids", ints(&[1])),
            ("none", Vec::new()),
        ],
        &[
            ("box", floats(&[3.0, 4.0])),
            ("n", ints(&[2])),
            ("ids", ints(&[])),
            ("some", bytes(&["x"])),
        ],
    ]);
    let bad = table([("record", strings(&["plain text"]))]);
    let too_long = field(3, &field(1, &[&[0x80; 10][..], &[1]].concat()));
    let sample = Table::concat(vec![bad.clone(), records(&[&[("z", too_long)]]), good]).unwrap();
    let open = pipeline("parse_example");
    let resolved = open.with_features(infer_features(&open, &sample).unwrap()).unwrap();
    assert_eq!((open.stage_to_infer(), resolved.stage_to_infer()), (Some(0), None));
    let program = Program::compile(&resolved, &schema_of(&sample)).unwrap();
    let fields: Vec<_> = program.schema().fields.iter().map(Field::to_string).collect();
    assert_eq!(
        fields,
        ["box: float32[2]", "ids: int64[ragged]", "n: int64", "some: bytes[ragged]"]
    );
    assert!(
        infer_features(&open, &bad).unwrap_err().message.contains("not a valid tf.train.Example")
    );
    assert!(Program::compile(&open, &schema_of(&sample)).is_err());
}
