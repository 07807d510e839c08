//! A pipeline that yields batches of a data set as it is.

use forebay_columns::{Column, Values};
use forebay_compile::needed_interleave;
use forebay_plan::{
    Args, DType, Manifest, Order, Pipeline, Plan, Result, Shape, SourceCall, StageCall, stages,
};

use super::{images, sample::Sample};
use crate::source::stage;

const BATCH_SIZE: i64 = 32;

pub(super) fn pipeline(
    source: SourceCall,
    manifest: &Manifest,
    sample: &Sample,
) -> Result<Pipeline> {
    let mut stages = vec![shuffle(&source, manifest)?];
    stages.extend(sample.parsing.iter().cloned());
    stages.extend(images::stages(sample));
    let (mut fill, mut pad) = (Args::new(), Args::new());
    for field in &sample.schema.fields {
        let Some(column) = sample.table.get(&field.name) else { continue };
        let zero = if field.dtype == DType::Bool { false.into() } else { toml::Value::from(0) };
        if field.dtype.size().is_some() {
            if !field.dtype.is_float() && has_nulls(column) {
                fill.insert(field.name.clone(), zero.clone());
            }
            if !matches!(field.shape, Shape::Ragged(_)) && field.shape.dims().is_none() {
                pad.insert(field.name.clone(), zero);
            }
        }
    }
    stages.extend(
        (!fill.is_empty()).then(|| stage(stages::FillNull::KIND, [("values", fill.into())])),
    );
    let mut batch = stage(stages::Batch::KIND, [("size", BATCH_SIZE.into())]);
    batch.args.extend((!pad.is_empty()).then(|| ("pad".to_owned(), pad.into())));
    stages.push(batch);
    Ok(Pipeline { source, stages })
}

/// A `shuffle`, with `interleave` if the data mixes poorly without it.
fn shuffle(source: &SourceCall, manifest: &Manifest) -> Result<StageCall> {
    let mut shuffle = stage(stages::Shuffle::KIND, []);
    let plan = Plan::new(Pipeline { source: source.clone(), stages: vec![shuffle.clone()] })?;
    if let Some(interleave) = needed_interleave(&Order::new(plan.sequence(), manifest, 0), manifest)
    {
        shuffle.args.insert("interleave".to_owned(), (interleave as i64).into());
    }
    Ok(shuffle)
}

fn has_nulls(column: &Column) -> bool {
    match &column.values {
        Values::Ragged(ragged) => has_nulls(&ragged.items),
        _ => column.nulls.as_ref().is_some_and(|nulls| nulls.contains(&true)),
    }
}
