//! The SQL conditions that filter records. `docs/reference/conditions.md` describes the language.
//!
//! Text becomes tokens (`tokens`), which sqlparser parses and `parse` turns into a small `tree`.
//! `check` finds mistakes of names and types in it, `evaluate` runs it on a table, and `decide`
//! runs it on a file's statistics.

mod check;
mod decide;
mod evaluate;
mod like;
mod load;
mod mistake;
mod numbers;
mod parse;
mod scalar;
mod set;
mod tokens;
mod tree;
mod vector;

use std::sync::Arc;

use forebay_columns::{RowError, Statistics, Table};
use forebay_plan::{DType, Result, Shape};

use crate::{
    check::{Scope, Type},
    tree::Tree,
};

/// A parsed condition. Its clones share one tree.
#[derive(Clone, Debug)]
pub struct Condition {
    text: Arc<str>,
    tree: Arc<Tree>,
}

impl Condition {
    /// Parses SQL text, and finds the mistakes that do not depend on the fields.
    pub fn parse(text: &str) -> Result<Self> {
        let condition = Self { tree: Arc::new(parse::parse(text)?), text: text.into() };
        condition.check(&[], true)?;
        Ok(condition)
    }

    /// The fields that it reads, each once.
    pub fn fields(&self) -> &[String] {
        &self.tree.fields
    }

    /// Checks the names and types against the `fields` in scope, each with its type if that is
    /// known. With `is_open` there may be other fields too.
    pub fn check(&self, fields: &[(String, Option<(DType, Shape)>)], is_open: bool) -> Result<()> {
        let fields = fields.iter().map(|(name, form)| match form {
            Some((dtype, shape)) => (name.as_str(), Type::of_field(*dtype, shape)),
            None => (name.as_str(), Type::Unknown),
        });
        self.check_types(fields.collect(), is_open)
    }

    /// True for each row that is kept. The outer error is a mistake in the condition, given the
    /// table's fields. The inner one is a fault of one record.
    pub fn evaluate(&self, table: &Table) -> Result<Result<Vec<bool>, RowError>> {
        let fields = table.columns.iter().map(|(name, column)| (&**name, Type::of_column(column)));
        self.check_types(fields.collect(), false)?;
        let columns: Vec<_> = self.fields().iter().filter_map(|name| table.get(name)).collect();
        Ok(evaluate::evaluate(&self.tree, &columns, table.rows))
    }

    /// `Some(false)` if the statistics prove that no row is kept, and `Some(true)` if they prove
    /// that every row is. Fields without statistics must have passed [`Condition::check`].
    pub fn decide(&self, statistics: &dyn Fn(&str) -> Option<Statistics>) -> Option<bool> {
        let known: Vec<_> = self.fields().iter().map(|name| statistics(name)).collect();
        let fields = self.fields().iter().zip(&known).filter_map(|(name, known)| {
            Some((name.as_str(), Type::of_field(known.as_ref()?.dtype, &Shape::SCALAR)))
        });
        // A mistake is left for `evaluate` to report.
        self.check_types(fields.collect(), true).ok()?;
        decide::decide(&self.tree.root, &known)
    }

    fn check_types(&self, fields: Vec<(&str, Type)>, is_open: bool) -> Result<()> {
        let scope = Scope::new(&self.tree, fields, is_open);
        scope.condition(&self.tree.root).map_err(|mistake| mistake.into_error(&self.text))
    }
}

#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
