//! Records as they were read, the bad ones among them.

use std::ops::Range;

use forebay_columns::{RowError, Table};
use forebay_plan::Result;

/// Records as a table, and which of them are bad.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rows {
    /// A row for every record. A bad record's row is a placeholder.
    pub table: Table,
    /// The bad records, in order, each once.
    pub faults: Vec<RowError>,
}

impl Rows {
    /// Rows of which none is bad.
    pub fn valid(table: Table) -> Self {
        Self { table, faults: Vec::new() }
    }

    /// What is wrong with the record in `row`, if anything.
    pub fn fault(&self, row: usize) -> Option<&RowError> {
        let index = self.faults.binary_search_by_key(&row, |fault| fault.row).ok()?;
        Some(&self.faults[index])
    }

    /// The rows whose records are not bad.
    pub fn valid_rows(&self) -> impl Iterator<Item = usize> {
        (0..self.table.rows).filter(|&row| self.fault(row).is_none())
    }

    /// Picks rows, each given as an index into `sources` and a row there. `sources` is not empty.
    pub fn gather(sources: &[&Self], picks: &[(u32, u32)]) -> Result<Self> {
        Self::pick(sources, picks, Table::gather)
    }

    /// As [`Self::gather`], but no string is copied.
    pub fn point_to(sources: &[&Self], picks: &[(u32, u32)]) -> Result<Self> {
        Self::pick(sources, picks, Table::point_to)
    }

    fn pick(
        sources: &[&Self],
        picks: &[(u32, u32)],
        pick_table: impl FnOnce(&[&Table], &[(u32, u32)]) -> Result<Table>,
    ) -> Result<Self> {
        let mut faults = Vec::new();
        if sources.iter().any(|source| !source.faults.is_empty()) {
            for (new_row, &(source, row)) in picks.iter().enumerate() {
                if let Some(fault) = sources[source as usize].fault(row as usize) {
                    faults.push(RowError { row: new_row, ..fault.clone() });
                }
            }
        }
        let tables: Vec<_> = sources.iter().map(|source| &source.table).collect();
        Ok(Self { table: pick_table(&tables, picks)?, faults })
    }

    /// Some neighbouring rows.
    pub fn slice(&self, rows: Range<u32>) -> Result<Self> {
        Self::gather(&[self], &rows.map(|row| (0, row)).collect::<Vec<_>>())
    }

    /// Joins `parts` end to end. There is at least one.
    pub fn concat(parts: Vec<Self>) -> Result<Self> {
        let (mut tables, mut faults) = (Vec::with_capacity(parts.len()), Vec::new());
        let mut rows_before = 0;
        for part in parts {
            for fault in part.faults {
                faults.push(RowError { row: rows_before + fault.row, ..fault });
            }
            rows_before += part.table.rows;
            tables.push(part.table);
        }
        Ok(Self { table: Table::concat(tables)?, faults })
    }
}
