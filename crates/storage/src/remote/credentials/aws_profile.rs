//! The profiles in the AWS command's two files.
//!
//! reqsign reads them too, but does not tell the nested settings that say where S3 is.

use std::{collections::HashMap, sync::Arc};

use forebay_plan::{Error, Result, decode_text};

use crate::remote::Env;

/// By the section's name, its settings. A nested one is named as in `s3.addressing_style`.
type Sections = HashMap<String, HashMap<String, String>>;

pub(in crate::remote) struct Profile {
    pub name: String,
    sections: Arc<Sections>,
}

impl Profile {
    /// The one that `AWS_PROFILE` names, or else the default one, which may be empty.
    pub fn chosen(env: &Env) -> Result<Self> {
        let mut sections = Sections::new();
        for (variable, usual) in [
            ("AWS_CONFIG_FILE", ".aws/config"),
            ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"),
        ] {
            let path = env.get(variable).or_else(|| env.in_home(usual));
            let bytes = path.and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
            parse(&decode_text(&bytes).text, &mut sections);
        }
        let default = Self { name: "default".into(), sections: Arc::new(sections) };
        match env.first(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]) {
            Some(name) => default.other(&name, "AWS_PROFILE"),
            None => Ok(default),
        }
    }

    /// Another profile in the same files, which the setting `named_by` asks for.
    pub fn other(&self, name: &str, named_by: &str) -> Result<Self> {
        if !self.sections.contains_key(name) {
            return Err(Error::access(format!(
                "there is no AWS profile {name:?}; check {named_by}"
            )));
        }
        Ok(Self { name: name.to_owned(), sections: self.sections.clone() })
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.sections.get(&self.name)?.get(key).cloned()
    }

    /// The endpoint that is set for this one service, in the profile or in its `services` section.
    pub fn endpoint_of(&self, service: &str) -> Option<String> {
        let key = format!("{service}.endpoint_url");
        let services = self.get("services").map(|name| format!("services {name}"));
        let shared = services.and_then(|name| self.sections.get(&name)?.get(&key).cloned());
        shared.or_else(|| self.get(&key))
    }
}

fn parse(text: &str, sections: &mut Sections) {
    let mut section = String::new();
    // A key with no value, and its indentation. The lines that are indented further belong to it.
    let mut parent: Option<(String, usize)> = None;
    for line in text.lines() {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        if line.starts_with(['#', ';']) {
            continue;
        }
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let header = header.split_whitespace().collect::<Vec<_>>().join(" ");
            section = header.strip_prefix("profile ").unwrap_or(&header).to_owned();
            sections.entry(section.clone()).or_default();
            parent = None;
        } else if let Some((key, value)) = line.split_once('=') {
            let (mut key, value) = (key.trim().to_lowercase(), value.trim());
            match &parent {
                Some((outer, outer_indent)) if indent > *outer_indent => {
                    key = format!("{outer}.{key}")
                }
                _ => parent = value.is_empty().then(|| (key.clone(), indent)),
            }
            if !value.is_empty() {
                sections.entry(section.clone()).or_default().insert(key, value.to_owned());
            }
        }
    }
}
