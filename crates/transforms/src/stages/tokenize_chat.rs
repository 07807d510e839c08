//! `tokenize_chat`: replaces a list of messages with its ids, and a mask of the assistant's.

use forebay_columns::{Buffer, Dense, Ragged, RowError, Table};
use forebay_plan::{Asset, DType, Error, Result, Shape, stages};
use forebay_text::ChatTemplate;

use super::tokenize::{check_arguments, check_text, text_at};
use crate::{
    context::{Context, Live, fault, take_column},
    op::{Op, TableOp},
    rows,
    scope::{Scope, Type},
    token_fields::LOSS_MASK,
    tokenizers,
};

const TOKENS: &str = "tokens";
const TOOLS: &str = stages::TokenizeChat::TOOLS;
const NEEDS_JSON: &str = "but this stage needs a list of objects, or that as JSON text";

/// Without the `asset`, as on a service's trainer, the stage can be checked but not run.
pub(super) fn plan(
    stage: stages::TokenizeChat,
    asset: Option<&Asset>,
    scope: &mut Scope,
) -> Result<Op> {
    let stages::TokenizeChat { field, tokenizer, template, max_length } = stage;
    check_arguments(&tokenizer, max_length)?;
    check_text(&field, scope, NEEDS_JSON)?;
    scope.remove(&field);
    let has_tools = scope.names().any(|name| name == TOOLS);
    if has_tools {
        check_text(TOOLS, scope, NEEDS_JSON)?;
        scope.remove(TOOLS);
    }
    scope.add(TOKENS, Some(Type::new(DType::I32, Shape::Ragged(Vec::new()))))?;
    scope.add(LOSS_MASK, Some(Type::new(DType::Bool, Shape::Ragged(Vec::new()))))?;
    let compile = |asset| {
        ChatTemplate::new(tokenizers::tokenizer(asset)?, template.as_deref())
            .map_err(Error::pipeline)
    };
    let template = asset.map(compile).transpose()?;
    Ok(Op::table(TokenizeChat { field, has_tools, template, max_length }))
}

struct TokenizeChat {
    field: String,
    has_tools: bool,
    template: Option<ChatTemplate>,
    max_length: Option<usize>,
}

impl TableOp for TokenizeChat {
    fn prune(&mut self, live: &mut Live) -> bool {
        let is_needed = [TOKENS, LOSS_MASK].map(|name| live.remove(name)).contains(&true);
        if is_needed {
            live.insert(self.field.clone());
            live.extend(self.has_tools.then(|| TOOLS.to_owned()));
        }
        is_needed
    }

    fn touches(&self, field: &str) -> bool {
        [&self.field, TOOLS, TOKENS, LOSS_MASK].contains(&field)
    }

    fn describe(&self) -> String {
        let tools = if self.has_tools { " with tools" } else { "" };
        format!("{}{tools} into {TOKENS}, {LOSS_MASK}", self.field)
    }

    fn run(&self, table: &mut Table, context: &Context) -> Result<(), RowError> {
        let template = self.template.as_ref().expect("a job that runs has its assets");
        let chats = take_column(table, &self.field)?;
        let tools = self.has_tools.then(|| take_column(table, TOOLS)).transpose()?;
        let (mut ids, mut mask, mut offsets) = (Vec::new(), Vec::new(), vec![0]);
        for row in 0..table.rows {
            context.set_row(row);
            let messages = text_at(&chats, &self.field, row)?;
            let messages = messages.ok_or_else(|| rows::missing(row, &self.field))?;
            let tools = tools.as_ref().map_or(Ok(None), |tools| text_at(tools, TOOLS, row))?;
            template
                .encode(messages, tools, self.max_length, &mut ids, &mut mask)
                .map_err(|problem| fault(row, &self.field, problem))?;
            offsets.push(ids.len() as i64);
        }
        let mask =
            Dense { dtype: DType::Bool, shape: vec![mask.len()], data: Buffer::copy_of(&mask) };
        let ragged =
            |items: Dense| Ragged { offsets: offsets.clone(), items: Box::new(items.into()) };
        table.set(TOKENS, ragged(Dense::copy_of(&ids)));
        table.set(LOSS_MASK, ragged(mask));
        Ok(())
    }
}
