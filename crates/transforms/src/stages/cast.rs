//! `cast`: changes the dtype of a field, optionally scaling it.

use forebay_plan::{Result, stages};

use crate::{
    args::ensure,
    convert::{Affine, Change, Convert},
    op::Op,
    scope::{Scope, Type},
};

pub(super) fn plan(stage: stages::Cast, scope: &mut Scope) -> Result<Op> {
    let stages::Cast { field, dtype, scale } = stage;
    ensure(dtype.size().is_some(), "dtype must be a type of number, such as float32")?;
    ensure(scale.is_finite(), "scale must be finite")?;
    let input = scope.numbers(&field)?;
    scope.set(&field, input.clone().map(|input| Type { dtype, ..input }))?;
    let affine = Affine::scale(scale);
    if affine.is_identity() && input.as_ref().is_some_and(|input| input.dtype == dtype) {
        return Ok(Op::Nothing);
    }
    Ok(Op::Convert(
        field,
        Convert { input, change: Change::Numbers { dtype, affine, planar: false } },
    ))
}
