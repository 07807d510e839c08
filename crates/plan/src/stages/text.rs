//! The stages that turn text into what a language model trains on.

use serde::{Deserialize, Serialize};

use super::{Declaration, Role};
use crate::arguments::arguments;

arguments! {
    /// Replaces a field of text with its tokens' ids.
    pub struct Tokenize {
        /// The text.
        field: String,
        /// The path or URL of a `tokenizer.json`, or of its folder.
        tokenizer: String,
        /// The field for the ids.
        into: String = "tokens".to_owned(),
        /// A token to append to each record.
        eos: Option<Token> = None,
        /// Whether to add the tokens that the tokenizer's model expects around a text.
        add_special_tokens: bool = true,
        /// The most ids in a record, with `eos`.
        max_length: Option<usize> = None,
    }
}

/// A token, by its id or by its text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a token must be an id or a string")]
#[allow(missing_docs)]
pub enum Token {
    Id(i32),
    Text(String),
}

impl Declaration for Tokenize {
    fn asset(&self) -> Option<(&'static str, &str)> {
        Some(("tokenizer", &self.tokenizer))
    }
}

arguments! {
    /// Replaces a list of messages with `tokens` and `loss_mask`.
    pub struct TokenizeChat {
        /// The messages.
        field: String,
        /// The path or URL of a tokenizer's folder, or of its `tokenizer.json`.
        tokenizer: String,
        /// Jinja text, or the name of one of the tokenizer's templates.
        template: Option<String> = None,
        /// The most ids in a record.
        max_length: Option<usize> = None,
    }
}

impl TokenizeChat {
    /// The field that lists a chat's tools, if the records have it.
    pub const TOOLS: &str = "tools";
}

impl Declaration for TokenizeChat {
    fn asset(&self) -> Option<(&'static str, &str)> {
        Some(("tokenizer", &self.tokenizer))
    }
}

arguments! {
    /// Joins documents of any lengths into rows of one length.
    pub struct PackSequences {
        /// The tokens.
        field: String,
        /// The tokens in a row.
        length: u64,
        /// Where documents may be cut.
        mode: PackMode = PackMode::Concat,
        /// The token that fills what is left of a row.
        pad: i64 = 0,
    }
}

/// Where `pack_sequences` may cut documents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PackMode {
    /// Wherever a row ends.
    Concat,
    /// Only those that are longer than a row.
    BestFit,
}

impl Declaration for PackSequences {
    fn role(&self) -> Role {
        Role::View
    }

    fn is_measured(&self) -> bool {
        true
    }

    fn joins_records(&self) -> bool {
        true
    }
}

arguments! {
    /// Replaces tokens with the inputs and labels of a causal language model.
    pub struct CausalLm {
        /// The tokens.
        field: String = "tokens".to_owned(),
        /// Whether each label is the next token, rather than left for the model to shift.
        shift: bool = false,
    }
}

impl CausalLm {
    /// The fields that it makes. Packed rows lack the last.
    pub const FIELDS: [&str; 4] = ["input_ids", "labels", "position_ids", "attention_mask"];
}

impl Declaration for CausalLm {}
