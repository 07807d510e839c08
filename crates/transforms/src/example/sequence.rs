//! The feature lists of a `tf.train.SequenceExample`.

use forebay_columns::{Column, Ragged, RowError, Values, Views};

use super::{
    Feature,
    builder::{Builder, Problem},
    wire::{self, MALFORMED, Malformed, Reader},
};

/// A ragged column with an item for each step of a feature list. A record that lacks it has none.
pub(crate) fn parse_list(feature: &Feature, records: &Views) -> Result<Column, RowError> {
    let name = &feature.name;
    let (mut builder, mut offsets, mut steps) = (Builder::new(feature, records), vec![0], 0);
    for (row, view) in records.views.iter().enumerate() {
        let malformed = |_: Malformed| RowError::new(row, MALFORMED);
        let record = Reader::new(&records.buffers[view.buffer as usize], view.range());
        let list = find(wire::feature_lists(record).map_err(malformed)?, name);
        if list.is_none() && find(wire::entries(record).map_err(malformed)?, name).is_some() {
            let problem = format!("feature {name:?} is no feature list; use FixedLen or VarLen");
            return Err(RowError::new(row, problem));
        }
        let (mut list, first_step) = (list.unwrap_or_default(), steps);
        while let Some(step) = list.message().map_err(malformed)? {
            builder.push(step, view.buffer).map_err(|problem| {
                let why = match problem {
                    Problem::Missing => "it has no value".to_owned(),
                    Problem::Other(why) => why,
                };
                RowError::new(row, format!("feature {name:?}, step {}: {why}", steps - first_step))
            })?;
            steps += 1;
        }
        offsets.push(steps as i64);
    }
    let mut items = builder.finish(records);
    // The builder takes each of its rows for a record.
    if let Values::Dense(dense) = &mut items.values {
        dense.shape[0] = steps;
    }
    Ok(Ragged { offsets, items: Box::new(items) }.into())
}

/// Fails if a feature that the record's context lacks is a feature list with steps. It would
/// otherwise read as empty, or as its default.
pub(super) fn check_is_no_list(feature: &Feature, record: Reader) -> Result<(), String> {
    let name = &feature.name;
    let list = find(wire::feature_lists(record).unwrap_or_default(), name);
    if list.is_none_or(|steps| steps.is_empty()) {
        return Ok(());
    }
    Err(format!(
        "feature {name:?} is a feature list of a SequenceExample; read it with FeatureList({:?})",
        feature.kind.dtype().name()
    ))
}

/// Of entries with one key, the last counts.
fn find<'a>(entries: Vec<(&[u8], Reader<'a>)>, name: &str) -> Option<Reader<'a>> {
    entries.into_iter().rfind(|(key, _)| *key == name.as_bytes()).map(|(_, value)| value)
}
