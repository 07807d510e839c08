//! Gathers the tokens that are matched whole, before the model runs, from all the files that list some.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use crate::config::{Config, read_object, token_text};

/// The `added_tokens` of the tokenizer that transformers would build.
///
/// Only their order gives their ids: a token that the model lacks gets the next free one.
pub(crate) fn gather(
    files: &BTreeMap<String, String>,
    config: &Config,
    definition: &Value,
) -> Result<Value, String> {
    let in_definition =
        definition["added_tokens"].as_array().map(Vec::as_slice).unwrap_or_default();
    let mut special: Vec<&Value> =
        config.tokens_by_role().into_iter().map(|(_, token)| token).collect();
    for list in ["extra_special_tokens", "additional_special_tokens"] {
        special.extend(config.get(list).as_array().into_iter().flatten());
    }

    let mut by_id = BTreeMap::new();
    if let Some(listed) = config.get("added_tokens_decoder").as_object() {
        by_id.extend(listed.iter().map(|(id, token)| (id.parse::<u64>().ok(), token.clone())));
    } else {
        for (text, id) in read_object(files, "added_tokens.json")? {
            let is_special = special.iter().any(|token| token_text(token) == Some(&text));
            by_id.insert(id.as_u64(), json!({"content": text, "special": is_special}));
        }
        by_id.extend(in_definition.iter().map(|token| (token["id"].as_u64(), token.clone())));
    }

    let mut tokens = AddedTokens::default();
    // A class starts from the bare vocabulary.
    if config.class.is_none() {
        for token in in_definition {
            tokens.insert(token, false);
        }
    }
    for token in by_id.values() {
        tokens.insert(token, false);
    }
    for token in special {
        if token_text(token).is_some_and(|text| !tokens.positions.contains_key(text)) {
            tokens.insert(token, true);
        }
    }
    Ok(Value::Array(tokens.list))
}

#[derive(Default)]
struct AddedTokens {
    list: Vec<Value>,
    positions: HashMap<String, usize>,
}

impl AddedTokens {
    /// Appends a token, or replaces the options of the one with the same text.
    fn insert(&mut self, token: &Value, special: bool) {
        let Some(text) = token_text(token) else { return };
        let option = |name: &str| token[name].as_bool();
        let special = special || option("special") == Some(true);
        let entry = json!({
            "id": 0,
            "content": text,
            "special": special,
            "normalized": option("normalized").unwrap_or(!special),
            "single_word": option("single_word").unwrap_or(false),
            "lstrip": option("lstrip").unwrap_or(false),
            "rstrip": option("rstrip").unwrap_or(false),
        });
        if let Some(&position) = self.positions.get(text) {
            self.list[position] = entry;
        } else {
            self.positions.insert(text.to_owned(), self.list.len());
            self.list.push(entry);
        }
    }
}
