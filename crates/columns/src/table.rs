//! Named columns of equal length.

use std::sync::Arc;

use forebay_plan::{Error, Result};

use crate::{Column, Element, Values};

/// Named columns of equal length, in the order in which a batch lists them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// The length of every column. It counts even when there are none.
    pub rows: usize,
    /// The columns, with distinct names.
    pub columns: Vec<(Arc<str>, Column)>,
}

impl Table {
    /// A table of `rows` rows with no columns yet.
    pub fn new(rows: usize) -> Self {
        Self { rows, columns: Vec::new() }
    }

    /// The column of this name.
    pub fn get(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|(key, _)| **key == *name).map(|(_, column)| column)
    }

    /// The numbers of a dense column, in row-major order.
    pub fn values<T: Element>(&self, name: &str) -> Result<&[T]> {
        let values = self.get(name).and_then(|column| match &column.values {
            Values::Dense(dense) => dense.values(),
            _ => None,
        });
        values.ok_or_else(|| {
            Error::pipeline(format!("there is no dense {} field {name:?}", T::DTYPE))
        })
    }

    /// Replaces the column of this name, or adds it at the end.
    pub fn set(&mut self, name: impl Into<Arc<str>>, column: impl Into<Column>) {
        let (name, column) = (name.into(), column.into());
        debug_assert_eq!(column.rows(), self.rows, "rows of {name}");
        match self.columns.iter_mut().find(|(key, _)| *key == name) {
            Some((_, old)) => *old = column,
            None => self.columns.push((name, column)),
        }
    }

    /// Takes out the column of this name.
    pub fn remove(&mut self, name: &str) -> Option<Column> {
        let index = self.columns.iter().position(|(key, _)| **key == *name)?;
        Some(self.columns.remove(index).1)
    }

    /// The bytes of memory that it keeps alive.
    pub fn held_bytes(&self) -> usize {
        self.columns.iter().map(|(_, column)| column.held_bytes()).sum()
    }

    /// Picks rows, each given as an index into `sources` and a row there. `sources` is not empty,
    /// and all have the same fields in the same order.
    pub fn gather(sources: &[&Self], picks: &[(u32, u32)]) -> Result<Self> {
        Self::combine(sources, picks.len(), |columns| Column::gather(columns, picks))
    }

    /// As [`Self::gather`], but no string is copied.
    pub fn point_to(sources: &[&Self], picks: &[(u32, u32)]) -> Result<Self> {
        Self::combine(sources, picks.len(), |columns| Column::point_to(columns, picks))
    }

    /// Joins tables that have the same fields in the same order. `parts` is not empty.
    pub fn concat(mut parts: Vec<Self>) -> Result<Self> {
        // A part with no rows may not know its shapes.
        if parts.iter().any(|part| part.rows > 0) {
            parts.retain(|part| part.rows > 0);
        } else {
            parts.truncate(1);
        }
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        let rows = parts.iter().map(|part| part.rows).sum();
        Self::combine(&parts.iter().collect::<Vec<_>>(), rows, Column::concat)
    }

    fn combine(
        sources: &[&Self],
        rows: usize,
        combine: impl Fn(&[&Column]) -> Result<Column>,
    ) -> Result<Self> {
        let first = sources[0];
        let uneven = || Error::data("records of one batch have different fields");
        if sources.iter().any(|source| source.columns.len() != first.columns.len()) {
            return Err(uneven());
        }
        let mut table = Self::new(rows);
        for (index, (name, _)) in first.columns.iter().enumerate() {
            let mut columns = Vec::with_capacity(sources.len());
            for source in sources {
                let (key, column) = &source.columns[index];
                if !Arc::ptr_eq(key, name) && key != name {
                    return Err(uneven());
                }
                columns.push(column);
            }
            let column =
                combine(&columns).map_err(|error| error.context(format_args!("field {name:?}")))?;
            table.columns.push((name.clone(), column));
        }
        Ok(table)
    }
}
