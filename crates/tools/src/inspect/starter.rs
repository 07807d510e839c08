//! A pipeline that yields batches of a data set as it is.

use forebay_columns::{Column, Values};
use forebay_compile::needed_interleave;
use forebay_image::Size;
use forebay_plan::{
    Args, DType, Manifest, Order, Pipeline, Plan, Result, Shape, SourceCall, StageCall, stages,
};

use super::sample::{Sample, image_sizes};
use crate::source::{shape, stage};

const BATCH_SIZE: i64 = 32;
const SIDE: usize = 224;
/// One image tells little about the sizes of the others.
const MIN_SAME_SIZE: usize = 8;

pub(super) fn pipeline(
    source: SourceCall,
    manifest: &Manifest,
    sample: &Sample,
) -> Result<Pipeline> {
    let mut stages = vec![shuffle(&source, manifest)?];
    stages.extend(sample.parsing.iter().cloned());
    let (mut fill, mut pad) = (Args::new(), Args::new());
    for field in &sample.schema.fields {
        let Some(column) = sample.table.get(&field.name) else { continue };
        let name = || ("field", field.name.as_str().into());
        let zero = if field.dtype == DType::Bool { false.into() } else { toml::Value::from(0) };
        if field.dtype.size().is_some() {
            if !field.dtype.is_float() && has_nulls(column) {
                fill.insert(field.name.clone(), zero.clone());
            }
            if !matches!(field.shape, Shape::Ragged(_)) && field.shape.dims().is_none() {
                pad.insert(field.name.clone(), zero);
            }
        } else if let Some(sizes) = image_sizes(column).filter(|_| field.dtype == DType::Bytes) {
            stages.push(stage(stages::DecodeImage::KIND, [name()]));
            let Size { height, width } = sizes[0];
            let is_uniform = sizes.iter().all(|size| *size == sizes[0])
                && (sample.is_all || sizes.len() >= MIN_SAME_SIZE);
            if is_uniform && height.max(width) <= SIDE {
                stages
                    .push(stage(stages::Resize::KIND, [name(), ("size", shape(&[height, width]))]));
            } else {
                let size = || ("size", (SIDE as i64).into());
                stages.extend(
                    [stages::Resize::KIND, stages::CenterCrop::KIND]
                        .map(|kind| stage(kind, [name(), size()])),
                );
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
