//! Infers the features of `parse_example` from the first records.

use std::collections::BTreeMap;

use forebay_columns::{RowError, Strings, Table, Values};
use forebay_plan::{Args, Pipeline, Stage};

use super::{
    RECORD,
    wire::{self, Kind, MALFORMED, Malformed, Reader, Run},
};

/// Whether the pipeline has to go through [`resolve`] before it can be compiled.
pub fn needs_sample(pipeline: &Pipeline) -> bool {
    pipeline.stages.iter().any(is_open)
}

/// Fills in the `features` of a `parse_example` that has none, from the source's first records.
///
/// Features are sorted by name. One that has the same length in every record gets that shape, and
/// any other is ragged. Bad records are passed over, to be reported when they are read.
pub fn resolve(pipeline: &Pipeline, sample: &Table) -> Result<Pipeline, RowError> {
    let mut resolved = pipeline.clone();
    let Some(index) = pipeline.stages.iter().position(is_open) else { return Ok(resolved) };
    let field = pipeline.stages[..index].iter().rfold(RECORD, name_before);
    // Without such a field, compiling reports the mistake.
    let features = match sample.get(field).map(|column| &column.values) {
        Some(Values::Strings(records)) => infer(records).map_err(|error| RowError {
            message: format!("parse_example (stage {}): {}", index + 1, error.message),
            ..error
        })?,
        _ => Args::new(),
    };
    resolved.stages[index].args.insert("features".to_owned(), features.into());
    Ok(resolved)
}

fn is_open(stage: &Stage) -> bool {
    stage.kind == "parse_example" && !stage.args.contains_key("features")
}

fn name_before<'a>(name: &'a str, stage: &'a Stage) -> &'a str {
    let names = stage.args.get("names").and_then(toml::Value::as_table);
    let mut names = names.filter(|_| stage.kind == "rename").into_iter().flatten();
    names.find(|(_, new)| new.as_str() == Some(name)).map_or(name, |(old, _)| old)
}

fn infer(records: &Strings) -> Result<Args, RowError> {
    let mut seen: BTreeMap<&str, (Kind, Vec<usize>)> = BTreeMap::new();
    let mut good = 0;
    for (row, record) in records.views.iter().enumerate() {
        let Ok(lists) = lists(record) else { continue };
        good += 1;
        for (name, list) in lists {
            let Some((kind, count)) = list else { continue };
            let (first, counts) = seen.entry(name).or_insert((kind, Vec::new()));
            if *first != kind {
                let (kind, first) = (kind.dtype(), first.dtype());
                let problem = format!("feature {name:?} holds {kind} here and {first} before");
                return Err(RowError::new(row, problem + "; pass the features to read"));
            }
            counts.push(count);
        }
    }
    if seen.is_empty() && !records.views.is_empty() {
        let problem = if good == 0 { MALFORMED } else { "the first records have no features" };
        return Err(RowError::new(0, format!("{problem}; remove this stage to get their bytes")));
    }
    let spec = |(name, (kind, counts)): (&str, (Kind, Vec<usize>))| {
        let mut spec = Args::from_iter([("dtype".to_owned(), kind.dtype().name().into())]);
        let same = counts.len() == good && counts.iter().all(|&count| count == counts[0]);
        match counts[0] {
            1 if same => None,
            2.. if same && kind != Kind::Bytes => {
                spec.insert("shape".to_owned(), vec![counts[0] as i64].into())
            }
            _ => spec.insert("ragged".to_owned(), true.into()),
        };
        (name.to_owned(), spec.into())
    };
    Ok(seen.into_iter().map(spec).collect())
}

/// The kind and length of each feature that has a kind.
type Lists<'a> = BTreeMap<&'a str, Option<(Kind, usize)>>;

fn lists(record: &[u8]) -> Result<Lists<'_>, Malformed> {
    let mut lists = BTreeMap::new();
    for (key, message) in wire::entries(Reader::new(record, 0..record.len()))? {
        let list = message.list()?.map(|list| Ok((list.kind, list.for_each(check)?)));
        lists.insert(str::from_utf8(key).map_err(|_| Malformed)?, list.transpose()?);
    }
    Ok(lists)
}

/// Counting values does not decode them, so it misses an integer that is too long.
fn check(run: Run) -> Result<(), Malformed> {
    let Run::Ints(mut ints, count) = run else { return Ok(()) };
    (0..count).try_for_each(|_| ints.varint().map(drop))
}
