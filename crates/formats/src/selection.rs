//! The `columns` argument.

use forebay_plan::{DType, Error, Result, Schema, sources::Columns};

/// The columns that a source is to read, each with its dtype if that is given. Empty means all.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection(pub Vec<(String, Option<DType>)>);

/// Whether `name` is a member of the struct or object `outer`, at any depth.
pub(crate) fn is_member(name: &str, outer: &str) -> bool {
    name.strip_prefix(outer).is_some_and(|rest| rest.starts_with('.'))
}

impl Selection {
    pub fn new(columns: &Option<Columns>) -> Self {
        Self(columns.clone().map(|columns| columns.0).unwrap_or_default())
    }

    /// Whether this field is asked for, by its own name or by that of a struct around it.
    pub fn covers(&self, name: &str) -> bool {
        self.0.is_empty()
            || self.0.iter().any(|(column, _)| column == name || is_member(name, column))
    }

    /// The dtype given for this name.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.0.iter().find(|(column, _)| column == name)?.1
    }

    /// The fields asked for, in that order. Only `text` can turn into either numbers or strings.
    pub fn apply(&self, schema: Schema, text: bool) -> Result<Schema> {
        if self.0.is_empty() {
            return Ok(schema);
        }
        let mut selected = Schema::default();
        for (name, dtype) in &self.0 {
            let mut fields: Vec<_> =
                schema.fields.iter().filter(|f| is_member(&f.name, name)).collect();
            match schema.field(name) {
                Ok(field) => fields = vec![field],
                Err(error) if fields.is_empty() => return Err(error),
                Err(_) => {
                    let inside = schema.left_out.iter().filter(|(left, _)| is_member(left, name));
                    selected.left_out.extend(inside.cloned());
                }
            }
            for mut field in fields.into_iter().cloned() {
                let dtype = dtype.unwrap_or(field.dtype);
                if !text && dtype.size().is_some() != field.dtype.size().is_some() {
                    return Err(Error::pipeline(format!(
                        "field {:?} holds {}, which cannot be read as {dtype}",
                        field.name, field.dtype
                    )));
                }
                field.dtype = dtype;
                selected.set(field);
            }
        }
        Ok(selected)
    }
}
