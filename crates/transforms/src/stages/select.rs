//! `select`: keeps some fields, in the order given.

use forebay_plan::{Result, Stage};
use serde::Deserialize;

use crate::{
    args::ensure,
    op::Op,
    scope::{Scope, distinct},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Args {
    fields: Vec<String>,
}

pub(super) fn plan(stage: &Stage, scope: &mut Scope) -> Result<Op> {
    let Args { fields } = stage.args()?;
    ensure(!fields.is_empty(), "name at least one field")?;
    distinct(&fields)?;
    scope.pad.retain(|name, _| fields.iter().any(|field| field == name));
    let kept = fields
        .into_iter()
        .filter(|name| Some(name) != scope.mask.as_ref())
        .map(|name| scope.get(&name).map(|known| (name, known)));
    scope.fields = kept.collect::<Result<_>>()?;
    scope.open = false;
    Ok(Op::Nothing)
}
