//! The settings that transformers keeps in the files beside `tokenizer.json`.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::class::Class;

/// The files of a tokenizer's folder that matter; the first is required.
pub const FILES: &[&str] = &[
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
];

/// The roles that every tokenizer may give a token, in the order in which transformers adds those tokens.
const STANDARD_ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(crate) type Object = Map<String, Value>;

/// Parses one of the files. One that is absent is an empty object.
pub(crate) fn read_object(files: &BTreeMap<String, String>, name: &str) -> Result<Object, String> {
    let Some(text) = files.get(name) else { return Ok(Object::new()) };
    serde_json::from_str(text).map_err(|error| {
        format!("{name} is not a JSON object: {error}; download or save the tokenizer again")
    })
}

/// The text of a token, which the files give as a string or as an object with options.
pub(crate) fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

/// What transformers would pass to the tokenizer's constructor.
pub(crate) struct Config {
    pub class: Option<Class>,
    pub settings: Object,
}

impl Config {
    pub fn read(files: &BTreeMap<String, String>, definition: &Value) -> Result<Self, String> {
        let mut settings = read_object(files, "tokenizer_config.json")?;
        // Newer folders keep the map only for older releases of transformers.
        if !settings.contains_key("added_tokens_decoder") {
            settings.extend(read_object(files, "special_tokens_map.json")?);
        }

        // Python writes `Infinity` and `NaN` into some models' configs, so one that does not parse is no error.
        let model = Value::Object(read_object(files, "config.json").unwrap_or_default());
        let class_name = settings
            .get("tokenizer_class")
            .and_then(Value::as_str)
            .or(model["tokenizer_class"].as_str());
        let class = Class::choose(class_name, model["model_type"].as_str(), definition);
        for &(role, token) in class.map(Class::default_tokens).unwrap_or_default() {
            settings.entry(role).or_insert(token.into());
        }
        Ok(Self { class, settings })
    }

    pub fn get(&self, name: &str) -> &Value {
        self.settings.get(name).unwrap_or(&Value::Null)
    }

    /// The tokens that have a role, such as `eos_token` or a model's own `image_token`, each after that role.
    pub fn tokens_by_role(&self) -> Vec<(&str, &Value)> {
        let mut tokens: Vec<_> =
            STANDARD_ROLES.iter().map(|&role| (role, self.get(role))).collect();
        let extra = self.get("extra_special_tokens").as_object().into_iter().flatten();
        for (role, token) in self.settings.iter().chain(extra) {
            if role.ends_with("_token") && !STANDARD_ROLES.contains(&role.as_str()) {
                tokens.push((role, token));
            }
        }
        tokens.retain(|(_, token)| token_text(token).is_some());
        tokens
    }

    /// The chat templates by name. A lone template is named `default`.
    pub fn chat_templates(&self, files: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let mut templates = BTreeMap::new();
        for (file, source) in files {
            if file == "chat_template.jinja" {
                templates.insert("default".to_owned(), source.clone());
            } else if let Some(name) = file.strip_prefix("additional_chat_templates/") {
                templates.insert(name.trim_end_matches(".jinja").to_owned(), source.clone());
            }
        }
        if !templates.is_empty() {
            return templates;
        }

        let mut insert = |name: Option<&str>, source: &Value| {
            if let (Some(name), Some(source)) = (name, source.as_str()) {
                templates.insert(name.to_owned(), source.to_owned());
            }
        };
        match self.get("chat_template") {
            Value::Array(list) => {
                list.iter().for_each(|entry| insert(entry["name"].as_str(), &entry["template"]))
            }
            Value::Object(named) => {
                named.iter().for_each(|(name, source)| insert(Some(name), source))
            }
            lone => insert(Some("default"), lone),
        }
        templates
    }
}

/// Drops what no tokenizer depends on from its `files`: a model's config changes with every checkpoint.
pub fn keep_essentials(files: &mut BTreeMap<String, String>) {
    let mut model = read_object(files, "config.json").unwrap_or_default();
    model.retain(|name, _| name == "tokenizer_class" || name == "model_type");
    files.insert("config.json".to_owned(), Value::Object(model).to_string());
}
