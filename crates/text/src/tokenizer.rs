//! Loads a tokenizer, and turns text into ids and back.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Range;

use serde_json::Value;
use tokenizers::pipeline::{Model, PatternMatcher};
use tokenizers::{DecodeOptions, EncodeOptions, Token};

use crate::config::{Config, read_object, token_text};
use crate::{added_tokens, catch_panic};

/// The library sizes its tables by the highest id, so one wild id would take gigabytes. Real ids are below 2^20.
const MAX_ID: u64 = (1 << 24) - 1;

/// Turns text into token ids. Any number of threads may share one, and they take no lock.
pub struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    options: EncodeOptions,
    /// The special tokens that go before a text.
    prefix: Vec<i32>,
    /// The special tokens that go after a text.
    suffix: Vec<i32>,
    truncates_left: bool,
    /// The text of each token with a role, such as `eos_token`, by that role.
    pub(crate) tokens_by_role: BTreeMap<String, String>,
    pub(crate) chat_templates: BTreeMap<String, String>,
}

impl Tokenizer {
    /// Builds a tokenizer from the contents of its files, by their names in [`FILES`](crate::FILES).
    pub fn load(files: &BTreeMap<String, String>) -> Result<Self, String> {
        if !files.contains_key("tokenizer.json") {
            return Err("there is no tokenizer.json; write one with transformers' save_pretrained"
                .to_owned());
        }
        let mut definition = Value::Object(read_object(files, "tokenizer.json")?);
        let config = Config::read(files, &definition)?;
        let truncation_side = config
            .get("truncation_side")
            .as_str()
            .or(definition["truncation"]["direction"].as_str());
        let truncates_left = truncation_side.is_some_and(|side| side.eq_ignore_ascii_case("left"));
        definition["added_tokens"] = added_tokens::gather(files, &config, &definition)?;
        let pipeline = catch_panic(|| build_pipeline(definition, &config)).map_err(|cause| {
            format!("tokenizer.json cannot be used: {cause}; save it again with transformers, or tokenise in a map")
        })?;

        let split_special_tokens = config.get("split_special_tokens").as_bool().unwrap_or(false);
        let options = EncodeOptions::no_specials().without_padding().without_truncation();
        let roles = config.tokens_by_role().into_iter();
        let mut tokenizer = Self {
            options: options.with_encode_special_tokens(split_special_tokens),
            prefix: Vec::new(),
            suffix: Vec::new(),
            truncates_left,
            tokens_by_role: roles
                .filter_map(|(role, token)| Some((role.into(), token_text(token)?.into())))
                .collect(),
            chat_templates: config.chat_templates(files),
            pipeline,
        };
        (tokenizer.prefix, tokenizer.suffix) = tokenizer.surrounding_tokens(&config)?;
        Ok(tokenizer)
    }

    fn surrounding_tokens(&self, config: &Config) -> Result<(Vec<i32>, Vec<i32>), String> {
        if let Some((before, after)) = config.class.and_then(|class| class.surrounding_roles()) {
            let id_of_role = |role: &str| self.id_of(self.tokens_by_role.get(role)?);
            return Ok((
                before.and_then(id_of_role).into_iter().collect(),
                id_of_role(after).into_iter().collect(),
            ));
        }
        let ids = |tokens: &[(Token, u8)]| -> Result<Vec<i32>, String> {
            let ids: Result<_, _> =
                tokens.iter().map(|(token, _)| i32::try_from(token.id())).collect();
            ids.map_err(|_| {
                "the post_processor in tokenizer.json has an id beyond int32; correct it".to_owned()
            })
        };
        let template = self.pipeline.get_post_processor().single();
        Ok((ids(&template.prefix)?, ids(&template.suffix)?))
    }

    /// The id of a token, spelled as in the vocabulary.
    pub fn id_of(&self, token: &str) -> Option<i32> {
        self.pipeline.token_to_id(token).map(|id| id as i32)
    }

    /// How many tokens there are, with the added ones.
    pub fn vocabulary_size(&self) -> usize {
        self.pipeline.get_vocab_size(true)
    }

    /// Appends the ids of a text, or none on an error. `max_length` truncates as transformers does with
    /// `truncation=True`: it counts the special tokens, and cuts the text between them.
    pub fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        max_length: Option<usize>,
        ids: &mut Vec<i32>,
    ) -> Result<(), String> {
        let (prefix, suffix): (&[i32], &[i32]) =
            if add_special_tokens { (&self.prefix, &self.suffix) } else { (&[], &[]) };
        let special_count = prefix.len() + suffix.len();
        let Some(room) = max_length.unwrap_or(usize::MAX).checked_sub(special_count) else {
            return Err(format!(
                "max_length is less than the {special_count} special tokens that the tokenizer adds; raise it"
            ));
        };

        let start = ids.len();
        ids.extend_from_slice(prefix);
        let mut tokens = TokenBuffer::borrow(ids);
        let outcome = catch_panic(|| {
            self.pipeline
                .encode_into(text, &self.options, &mut tokens.tokens)
                .map_err(|error| error.to_string())
        });
        drop(tokens);
        if let Err(cause) = outcome {
            ids.truncate(start);
            return Err(format!(
                "the tokenizer cannot encode this text: {cause}; filter the record out"
            ));
        }
        self.truncate(ids, start + prefix.len(), room);
        ids.extend_from_slice(suffix);
        Ok(())
    }

    /// Cuts the values from `start` on down to `length`, on the side that the tokenizer's files name.
    pub(crate) fn truncate<T>(&self, values: &mut Vec<T>, start: usize, length: usize) {
        let excess = (values.len() - start).saturating_sub(length);
        if self.truncates_left {
            values.drain(start..start + excess);
        } else {
            values.truncate(values.len() - excess);
        }
    }

    /// The text of some ids, with their special tokens.
    pub fn decode(&self, ids: &[i32]) -> Result<String, String> {
        let mut known = Vec::with_capacity(ids.len());
        for &id in ids {
            match u32::try_from(id) {
                Ok(id) if self.pipeline.id_to_token(id).is_some() => known.push(id),
                _ => {
                    return Err(format!(
                        "the tokenizer has no token with id {id}; use the one that made these ids"
                    ));
                }
            }
        }
        catch_panic(|| {
            self.pipeline
                .decode(&known, &DecodeOptions::keep_specials())
                .map_err(|error| error.to_string())
        })
        .map_err(|cause| {
            format!("the tokenizer cannot decode these ids: {cause}; check its decoder")
        })
    }

    /// Where the added tokens are in a text, with any white space that they take with them.
    pub(crate) fn added_tokens_in(&self, text: &str) -> Vec<Range<usize>> {
        let vocabulary = self.pipeline.get_added_vocabulary();
        let mut found = Vec::new();
        let mut position = 0;
        let skip_special = self.options.encode_special_tokens;
        while position < text.len()
            && let Some(((start, end), _)) =
                vocabulary.extract_next(text, position, false, skip_special)
        {
            found.push(start..end);
            position = end;
        }
        found
    }

    /// How many bytes of normalised text a token stands for.
    pub(crate) fn width_of(&self, id: i32) -> usize {
        let token = self.pipeline.id_to_token(id as u32).unwrap_or_default();
        let is_one_byte =
            token.len() == "<0x00>".len() && token.starts_with("<0x") && token.ends_with('>');
        match self.pipeline.get_model() {
            // Such a vocabulary spells each byte as a character.
            Model::BPE(model) if model.is_byte_level() => token.chars().count(),
            Model::WordPiece(_) => token.strip_prefix("##").unwrap_or(&token).len(),
            _ if is_one_byte => 1,
            _ => token.len(),
        }
    }
}

fn build_pipeline(mut definition: Value, config: &Config) -> Result<tokenizers::Tokenizer, String> {
    if let Some(class) = config.class {
        class.rewrite(config, &mut definition);
    }
    for (token, id) in definition["model"]["vocab"].as_object().into_iter().flatten() {
        if id.as_u64().is_none_or(|id| id > MAX_ID) {
            return Err(format!(
                "the token {token:?} has the id {id}, which is not between 0 and {MAX_ID}"
            ));
        }
    }
    if definition["model"]["dropout"].as_f64().is_some_and(|dropout| dropout > 0.0) {
        return Err("its model has dropout, so a text would get other ids each time".to_owned());
    }
    // As in transformers, only the arguments of a call pad or truncate.
    definition["padding"] = Value::Null;
    definition["truncation"] = Value::Null;
    tokenizers::canonicalize_value(&mut definition).map_err(|error| error.to_string())?;
    let canonical = definition.to_string();
    // The parsed file is several times larger than the tokenizer, so it goes first.
    drop(definition);
    tokenizers::from_json(&canonical).map_err(|error| error.to_string())
}

/// Lends a vector of ids to the library as its own type, so that it writes them in place.
struct TokenBuffer<'a> {
    tokens: Vec<Token>,
    owner: &'a mut Vec<i32>,
}

const _: () =
    assert!(size_of::<Token>() == size_of::<i32>() && align_of::<Token>() == align_of::<i32>());

#[allow(unsafe_code)]
impl<'a> TokenBuffer<'a> {
    fn borrow(owner: &'a mut Vec<i32>) -> Self {
        let mut ids = ManuallyDrop::new(std::mem::take(owner));
        // SAFETY: `Token` is `repr(transparent)` over `u32`, and `ids` gives up the allocation.
        let tokens =
            unsafe { Vec::from_raw_parts(ids.as_mut_ptr().cast(), ids.len(), ids.capacity()) };
        Self { tokens, owner }
    }
}

#[allow(unsafe_code)]
impl Drop for TokenBuffer<'_> {
    fn drop(&mut self) {
        let mut tokens = ManuallyDrop::new(std::mem::take(&mut self.tokens));
        // SAFETY: `Token` is `repr(transparent)` over `u32`, and `tokens` gives up the allocation.
        *self.owner = unsafe {
            Vec::from_raw_parts(tokens.as_mut_ptr().cast(), tokens.len(), tokens.capacity())
        };
    }
}
