//! A source and its stages as plain data, and their TOML form.
//!
//! Arguments stay untyped here. Whoever implements a kind parses them with `args`, so a new stage
//! or format changes nothing in this crate or on the wire.

use std::fmt;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result};

/// The newest version of the pipeline file format.
const VERSION: u32 = 1;

/// The most stages in one pipeline.
pub const MAX_STAGES: usize = 256;

/// Named arguments. One that is absent takes its default.
pub type Args = toml::Table;

/// Where records come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// The name of the function that makes it, such as `read_tfrecord`.
    pub kind: String,
    /// Paths, URLs, folders, globs or brace ranges.
    #[serde(default, deserialize_with = "one_or_many")]
    pub paths: Vec<String>,
    /// The format's own arguments.
    #[serde(flatten)]
    pub args: Args,
}

impl Source {
    /// Parses the format's own arguments.
    pub fn args<T: DeserializeOwned>(&self) -> Result<T> {
        parse_args(&self.args).map_err(|error| error.context(&self.kind))
    }
}

/// One step of a pipeline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// The name of the method that adds it, such as `resize`.
    pub kind: String,
    /// Its arguments, named as in that method.
    #[serde(flatten)]
    pub args: Args,
}

impl Stage {
    /// Parses the arguments.
    pub fn args<T: DeserializeOwned>(&self) -> Result<T> {
        parse_args(&self.args)
    }

    /// Blames this stage, the `index`-th from 0, for an error.
    pub fn blame(&self, index: usize, error: Error) -> Error {
        error.context(format_args!("{} (stage {})", self.kind, index + 1))
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let args: Vec<_> = self.args.iter().map(|(key, value)| format!("{key}={value}")).collect();
        write!(f, "{}({})", self.kind, args.join(", "))
    }
}

/// A source and its stages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pipeline {
    /// Where records come from.
    pub source: Source,
    /// What happens to them, in order.
    #[serde(default, rename = "stage", skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<Stage>,
}

impl Pipeline {
    /// Parses a pipeline file. One without a `version` is read as version 1.
    pub fn from_toml(text: &str) -> Result<Self> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut table: Args = text.parse().map_err(invalid)?;
        if let Some(version) = table.remove("version")
            && !version.as_integer().is_some_and(|v| (1..=VERSION.into()).contains(&v))
        {
            return Err(Error::pipeline(format!(
                "pipeline file version {version} is unknown; this release reads up to {VERSION}, \
                 so upgrade Forebay"
            )));
        }
        let pipeline: Self = parse_args(&table)?;
        if pipeline.stages.len() > MAX_STAGES {
            return Err(Error::pipeline(format!(
                "the pipeline has {} stages, over the limit of {MAX_STAGES}",
                pipeline.stages.len()
            )));
        }
        Ok(pipeline)
    }

    /// The text of a pipeline file: a table for the source and one for each stage.
    pub fn to_toml(&self) -> String {
        let mut text = format!("version = {VERSION}\n\n[source]\n");
        write_entry(&mut text, "kind", &self.source.kind.as_str().into());
        write_entry(&mut text, "paths", &self.source.paths.clone().into());
        self.source.args.iter().for_each(|(key, value)| write_entry(&mut text, key, value));
        for stage in &self.stages {
            text.push_str("\n[[stage]]\n");
            write_entry(&mut text, "kind", &stage.kind.as_str().into());
            stage.args.iter().for_each(|(key, value)| write_entry(&mut text, key, value));
        }
        text
    }
}

/// Writes a table as one dotted key a line, which is easier to edit than nested headers.
fn write_entry(text: &mut String, key: &str, value: &toml::Value) {
    let quoted = |key: &str| {
        let bare = key.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_' || c == b'-');
        if bare && !key.is_empty() {
            return key.to_owned();
        }
        // A JSON string is a one-line TOML string, once DEL is escaped.
        serde_json::Value::from(key).to_string().replace('\u{7f}', "\\u007f")
    };
    match value {
        toml::Value::Table(table) if !table.is_empty() => {
            for (inner, value) in table {
                text.push_str(&format!("{}.{} = {value}\n", quoted(key), quoted(inner)));
            }
        }
        _ => text.push_str(&format!("{} = {value}\n", quoted(key))),
    }
}

fn parse_args<T: DeserializeOwned>(args: &Args) -> Result<T> {
    args.clone().try_into().map_err(|error| {
        // In Forebay a field is part of a record, so serde's word for a key would mislead.
        let text = invalid(error).message().replace('\n', " ");
        let text = text.replace("unknown field", "unknown argument");
        Error::pipeline(text.replace("missing field", "missing argument"))
    })
}

fn invalid(error: toml::de::Error) -> Error {
    Error::pipeline(error.to_string().trim_end())
}

fn one_or_many<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "paths must be a string or a list of strings")]
    enum Paths {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Paths::deserialize(input)? {
        Paths::One(path) => vec![path],
        Paths::Many(paths) => paths,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_round_trips_in_order() {
        let text = r#"
            [source]
            kind = "read_tfrecord"
            paths = "a \"b\".tfrecord"
            [[stage]]
            kind = "parse_example"
            features."z/\n\u007fé" = { dtype = "float32", shape = [2], default = [inf, 0.1] }
            features.a = { dtype = "bytes", default = "two\nlines" }
        "#;
        let pipeline = Pipeline::from_toml(text).unwrap();
        let again = Pipeline::from_toml(&pipeline.to_toml()).unwrap();
        assert_eq!(again, pipeline);
        let features = again.stages[0].args["features"].as_table().unwrap();
        assert_eq!(features.keys().collect::<Vec<_>>(), ["z/\n\u{7f}é", "a"]);
    }

    #[test]
    fn a_newer_file_is_refused_by_version() {
        let error = Pipeline::from_toml("version = 2\nnovelty = 1").unwrap_err();
        assert!(error.message().contains("version 2"), "{error}");
    }
}
