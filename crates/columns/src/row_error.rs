//! The error for one row.

use forebay_plan::Error;

/// A fault in one row of a table. Whoever knows where the row came from names its file and record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowError {
    /// The row, from 0.
    pub row: usize,
    /// What is wrong with it, and the remedy.
    pub message: String,
    /// The index of the stage that found it, unless it was found on reading.
    pub stage: Option<usize>,
}

impl RowError {
    /// A fault in `row`.
    pub fn new(row: usize, message: impl Into<String>) -> Self {
        Self { row, message: message.into(), stage: None }
    }
}

/// The error has no file or record yet.
impl From<RowError> for Error {
    fn from(fault: RowError) -> Self {
        let error = Self::data(fault.message);
        match fault.stage {
            Some(stage) => error.with_stage(stage),
            None => error,
        }
    }
}
