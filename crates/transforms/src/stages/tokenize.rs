//! `tokenize`: replaces text with its tokens' ids.

use std::sync::Arc;

use forebay_columns::{Column, Dense, Ragged, RowError, Table, Values};
use forebay_plan::{
    Asset, DType, Error, Result, Shape,
    stages::{self, Token},
};
use forebay_text::Tokenizer;

use crate::{
    args::ensure,
    context::{Context, Live, fault, take_column},
    op::{Op, TableOp},
    rows,
    scope::{Scope, Type},
    tokenizers,
};

/// Few tokenizers make more ids of English than one for this many bytes.
const BYTES_PER_TOKEN: usize = 3;

/// Without the `asset`, as on a service's trainer, the stage can be checked but not run.
pub(super) fn plan(
    stage: stages::Tokenize,
    asset: Option<&Asset>,
    scope: &mut Scope,
) -> Result<Op> {
    let stages::Tokenize { field, tokenizer, into, eos, add_special_tokens, max_length } = stage;
    check_arguments(&tokenizer, max_length)?;
    check_text(&field, scope, "but this stage needs text")?;
    scope.remove(&field);
    scope.add(&into, Some(Type::new(DType::I32, Shape::Ragged(Vec::new()))))?;
    let tokenizer = asset.map(tokenizers::tokenizer).transpose()?;
    let eos = eos.zip(tokenizer.as_deref()).map(|(eos, own)| id_of(&eos, own)).transpose()?;
    let max_length = max_length.map(|most| most - usize::from(eos.is_some()));
    Ok(Op::table(Tokenize { field, into, tokenizer, eos, add_special_tokens, max_length }))
}

pub(super) fn check_arguments(tokenizer: &str, max_length: Option<usize>) -> Result<()> {
    ensure(!tokenizer.is_empty(), "tokenizer is empty; give a tokenizer.json or its folder")?;
    ensure(max_length != Some(0), "max_length must be at least 1")
}

/// Checks that a field holds one string for each record, or bytes that may be one.
pub(super) fn check_text(field: &str, scope: &Scope, need: &str) -> Result<()> {
    match scope.get(field)? {
        Some(known) if known.dtype.size().is_some() || known.shape != Shape::SCALAR => {
            Err(known.refuse(field, need))
        }
        _ => Ok(()),
    }
}

/// One row of a column that [`check_text`] has passed, unless it is missing.
pub(super) fn text_at<'a>(
    column: &'a Column,
    field: &str,
    row: usize,
) -> Result<Option<&'a str>, RowError> {
    match &column.values {
        _ if column.is_null(row) => Ok(None),
        Values::Strings(strings) => match simdutf8::compat::from_utf8(strings.views.get(row)) {
            Ok(text) => Ok(Some(text)),
            Err(error) => Err(fault(row, field, format_args!("{error}; save the text as UTF-8"))),
        },
        _ => Err(fault(row, field, "it does not hold text")),
    }
}

fn id_of(token: &Token, tokenizer: &Tokenizer) -> Result<i32> {
    let size = tokenizer.vocabulary_size();
    match token {
        Token::Id(id) if usize::try_from(*id).is_ok_and(|id| id < size) => Ok(*id),
        Token::Id(id) => Err(Error::pipeline(format!(
            "eos is {id}, but the tokenizer's ids are from 0 to {}",
            size.saturating_sub(1)
        ))),
        Token::Text(text) => tokenizer.id_of(text).ok_or_else(|| {
            Error::pipeline(format!("eos is {text:?}, which is no token of this tokenizer"))
        }),
    }
}

struct Tokenize {
    field: String,
    into: String,
    tokenizer: Option<Arc<Tokenizer>>,
    eos: Option<i32>,
    add_special_tokens: bool,
    /// Without `eos`.
    max_length: Option<usize>,
}

impl TableOp for Tokenize {
    fn prune(&mut self, live: &mut Live) -> bool {
        let is_needed = live.remove(&self.into);
        if is_needed {
            live.insert(self.field.clone());
        }
        is_needed
    }

    fn touches(&self, field: &str) -> bool {
        self.field == field || self.into == field
    }

    fn describe(&self) -> String {
        format!("{} into {}", self.field, self.into)
    }

    fn run(&self, table: &mut Table, context: &Context) -> Result<(), RowError> {
        let tokenizer = self.tokenizer.as_ref().expect("a job that runs has its assets");
        let column = take_column(table, &self.field)?;
        let text_bytes = match &column.values {
            Values::Strings(strings) => strings.views.value_bytes(),
            _ => 0,
        };
        let mut ids = Vec::with_capacity(text_bytes / BYTES_PER_TOKEN + table.rows);
        let mut offsets = Vec::with_capacity(table.rows + 1);
        offsets.push(0);
        for row in 0..table.rows {
            context.set_row(row);
            let text = text_at(&column, &self.field, row)?;
            let text = text.ok_or_else(|| rows::missing(row, &self.field))?;
            tokenizer
                .encode(text, self.add_special_tokens, self.max_length, &mut ids)
                .map_err(|problem| fault(row, &self.field, problem))?;
            ids.extend(self.eos);
            offsets.push(ids.len() as i64);
        }
        let items = Box::new(Dense::copy_of(&ids).into());
        table.set(self.into.as_str(), Ragged { offsets, items });
        Ok(())
    }
}
