//! `channels_first`: turns HWC into CHW.

use forebay_plan::{Result, Shape, stages};

use crate::{
    convert::{Change, Convert, transpose_shape},
    image::image_type,
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::ChannelsFirst, scope: &mut Scope) -> Result<Op> {
    let stages::ChannelsFirst { field } = stage;
    let input = image_type(scope, &field)?;
    if let Some(mut known) = input.clone() {
        if known.planar {
            return Err(known.refuse(&field, "with channels first already; remove this stage"));
        }
        if let Shape::Array(dims) = &mut known.shape {
            transpose_shape(dims);
        }
        known.planar = true;
        scope.set(&field, Some(known))?;
    }
    Ok(Op::Convert(field, Convert { input, change: Change::ChannelsFirst }))
}
