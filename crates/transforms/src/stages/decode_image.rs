//! `decode_image`: turns the bytes of an image file into pixels.

use forebay_image::{DecodeOptions, Mode};
use forebay_plan::{
    DType, Result, Shape,
    stages::{self, ImageMode},
};

use crate::{
    image::{Action, ImageOp},
    op::Op,
    scope::{Scope, Type},
};

pub(super) fn plan(stage: stages::DecodeImage, scope: &mut Scope) -> Result<Op> {
    let stages::DecodeImage { field, mode, apply_exif_orientation } = stage;
    let mode = match mode {
        ImageMode::Rgb => Mode::Rgb,
        ImageMode::Gray => Mode::Gray,
        ImageMode::Rgba => Mode::Rgba,
    };
    scope.bytes(&field)?;
    let shape = Shape::Array(vec![None, None, Some(mode.channels())]);
    scope.set(&field, Some(Type::new(DType::U8, shape)))?;
    let action = Action::Decode(DecodeOptions { mode, apply_exif_orientation });
    Ok(Op::Image(ImageOp { fields: vec![field], action, heavy: true }))
}
