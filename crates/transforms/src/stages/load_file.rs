//! `load_file`. The program pauses at it, and whoever runs the program reads the files.

use std::borrow::Cow;

use forebay_columns::{Column, RowError, Table, Values};
use forebay_plan::{DType, Error, Plan, Result, Shape, stages::LoadFile};

use crate::{
    context::{Live, StageRef},
    scope::{Scope, Type},
};

/// One `load_file` stage.
#[derive(Clone, Debug)]
pub struct Load {
    stage: LoadFile,
    origin: StageRef,
    /// Whether anything uses the bytes.
    pub(crate) is_needed: bool,
}

impl Load {
    pub(crate) fn new(stage: &LoadFile, plan: &Plan, index: usize) -> Self {
        Self { stage: stage.clone(), origin: StageRef::new(plan, index), is_needed: true }
    }

    /// Takes `scope` from before the stage to after it.
    pub(crate) fn check(&self, scope: &mut Scope) -> Result<()> {
        let field = &self.stage.field;
        if let Some(known) = scope.get(field)?
            && (known.dtype.size().is_some() || known.shape != Shape::SCALAR)
        {
            return Err(known.refuse(field, "but this stage needs one path or URL as a string"));
        }
        scope.set(self.stage.target(), Some(Type::new(DType::Bytes, Shape::SCALAR)))
    }

    /// Turns the fields needed after the stage into those needed before it.
    pub(crate) fn prune(&mut self, live: &mut Live) {
        self.is_needed = live.remove(self.stage.target());
        if self.is_needed {
            live.insert(self.stage.field.clone());
        }
    }

    pub(crate) fn describe(&self) -> String {
        match self.is_needed {
            true => format!("load_file: {}, each record's own file", self.stage.target()),
            false => "load_file: not run, as nothing uses its result".to_owned(),
        }
    }

    /// Where relative paths begin, as a pattern.
    pub fn root(&self) -> &str {
        self.stage.root.as_deref().unwrap_or(".")
    }

    /// The path or URL that each row names, or why it names none.
    pub fn paths<'a>(&self, table: &'a Table) -> Vec<Result<Cow<'a, str>>> {
        let field = &self.stage.field;
        let column = table.columns.iter().find(|(name, _)| **name == **field);
        let path = |row: usize| match column.map(|(_, column)| column) {
            Some(Column { values: Values::Strings(paths), .. })
                if !paths.views.get(row).is_empty() =>
            {
                str::from_utf8(paths.views.get(row))
                    .map_err(|_| Error::data(format!("field {field:?} is not UTF-8 text")))
            }
            _ => Err(Error::data(format!("field {field:?} is empty, so it names no file"))),
        };
        (0..table.rows).map(|row| self.replaced(path(row)?)).collect()
    }

    fn replaced<'a>(&self, original: &'a str) -> Result<Cow<'a, str>> {
        let mut path = Cow::Borrowed(original);
        for (part, replacement) in &self.stage.replace {
            if let Some(start) = path.rfind(part) {
                path.to_mut().replace_range(start..start + part.len(), replacement);
            }
        }
        // Or a photo would be taken for its own mask.
        if path == original && !self.stage.replace.is_empty() {
            let shown = forebay_plan::shown_url(original);
            return Err(Error::data(format!("replace changes nothing in {shown:?}")));
        }
        Ok(path)
    }

    /// Puts each row's bytes into the table.
    pub fn finish(&self, table: &mut Table, contents: Column) {
        table.set(self.stage.target(), contents);
    }

    /// A bad record, with the stage's name.
    pub fn fault(&self, row: usize, problem: &Error) -> RowError {
        self.origin.annotate(RowError::new(row, problem.to_string()))
    }

    /// Names the stage in an error.
    pub fn name_in(&self, error: Error) -> Error {
        error.in_stage(self.origin.number, self.origin.kind)
    }
}
