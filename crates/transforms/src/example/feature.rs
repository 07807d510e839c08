//! What `parse_example` expects of one feature.

use std::sync::Arc;

use forebay_plan::{DType, Error, Result, Shape, stages};

use super::wire::Kind;
use crate::{args::ensure, literal, rows, scope::Type};

/// One feature to parse.
#[derive(Clone, Debug)]
pub(crate) struct Feature {
    pub name: Arc<str>,
    pub(super) kind: Kind,
    /// `None` for a list of any length.
    pub(super) shape: Option<Vec<usize>>,
    /// One value to repeat, or all of them.
    pub(super) default: Option<Vec<Vec<u8>>>,
    /// Whether it is a feature list, in which case `shape` is that of each step.
    pub is_sequence: bool,
}

impl Feature {
    pub fn new(name: &str, declared: stages::Feature) -> Result<Self> {
        let stages::Feature { dtype, shape, default, ragged, sequence } = declared;
        let kinds = [Kind::Bytes, Kind::Float, Kind::Int];
        let Some(kind) = kinds.into_iter().find(|kind| kind.dtype().name() == dtype) else {
            return Err(Error::pipeline(format!(
                "an Example holds bytes, int64 or float32, not {dtype:?}; parse one of those, then cast"
            )));
        };
        ensure(
            !ragged || (shape.is_none() && default.is_none()),
            "a ragged feature has no shape and no default",
        )?;
        let shape = (!ragged).then(|| shape.unwrap_or_default());
        let dims = shape.as_deref().unwrap_or_default();
        ensure(
            !sequence || (!ragged && default.is_none()),
            "a feature list has a shape for its steps, and no default",
        )?;
        ensure(
            !sequence || kind != Kind::Bytes || dims.is_empty(),
            "a feature list of bytes has one value in each step, so leave its shape out",
        )?;
        ensure(
            dims.len() < 32 && !dims.contains(&0),
            "shape may have up to 31 dimensions, each at least 1",
        )?;
        rows::value_bytes(if kind == Kind::Float { DType::F32 } else { DType::I64 }, dims)
            .map_err(Error::pipeline)?;
        let default = default.map(|value| literal::encode_all(&value, kind.dtype())).transpose();
        let default = default.map_err(|error| error.context("default"))?;
        ensure(
            default
                .as_ref()
                .is_none_or(|all| all.len() == 1 || all.len() == dims.iter().product::<usize>()),
            "default must be one value, or as many as the shape holds",
        )?;
        Ok(Self { name: name.into(), kind, shape, default, is_sequence: sequence })
    }

    pub fn field_type(&self) -> Type {
        let shape = match &self.shape {
            Some(dims) if self.is_sequence => Shape::Ragged(dims.clone()),
            Some(dims) if dims.is_empty() || self.kind != Kind::Bytes => Shape::fixed(dims),
            _ => Shape::Ragged(Vec::new()),
        };
        Type::new(self.kind.dtype(), shape)
    }

    /// The number of values in each record, if it is fixed.
    pub(super) fn count(&self) -> Option<usize> {
        self.shape.as_ref().map(|dims| dims.iter().product())
    }

    pub(super) fn is_one_number(&self) -> bool {
        self.kind != Kind::Bytes && self.count() == Some(1)
    }

    pub(super) fn is_one_string(&self) -> bool {
        self.kind == Kind::Bytes && self.shape.as_ref().is_some_and(Vec::is_empty)
    }
}
