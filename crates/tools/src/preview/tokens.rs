//! Rows of tokens as text, with their documents' bounds and the tokens that count in the loss.

use std::sync::Arc;

use forebay_columns::Table;
use forebay_columns::cell::{Cell, Number};
use forebay_plan::{Error, Plan, Result, Stage, stages::CausalLm};
use forebay_storage::{Allow, Storage, absolute};
use forebay_text::Tokenizer;

use crate::text::{count, grouped, visible};

pub(super) const LEGEND: &str = "each line is a document or a part of one, and ⟦ ⟧ marks the \
                                 tokens that count in the loss";

/// Prints a pipeline's rows of tokens.
pub(super) struct Printer {
    /// The field that holds the ids.
    field: String,
    /// Whether each label is the next token's.
    is_shifted: bool,
    tokenizer: Option<Arc<Tokenizer>>,
}

impl Printer {
    /// `None` if the pipeline gives no tokens. A `tokenizer` takes the place of its own.
    pub async fn of(
        plan: &Plan,
        tokenizer: Option<&str>,
        storage: &Storage,
    ) -> Result<Option<Self>> {
        let branch = plan.branches().swap_remove(0).plan;
        let reads_tokens = branch.source().format.kind() == "read_tokens" || tokenizer.is_some();
        let (mut field, mut is_shifted) = (reads_tokens.then_some("tokens"), false);
        for stage in branch.stages() {
            field = match stage {
                Stage::Tokenize(stage) => Some(&stage.into),
                Stage::TokenizeChat(_) => Some("tokens"),
                Stage::PackSequences(stage) => Some(&stage.field),
                Stage::Rename(stage) => {
                    field.map(|old| stage.names.get(old).map_or(old, String::as_str))
                }
                Stage::CausalLm(stage) => {
                    is_shifted = stage.shift;
                    Some(CausalLm::FIELDS[0])
                }
                _ => field,
            };
        }
        let Some(field) = field.map(str::to_owned) else { return Ok(None) };
        let stages = plan.all_stages().into_iter();
        let own = stages
            .filter(|stage| !matches!(stage, Stage::Lookup(_)))
            .find_map(|stage| Some(stage.asset()?.1));
        let mut printer = Self { field, is_shifted, tokenizer: None };
        if let Some(path) = tokenizer.or(own) {
            let asset =
                forebay_open::read_tokenizer(&absolute(path)?, storage, &Allow::all()).await?;
            printer.tokenizer = Some(forebay_transforms::tokenizer(&asset)?);
        }
        Ok(Some(printer))
    }

    /// A heading, and a line for each segment.
    pub fn lines(&self, batch: &Table, row: usize) -> Result<Vec<String>> {
        let list = |name: &str| match Cell::of(batch.get(name)?, row) {
            Cell::Numbers(numbers) => Some(numbers.iter().map(Number::float).collect::<Vec<_>>()),
            _ => None,
        };
        let ids = list(&self.field).or_else(|| list(CausalLm::FIELDS[0])).ok_or_else(|| {
            Error::pipeline(format!("the batches have no tokens in a field {:?}", self.field))
        })?;
        let list = |name: &str| list(name).filter(|own| own.len() == ids.len());
        let counts: Option<Vec<bool>> = match (list("labels"), list("loss_mask")) {
            (Some(mut labels), _) => {
                labels.rotate_right(usize::from(self.is_shifted).min(ids.len()));
                Some(labels.iter().map(|&label| label >= 0.0).collect())
            }
            (None, mask) => mask.map(|mask| mask.iter().map(|&own| own != 0.0).collect()),
        };
        let positions = list("positions").or_else(|| list("position_ids"));
        let is_start = |index: usize| positions.as_ref().is_some_and(|own| own[index] == 0.0);
        let mask = list("segment_ids").or_else(|| list("attention_mask"));
        // After causal_lm, the padding of a packed row shows only in its positions.
        let is_padding =
            |index: usize| mask.as_ref().map_or(is_start(index), |own| own[index] == 0.0);
        let len = (0..ids.len()).rfind(|&index| !is_padding(index)).map_or(0, |last| last + 1);

        let mut heading = count(len as u64, "token");
        if let Some(counts) = &counts {
            let in_loss = counts.iter().filter(|&&own| own).count();
            heading += &format!(", {} in the loss", grouped(in_loss as u64));
        }
        if len < ids.len() {
            heading += &format!(", and {} of padding", grouped((ids.len() - len) as u64));
        }
        let (mut lines, indices) = (vec![heading], Vec::from_iter(0..len));
        let is_counted = |index: usize| counts.as_ref().is_some_and(|own| own[index]);
        for segment in indices.chunk_by(|_, &next| !is_start(next)) {
            let mut line = "  │ ".to_owned();
            for run in segment.chunk_by(|&a, &b| is_counted(a) == is_counted(b)) {
                let text =
                    self.decode(&run.iter().map(|&index| ids[index] as i32).collect::<Vec<_>>())?;
                line += &if is_counted(run[0]) { format!("⟦{text}⟧") } else { text };
            }
            lines.push(line);
        }
        Ok(lines)
    }

    fn decode(&self, ids: &[i32]) -> Result<String> {
        let Some(tokenizer) = &self.tokenizer else {
            return Ok(ids.iter().map(i32::to_string).collect::<Vec<_>>().join(" "));
        };
        let text = visible(&tokenizer.decode(ids).map_err(Error::data)?);
        Ok(text.replace('⟦', "\\u27e6").replace('⟧', "\\u27e7"))
    }
}
