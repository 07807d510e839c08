//! `decode_image`: turns the bytes of an image file into pixels.

use forebay_image::{DecodeOptions, Mode};
use forebay_plan::{DType, Error, Result, Shape, Stage};
use serde::Deserialize;

use crate::{
    image::{Action, ImageOp},
    op::Op,
    scope::{Scope, Type},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Args {
    field: String,
    mode: Option<String>,
    #[serde(default)]
    apply_exif_orientation: bool,
}

pub(super) fn plan(stage: &Stage, scope: &mut Scope) -> Result<Op> {
    let Args { field, mode, apply_exif_orientation } = stage.args()?;
    let mode = match mode.as_deref().unwrap_or("rgb") {
        "rgb" => Mode::Rgb,
        "gray" => Mode::Gray,
        "rgba" => Mode::Rgba,
        other => {
            return Err(Error::pipeline(format!("unknown mode {other:?}; use rgb, gray or rgba")));
        }
    };
    scope.bytes(&field)?;
    let shape = Shape::Array(vec![None, None, Some(mode.channels())]);
    scope.set(&field, Some(Type::new(DType::U8, shape)))?;
    let action = Action::Decode(DecodeOptions { mode, apply_exif_orientation });
    Ok(Op::Image(ImageOp { fields: vec![field], action, heavy: true }))
}
