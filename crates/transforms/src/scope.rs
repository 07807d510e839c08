//! The fields at one point of a pipeline, as far as they are known.

use std::collections::HashSet;

use forebay_plan::{Args, DType, Error, Field, Result, Schema, Shape};

use crate::MAX_VALUE_BYTES;

/// The type of a field.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Type {
    pub dtype: DType,
    pub shape: Shape,
    /// Whether `channels_first` has been applied.
    pub planar: bool,
}

impl Type {
    pub fn new(dtype: DType, shape: Shape) -> Self {
        Self { dtype, shape, planar: false }
    }

    /// The bytes in one record's value, if they are always the same.
    pub fn bytes(&self) -> Option<usize> {
        Some(self.shape.dims()?.into_iter().fold(self.dtype.size()?, usize::saturating_mul))
    }

    /// Whether it is a list of numbers, or an array of them that may have one dimension.
    pub fn may_be_list(&self) -> bool {
        let has_one_dimension = match &self.shape {
            Shape::Ragged(item) => item.is_empty(),
            Shape::Array(dims) => dims.len() == 1,
            Shape::Unknown => true,
        };
        has_one_dimension && self.dtype.size().is_some()
    }

    /// The error for a stage that needs something else.
    pub fn refuse(&self, field: &str, need: &str) -> Error {
        Error::pipeline(format!("field {field:?} is {}{}, {need}", self.dtype, self.shape))
    }
}

/// The fields at one point of a pipeline.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scope {
    /// In order, each with its type if that is known.
    pub fields: Vec<(String, Option<Type>)>,
    /// Whether there may be other fields, as when the source has not been opened.
    pub open: bool,
    /// The fields that `batch` is to pad, under their present names, each with its filler.
    pub pad: Args,
    /// After `batch`, the name of its mask. Stages cannot work on it, as it is added last.
    pub mask: Option<String>,
    left_out: Vec<(String, String)>,
}

impl Scope {
    pub fn new(source: Option<&Schema>) -> Self {
        let Some(source) = source else {
            return Self { open: true, ..Self::default() };
        };
        let typed = |f: &Field| (f.name.clone(), Some(Type::new(f.dtype, f.shape.clone())));
        let fields = source.fields.iter().map(typed).collect();
        Self { fields, open: false, left_out: source.left_out.clone(), ..Self::default() }
    }

    /// A field's type, if it is known, or an error that lists the right names.
    pub fn get(&self, name: &str) -> Result<Option<Type>> {
        match self.fields.iter().find(|field| field.0 == name) {
            Some((_, known)) => Ok(known.clone()),
            None if self.mask.as_deref() == Some(name) => Err(Error::pipeline(format!(
                "field {name:?} is the mask of batch, which is added after all other stages"
            ))),
            None if self.open => Ok(None),
            None => {
                let fields = self.fields.iter().map(|f| Field::scalar(&f.0, DType::Bytes));
                let names = Schema { fields: fields.collect(), left_out: self.left_out.clone() };
                names.field(name).map(|_| None)
            }
        }
    }

    /// As [`Self::get`], for a field that must hold numbers.
    pub fn numbers(&self, name: &str) -> Result<Option<Type>> {
        match self.get(name)? {
            Some(known) if known.dtype == DType::Bytes => {
                Err(known.refuse(name, "not numbers; add decode_image or decode_raw first"))
            }
            Some(known) if known.dtype == DType::Str => Err(known.refuse(name, "not numbers")),
            known => Ok(known),
        }
    }

    /// Checks that a field holds one byte string for each record.
    pub fn bytes(&self, name: &str) -> Result<()> {
        match self.get(name)? {
            Some(known) if known.dtype != DType::Bytes || known.shape != Shape::SCALAR => {
                Err(known.refuse(name, "but this stage needs bytes"))
            }
            _ => Ok(()),
        }
    }

    /// Replaces the field of this name, or adds it at the end.
    pub fn set(&mut self, name: &str, known: Option<Type>) -> Result<()> {
        if known.as_ref().and_then(Type::bytes) > Some(MAX_VALUE_BYTES) {
            return Err(Error::pipeline(format!(
                "field {name:?} would be over the limit of 1 GiB for one record"
            )));
        }
        match self.fields.iter_mut().find(|field| field.0 == name) {
            Some(field) => field.1 = known,
            None => self.fields.push((name.to_owned(), known)),
        }
        Ok(())
    }

    /// Adds a field that must be new.
    pub fn add(&mut self, name: &str, known: Option<Type>) -> Result<()> {
        if self.fields.iter().any(|field| field.0 == name) {
            return Err(Error::pipeline(format!(
                "there is a field {name:?} already; choose another name"
            )));
        }
        self.set(name, known)
    }

    pub fn remove(&mut self, name: &str) {
        self.fields.retain(|field| field.0 != name);
        self.pad.remove(name);
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.fields.iter().map(|field| field.0.clone())
    }

    /// The schema, if every field and type is known.
    pub fn schema(&self) -> Option<Schema> {
        let fields = self.fields.iter().map(|(name, known)| {
            known.as_ref().map(|known| Field::new(name, known.dtype, known.shape.clone()))
        });
        fields.collect::<Option<_>>().filter(|_| !self.open).map(Schema::new)
    }
}

/// Refuses a list that names a field twice.
pub(crate) fn distinct<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.into_iter().find(|name| !seen.insert(*name)) {
        Some(name) => Err(Error::pipeline(format!("field {name:?} is named twice"))),
        None => Ok(()),
    }
}
