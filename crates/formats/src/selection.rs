//! The `columns` argument.

use forebay_plan::{
    DType, Error, Result, Schema,
    sources::{ColumnType, Columns},
};

/// The columns that a source is to read, and how.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    /// Each with its dtype if that is given. Empty means all.
    pub columns: Vec<(String, Option<DType>)>,
    /// The names to read as JSON text, wherever they hold nested values.
    json: Vec<String>,
}

/// Whether `name` is a member of the struct or object `outer`, at any depth.
pub(crate) fn is_member(name: &str, outer: &str) -> bool {
    name.strip_prefix(outer).is_some_and(|rest| rest.starts_with('.'))
}

impl Selection {
    pub fn new(columns: &Option<Columns>) -> Self {
        let mut selection = Self::default();
        for (name, column_type) in columns.iter().flat_map(|columns| &columns.0) {
            let dtype = match *column_type {
                ColumnType::Auto => None,
                ColumnType::DType(dtype) => Some(dtype),
                ColumnType::Json => {
                    selection.json.push(name.clone());
                    Some(DType::Str)
                }
            };
            selection.columns.push((name.clone(), dtype));
        }
        selection
    }

    /// The same, with a source's `json_fields`.
    pub fn with_json(mut self, json_fields: &[String]) -> Self {
        self.json.extend_from_slice(json_fields);
        self
    }

    /// Whether `columns` has this very name.
    pub fn names(&self, name: &str) -> bool {
        self.columns.iter().any(|(column, _)| column == name)
    }

    /// Whether `columns` names a member of this struct or object.
    pub fn names_member_of(&self, outer: &str) -> bool {
        self.columns.iter().any(|(column, _)| is_member(column, outer))
    }

    /// Whether a nested value of this name is read whole, as JSON text.
    pub fn wants_json(&self, name: &str) -> bool {
        self.json.iter().any(|json| json == name) && !self.names_member_of(name)
    }

    /// Whether this field is asked for, by its own name or by that of a struct around it.
    pub fn covers(&self, name: &str) -> bool {
        self.columns.is_empty()
            || self.columns.iter().any(|(column, _)| column == name || is_member(name, column))
    }

    /// The dtype given for this name.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.columns.iter().find(|(column, _)| column == name)?.1
    }

    /// Whether a dtype is given for a struct around this field.
    pub fn has_dtype_around(&self, name: &str) -> bool {
        self.columns.iter().any(|(column, dtype)| dtype.is_some() && is_member(name, column))
    }

    /// The same without the members of structs that a shard lacks, and so another may have.
    pub fn without_members_absent_from(&self, schema: &Schema) -> Self {
        let is_there = |name: &str| {
            let names = schema.fields.iter().map(|field| &field.name);
            let mut names = names.chain(schema.left_out.iter().map(|(left, _)| left));
            names.any(|own| own == name || is_member(own, name))
        };
        let mut columns = self.columns.clone();
        columns.retain(|(name, _)| !name.contains('.') || is_there(name));
        Self { columns, json: Vec::new() }
    }

    /// The fields asked for, in that order. Only `text` can turn into either numbers or strings.
    pub fn apply(&self, schema: Schema, text: bool) -> Result<Schema> {
        if self.columns.is_empty() {
            return Ok(schema);
        }
        let mut selected = Schema::default();
        for (name, dtype) in &self.columns {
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
