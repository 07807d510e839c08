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
use crate::context::StageRef;

/// The features for the plan's [stage to infer](Plan::stage_to_infer), from the first records.
///
/// Features are sorted by name, with feature lists last. One that has the same length in every record gets that shape, and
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
    let sequences = if good > 0 { infer_sequences(records) } else { Vec::new() };
    if seen.is_empty() && sequences.is_empty() && !records.views.is_empty() {
        let problem = if good == 0 { MALFORMED } else { "the first records have no features" };
        return Err(RowError::new(0, format!("{problem}; remove this stage to get their bytes")));
    }
    let mut features = Vec::new();
    for (name, (kind, counts)) in seen {
        let dtype = kind.dtype().name().to_owned();
        let mut feature =
            Feature { dtype, shape: None, default: None, ragged: false, sequence: false };
        let is_uniform = counts.len() == good && counts.iter().all(|&count| count == counts[0]);
        match counts[0] {
            1 if is_uniform => {}
            count @ 2.. if is_uniform && kind != Kind::Bytes => feature.shape = Some(vec![count]),
            _ => feature.ragged = true,
        }
        features.push((name.to_owned(), feature));
    }
    for (name, feature) in sequences {
        if features.iter().all(|(taken, _)| *taken != name) {
            features.push((name, feature));
        }
    }
    Ok(Features(features))
}

/// The feature lists whose steps all have one kind and one length. No field can hold the others.
fn infer_sequences(records: &Strings) -> Vec<(String, Feature)> {
    let mut seen: BTreeMap<&[u8], Option<(Kind, usize)>> = BTreeMap::new();
    for record in records.views.iter() {
        let lists = wire::feature_lists(Reader::new(record, 0..record.len()));
        for (key, mut list) in lists.unwrap_or_default() {
            while let Some(step) = list.message().transpose() {
                let own = step.and_then(kind_and_length).ok().flatten();
                let common = seen.entry(key).or_insert(own);
                common.take_if(|common| Some(*common) != own);
                if common.is_none() {
                    break;
                }
            }
        }
    }
    let mut features = Vec::new();
    for (key, steps) in seen {
        let (Ok(name), Some((kind, length))) = (str::from_utf8(key), steps) else { continue };
        let shape = match length {
            1 => None,
            2.. if kind != Kind::Bytes => Some(vec![length]),
            _ => continue,
        };
        let dtype = kind.dtype().name().to_owned();
        let feature = Feature { dtype, shape, default: None, ragged: false, sequence: true };
        features.push((name.to_owned(), feature));
    }
    features
}

/// The kind and length of each feature that has a kind.
type Lists<'a> = BTreeMap<&'a str, Option<(Kind, usize)>>;

fn lists(record: &[u8]) -> Result<Lists<'_>, Malformed> {
    let mut lists = BTreeMap::new();
    for (key, message) in wire::entries(Reader::new(record, 0..record.len()))? {
        lists.insert(str::from_utf8(key).map_err(|_| Malformed)?, kind_and_length(message)?);
    }
    Ok(lists)
}

fn kind_and_length(feature: Reader) -> Result<Option<(Kind, usize)>, Malformed> {
    feature.list()?.map(|list| Ok((list.kind, list.for_each(check)?))).transpose()
}

/// Counting values does not decode them, so it misses an integer that is too long.
fn check(run: Run) -> Result<(), Malformed> {
    let Run::Ints(mut ints, count) = run else { return Ok(()) };
    (0..count).try_for_each(|_| ints.varint().map(drop))
}
