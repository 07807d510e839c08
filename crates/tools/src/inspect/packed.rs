//! How to read what `forebay pack` wrote.

use forebay_formats::ledger::{Ledger, StoredField};
use forebay_plan::{Args, DType, StageCall, stages};

use crate::source::{shape, stage, table};

/// The stages that bring the fields back with their types, where the ledger knows them.
pub(crate) fn parsing_stages(ledger: &Ledger) -> Option<Vec<StageCall>> {
    let (mut features, mut after) = (Args::new(), Vec::new());
    let list = |kind: &str| table([("dtype", kind.into()), ("ragged", true.into())]);
    for stored @ StoredField { field, raw, missing } in &ledger.fields {
        let (name, dtype) = (("field", field.name.as_str().into()), field.dtype);
        let kind = match dtype.size() {
            Some(_) if dtype.is_float() && !raw => DType::F32,
            Some(_) if !raw => DType::I64,
            _ => DType::Bytes,
        };
        let dims = field.shape.dims();
        let mut spec = table([("dtype", kind.name().into())]);
        match &dims {
            _ if *raw && !missing => {
                let dims = dims.as_deref().map_or(vec![-1].into(), shape);
                let dtype = ("dtype", dtype.name().into());
                after.push(stage(stages::DecodeRaw::KIND, [name, dtype, ("shape", dims)]));
            }
            Some(dims) if !missing => {
                if !dims.is_empty() {
                    spec.insert("shape".into(), shape(dims));
                }
                if dtype != kind && !matches!(dtype, DType::Str | DType::F64) {
                    after.push(stage(stages::Cast::KIND, [name, ("dtype", dtype.name().into())]));
                }
            }
            _ => spec = list(kind.name()),
        }
        features.insert(field.name.clone(), spec.into());
        if let Some(name) = stored.shape_feature() {
            features.insert(name, list("int64").into());
        }
    }
    if features.is_empty() {
        return None;
    }
    let parse = stage(stages::ParseExample::KIND, [("features", features.into())]);
    Some([vec![parse], after].concat())
}
