//! `random_erasing`: overwrites a random rectangle in some images.

use forebay_plan::{Error, Result, Shape, stages};
use toml::Value;

use crate::{
    args::{RATIOS, probability, range},
    convert::{Change, Convert, Eraser},
    image::image_type,
    literal,
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::RandomErasing, scope: &mut Scope) -> Result<Op> {
    let stages::RandomErasing { field, p, scale, ratio, value } = stage;
    let is_number = |value: &Value| value.is_integer() || value.is_float();
    let value = match value {
        Value::String(word) if word == "random" => None,
        Value::Array(all) if !all.is_empty() && all.iter().all(is_number) => Some(all.into()),
        value if is_number(&value) => Some(value),
        _ => {
            return Err(Error::pipeline(
                "value must be a number, one for each channel, or \"random\"",
            ));
        }
    };
    let mut eraser = Eraser {
        p: probability(p)?,
        scale: range("scale", &scale, [0.0, 1.0])?,
        ratio: range("ratio", &ratio, RATIOS)?,
        values: None,
        planar: false,
    };
    let input = image_type(scope, &field)?;
    if let Some(known) = &input {
        if value.is_none() && !known.dtype.is_float() {
            return Err(known.refuse(&field, "but random values take floats; normalize first"));
        }
        eraser.planar = known.planar;
        eraser.values = value.map(|value| literal::encode_all(&value, known.dtype)).transpose()?;
        if let Shape::Array(dims) = &known.shape
            && eraser.channels(dims).is_some()
            && !eraser.fits(dims)
        {
            return Err(
                known.refuse(&field, "so value must be one number, or one for each channel")
            );
        }
    }
    Ok(Op::Convert(field, Convert { input, change: Change::Erase(eraser) }))
}
