//! The names, types and shapes of a record's fields.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The type of a field's values. Numbers are named as in NumPy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "&'static str", try_from = "String")]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    F64,
    Bytes,
    Str,
}

const DTYPES: [(DType, &str, Option<usize>); 15] = [
    (DType::Bool, "bool", Some(1)),
    (DType::U8, "uint8", Some(1)),
    (DType::I8, "int8", Some(1)),
    (DType::U16, "uint16", Some(2)),
    (DType::I16, "int16", Some(2)),
    (DType::U32, "uint32", Some(4)),
    (DType::I32, "int32", Some(4)),
    (DType::U64, "uint64", Some(8)),
    (DType::I64, "int64", Some(8)),
    (DType::F16, "float16", Some(2)),
    (DType::BF16, "bfloat16", Some(2)),
    (DType::F32, "float32", Some(4)),
    (DType::F64, "float64", Some(8)),
    (DType::Bytes, "bytes", None),
    (DType::Str, "str", None),
];

impl DType {
    /// The name used in pipelines and on the wire.
    pub fn name(self) -> &'static str {
        DTYPES[self as usize].1
    }

    /// Bytes in one value, or `None` for bytes and strings.
    pub fn size(self) -> Option<usize> {
        DTYPES[self as usize].2
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        DTYPES.iter().find(|row| row.1 == name).map(|row| row.0).ok_or_else(|| {
            let names = DTYPES.map(|row| row.1).join(", ");
            Error::pipeline(format!("unknown dtype {name:?}; use one of {names}"))
        })
    }
}

impl TryFrom<String> for DType {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

impl From<DType> for &'static str {
    fn from(dtype: DType) -> Self {
        dtype.name()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The shape of one record's value, as far as it is known before reading.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// An array, or a scalar if there are no dimensions. `None` is a dimension that may differ
    /// between records, though the records of one batch have to agree.
    Array(Vec<Option<usize>>),
    /// A list of any length, whose items have these dimensions.
    Ragged(Vec<usize>),
    /// An array of which even the rank is unknown.
    Unknown,
}

impl Shape {
    /// The shape of a single value.
    pub const SCALAR: Self = Self::Array(Vec::new());

    /// An array with every dimension known.
    pub fn fixed(dims: &[usize]) -> Self {
        Self::Array(dims.iter().copied().map(Some).collect())
    }

    /// The dimensions, if every one is known.
    pub fn dims(&self) -> Option<Vec<usize>> {
        match self {
            Self::Array(dims) => dims.iter().copied().collect(),
            Self::Ragged(_) | Self::Unknown => None,
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<String> = match self {
            Self::Array(dims) if dims.is_empty() => return Ok(()),
            Self::Array(dims) => {
                dims.iter().map(|dim| dim.map_or("?".into(), |dim| dim.to_string())).collect()
            }
            Self::Ragged(item) => {
                ["ragged".into()].into_iter().chain(item.iter().map(usize::to_string)).collect()
            }
            Self::Unknown => vec!["...".into()],
        };
        write!(f, "[{}]", dims.join(", "))
    }
}

/// One field of a record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    /// Its key in a batch.
    pub name: String,
    /// The type of its values.
    pub dtype: DType,
    /// The shape of one record's value.
    pub shape: Shape,
}

impl Field {
    /// A field of any shape.
    pub fn new(name: impl Into<String>, dtype: DType, shape: Shape) -> Self {
        Self { name: name.into(), dtype, shape }
    }

    /// A field with one value per record.
    pub fn scalar(name: impl Into<String>, dtype: DType) -> Self {
        Self::new(name, dtype, Shape::SCALAR)
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{}", self.name, self.dtype, self.shape)
    }
}

/// The fields of a record, in the order in which a batch lists them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    /// The fields, with distinct names.
    pub fields: Vec<Field>,
    /// Fields of the source that have no tensor form, each with the reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<(String, String)>,
}

impl Schema {
    /// A schema with these fields.
    pub fn new(fields: Vec<Field>) -> Self {
        Self { fields, left_out: Vec::new() }
    }

    /// The field of this name, or an error that lists the right names.
    pub fn field(&self, name: &str) -> Result<&Field> {
        self.fields.iter().find(|field| field.name == name).ok_or_else(|| {
            let is_named = |left: &str| {
                left.strip_prefix(name)
                    .is_some_and(|member| member.is_empty() || member.starts_with('.'))
            };
            if let Some((_, reason)) = self.left_out.iter().find(|(left, _)| is_named(left)) {
                return Error::pipeline(format!("field {name:?} cannot be read: {reason}"));
            }
            let names: Vec<_> = self.fields.iter().map(|f| format!("{:?}", f.name)).collect();
            Error::pipeline(format!("no field {name:?}; the fields are {}", names.join(", ")))
        })
    }

    /// Replaces the field of the same name, or adds this one at the end.
    pub fn set(&mut self, field: Field) {
        match self.fields.iter_mut().find(|old| old.name == field.name) {
            Some(old) => *old = field,
            None => self.fields.push(field),
        }
    }
}
