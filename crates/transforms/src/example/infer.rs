//! Infers the features of `parse_example` from the first records.

use std::collections::BTreeMap;

use forebay_columns::{RowError, Strings, Table, Values};
use forebay_plan::{
    Plan, Stage,
    stages::{Feature, Features},
};

use super::{
    RECORD,
    wire::{self, Kind, MALFORMED, Malformed, Reader, Run},
};
use crate::op::StageRef;

/// The features for the plan's [stage to infer](Plan::stage_to_infer), from the first records.
///
/// Features are sorted by name. One that has the same length in every record gets that shape, and
/// any other is ragged. Bad records are passed over, to be reported when they are read.
pub fn infer_features(plan: &Plan, sample: &Table) -> Result<Features, RowError> {
    let Some(index) = plan.stage_to_infer() else { return Ok(Features::default()) };
    let mut field = RECORD;
    for stage in plan.stages()[..index].iter().rev() {
        if let Stage::Rename(rename) = stage {
            field = rename.old_name(field);
        }
    }
    match sample.get(field).map(|column| &column.values) {
        Some(Values::Strings(records)) => {
            infer(records).map_err(|error| StageRef::new(plan, index).annotate(error))
        }
        // Compiling the plan reports that the field is missing.
        _ => Ok(Features::default()),
    }
}

fn infer(records: &Strings) -> Result<Features, RowError> {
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
    let mut features = Vec::new();
    for (name, (kind, counts)) in seen {
        let dtype = kind.dtype().name().to_owned();
        let mut feature = Feature { dtype, shape: None, default: None, ragged: false };
        let is_uniform = counts.len() == good && counts.iter().all(|&count| count == counts[0]);
        match counts[0] {
            1 if is_uniform => {}
            count @ 2.. if is_uniform && kind != Kind::Bytes => feature.shape = Some(vec![count]),
            _ => feature.ragged = true,
        }
        features.push((name.to_owned(), feature));
    }
    Ok(Features(features))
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
