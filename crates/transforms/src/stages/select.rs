//! `select`: keeps some fields, in the order given.

use forebay_plan::{Result, stages};

use crate::{
    args::ensure,
    op::Op,
    scope::{Scope, distinct},
};

pub(super) fn plan(stage: stages::Select, scope: &mut Scope) -> Result<Op> {
    let stages::Select { fields } = stage;
    ensure(!fields.is_empty(), "name at least one field")?;
    distinct(&fields)?;
    // A name that is no field stays in `pad`, to be reported as the mistake that it is.
    let dropped = |name: &&String| !fields.contains(name) && scope.get(name).is_ok();
    let unpadded: Vec<_> = scope.pad.keys().filter(dropped).cloned().collect();
    for name in &unpadded {
        scope.remove(name);
    }
    let kept = fields
        .into_iter()
        .filter(|name| Some(name) != scope.mask.as_ref())
        .map(|name| scope.get(&name).map(|known| (name, known)));
    scope.fields = kept.collect::<Result<_>>()?;
    scope.open = false;
    Ok(Op::Nothing)
}
