//! Each tokenizer class's rules for normalising and splitting text, in the terms of `tokenizer.json`.

use serde_json::{Value, json};

use crate::{
    class::Class,
    config::{Config, token_text},
};

const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

impl Class {
    /// Puts the class's rules in place of those in the definition, which is the object in `tokenizer.json`.
    pub fn rewrite(self, config: &Config, definition: &mut Value) {
        let option = |name: &str, default: bool| config.get(name).as_bool().unwrap_or(default);
        let unknown = token_text(config.get("unk_token"));
        let byte_level = |use_regex: bool| {
            let add_prefix_space = option("add_prefix_space", false);
            json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "use_regex": use_regex})
        };
        let metaspace = |scheme: &str, split: bool| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split});
        let sequence = |first: Value, second: Value| json!({"type": "Sequence", "pretokenizers": [first, second]});

        let (normalizer, pre_tokenizer, mut model) = match self {
            Self::Bert => (
                json!({
                    "type": "BertNormalizer",
                    "clean_text": true,
                    "handle_chinese_chars": option("tokenize_chinese_chars", true),
                    "strip_accents": config.get("strip_accents").as_bool(),
                    "lowercase": option("do_lower_case", true),
                }),
                json!({"type": "BertPreTokenizer"}),
                json!({
                    "type": "WordPiece",
                    "unk_token": unknown,
                    "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 100,
                }),
            ),
            Self::Gemma => (
                json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}),
                Value::Null,
                json!({"type": "BPE", "fuse_unk": true, "byte_fallback": true, "unk_token": unknown}),
            ),
            Self::Gpt2 | Self::Roberta => (Value::Null, byte_level(true), json!({"type": "BPE"})),
            Self::Llama => {
                let scheme = match (option("add_prefix_space", true), option("legacy", false)) {
                    (false, _) => "never",
                    (true, true) => "always",
                    (true, false) => "first",
                };
                (
                    Value::Null,
                    metaspace(scheme, false),
                    json!({"type": "BPE", "fuse_unk": true, "byte_fallback": true}),
                )
            }
            Self::Qwen2 => {
                let pattern = json!({"Regex": QWEN2_PATTERN});
                let split = json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false});
                (json!({"type": "NFC"}), sequence(split, byte_level(false)), json!({"type": "BPE"}))
            }
            Self::T5 | Self::XlmRoberta => {
                let scheme = if self == Self::T5 || option("add_prefix_space", true) {
                    "always"
                } else {
                    "never"
                };
                (
                    precompiled_normalizer(&definition["normalizer"]),
                    sequence(json!({"type": "WhitespaceSplit"}), metaspace(scheme, true)),
                    json!({"type": "Unigram", "unk_id": if self == Self::T5 { 2 } else { 3 }, "byte_fallback": false}),
                )
            }
        };

        model["vocab"] = definition["model"]["vocab"].take();
        if model["type"] == "BPE" {
            model["merges"] = definition["model"]["merges"].take();
        }
        definition["model"] = model;
        definition["normalizer"] = normalizer;
        definition["pre_tokenizer"] = pre_tokenizer;
    }
}

/// SentencePiece's table of replacements, without any normalizer that the file puts beside it.
fn precompiled_normalizer(normalizer: &Value) -> Value {
    let members = normalizer["normalizers"]
        .as_array()
        .map_or(std::slice::from_ref(normalizer), Vec::as_slice);
    members.iter().find(|member| member["type"] == "Precompiled").cloned().unwrap_or_default()
}
