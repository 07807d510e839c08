//! `cast`: changes the dtype of a field, optionally scaling it.

use forebay_plan::{DType, Result, Stage};
use serde::Deserialize;

use crate::{
    args::ensure,
    convert::{Affine, Change, Convert},
    op::Op,
    scope::{Scope, Type},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Args {
    field: String,
    dtype: DType,
    scale: Option<f64>,
}

pub(super) fn plan(stage: &Stage, scope: &mut Scope) -> Result<Op> {
    let Args { field, dtype, scale } = stage.args()?;
    ensure(dtype.size().is_some(), "dtype must be a type of number, such as float32")?;
    ensure(scale.is_none_or(f64::is_finite), "scale must be finite")?;
    let input = scope.numbers(&field)?;
    scope.set(&field, input.clone().map(|input| Type { dtype, ..input }))?;
    let affine = Affine::scale(scale.unwrap_or(1.0));
    if affine.is_identity() && input.as_ref().is_some_and(|input| input.dtype == dtype) {
        return Ok(Op::Nothing);
    }
    Ok(Op::Convert(
        field,
        Convert { input, change: Change::Numbers { dtype, affine, planar: false } },
    ))
}
