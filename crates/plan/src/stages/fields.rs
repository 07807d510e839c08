//! The stages that add, drop, rename and mend fields.

use std::collections::BTreeMap;

use super::{Declaration, FieldValues, Role};
use crate::arguments::arguments;

arguments! {
    /// Adds each record's number in source order.
    pub struct WithIndex {
        /// The new field.
        name: String = "index".to_owned(),
    }
}

impl Declaration for WithIndex {}

arguments! {
    /// Adds a field that tells which input of a `mix` a record comes from.
    pub struct SourceField {
        /// The new field.
        name: String,
        /// The input's place among the inputs, from 0.
        place: i64,
    }
}

impl Declaration for SourceField {}

arguments! {
    /// Keeps some fields.
    pub struct Select {
        /// The fields, in their new order.
        fields: Vec<String>,
    }
}

impl Declaration for Select {}

arguments! {
    /// Gives fields new names, all at once.
    pub struct Rename {
        /// From each old name to its new one.
        names: BTreeMap<String, String>,
    }
}

impl Rename {
    /// The name that `field` had before this stage.
    pub fn old_name<'a>(&'a self, field: &'a str) -> &'a str {
        self.names.iter().find(|(_, new)| *new == field).map_or(field, |(old, _)| old)
    }
}

impl Declaration for Rename {}

arguments! {
    /// Adds a field with the values of another, such as a second view of an image.
    pub struct Copy {
        /// The field.
        field: String,
        /// The new field.
        into: String,
    }
}

impl Declaration for Copy {}

arguments! {
    /// Replaces fields of one shape with one field that has a dimension more.
    pub struct Stack {
        /// The fields, in order.
        fields: Vec<String>,
        /// The new field.
        into: String,
    }
}

impl Declaration for Stack {}

arguments! {
    /// Replaces fields with one that has, in each record, the first of them that is present.
    pub struct Coalesce {
        /// The fields, in order of preference.
        fields: Vec<String>,
        /// The new field.
        into: String,
    }
}

impl Declaration for Coalesce {}

arguments! {
    /// Replaces missing values.
    pub struct FillNull {
        /// The replacement for each field.
        values: FieldValues,
    }
}

impl Declaration for FillNull {}

arguments! {
    /// Leaves out bad records, wherever in the pipeline they fail.
    #[derive(Copy)]
    pub struct SkipErrors {
        /// The most to leave out for each rank and epoch.
        limit: u64 = 100,
        /// Whether to read the start of a file that is cut short.
        truncated: bool = false,
    }
}

impl Declaration for SkipErrors {
    fn role(&self) -> Role {
        Role::Setting
    }
}
