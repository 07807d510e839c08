//! A pipeline as its user spelled it, and its TOML form.
//!
//! Nothing here knows which stages exist. [`Plan`](crate::Plan) parses a pipeline into types.

use crate::{
    Args, Error, Result,
    arguments::{read, refuse_unknown},
};

/// The newest version of the pipeline file format.
const VERSION: u32 = 1;

/// The most stages in one pipeline.
pub const MAX_STAGES: usize = 256;

/// How deep `mix` and `concat` may be nested.
pub(crate) const MAX_DEPTH: usize = 8;

/// A call of a function that makes a source.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceCall {
    /// The function's name, such as `read_tfrecord`.
    pub kind: String,
    /// Paths, URLs, folders, globs or brace ranges.
    pub paths: Vec<String>,
    /// Its other arguments.
    pub args: Args,
    /// The pipelines that a `mix` or a `concat` combines.
    pub inputs: Vec<InputCall>,
}

/// One input of a `mix` or a `concat`.
#[derive(Clone, Debug, PartialEq)]
pub struct InputCall {
    /// Its name in a `mix`. The inputs of a `concat` have none.
    pub name: Option<String>,
    /// The input.
    pub pipeline: Pipeline,
}

/// A call of a method that adds a stage.
#[derive(Clone, Debug, PartialEq)]
pub struct StageCall {
    /// The method's name, such as `resize`.
    pub kind: String,
    /// Its arguments.
    pub args: Args,
}

/// A source and its stages, as plain data.
#[derive(Clone, Debug, PartialEq)]
pub struct Pipeline {
    /// Where records come from.
    pub source: SourceCall,
    /// What happens to them, in order.
    pub stages: Vec<StageCall>,
}

impl Pipeline {
    /// Reads a pipeline file. One without a `version` is read as version 1.
    pub fn from_toml(text: &str) -> Result<Self> {
        let mut file: Args = text.parse().map_err(|error: toml::de::Error| {
            Error::pipeline(error.to_string().trim_end()).caused_by(error)
        })?;
        if let Some(version) = file.remove("version")
            && !version.as_integer().is_some_and(|v| (1..=VERSION.into()).contains(&v))
        {
            return Err(Error::pipeline(format!(
                "pipeline file version {version} is unknown; this release reads up to {VERSION}, \
                 so upgrade Forebay"
            )));
        }
        Self::from_table(file, 0)
    }

    fn from_table(mut table: Args, depth: usize) -> Result<Self> {
        let mut inputs = Vec::new();
        for mut input in read::<Vec<Args>>(&table, "input", Some(Vec::new()))? {
            let in_input = |error: Error| error.context(format_args!("input {}", inputs.len()));
            if depth == MAX_DEPTH {
                return Err(too_deep());
            }
            let name = read(&input, "name", Some(None)).map_err(in_input)?;
            input.remove("name");
            let pipeline = Self::from_table(input, depth + 1).map_err(in_input)?;
            inputs.push(InputCall { name, pipeline });
        }
        table.remove("input");
        refuse_unknown(&table, &["source", "stage"])?;

        let mut args: Args = read(&table, "source", None)?;
        let kind = take_kind(&mut args).map_err(|error| error.context("source"))?;
        let paths = match read(&args, "paths", Some(Paths::Many(Vec::new())))? {
            Paths::One(path) => vec![path],
            Paths::Many(paths) => paths,
        };
        args.remove("paths");
        let source = SourceCall { kind, paths, args, inputs };

        let mut stages = Vec::new();
        for mut args in read::<Vec<Args>>(&table, "stage", Some(Vec::new()))? {
            let kind = take_kind(&mut args)
                .map_err(|error| error.context(format_args!("stage {}", stages.len() + 1)))?;
            stages.push(StageCall { kind, args });
        }
        Ok(Self { source, stages })
    }

    /// The text of a pipeline file: a table for the source, and one for each input and stage.
    pub fn to_toml(&self) -> String {
        let mut text = format!("version = {VERSION}\n");
        self.write_tables(&mut text, "");
        text
    }

    fn write_tables(&self, text: &mut String, prefix: &str) {
        text.push_str(&format!("\n[{prefix}source]\n"));
        write_entry(text, "kind", &self.source.kind.as_str().into());
        if !self.source.paths.is_empty() {
            write_entry(text, "paths", &self.source.paths.clone().into());
        }
        for (key, value) in &self.source.args {
            write_entry(text, key, value);
        }
        for InputCall { name, pipeline } in &self.source.inputs {
            text.push_str(&format!("\n[[{prefix}input]]\n"));
            if let Some(name) = name {
                write_entry(text, "name", &name.as_str().into());
            }
            pipeline.write_tables(text, &format!("{prefix}input."));
        }
        for stage in &self.stages {
            text.push_str(&format!("\n[[{prefix}stage]]\n"));
            write_entry(text, "kind", &stage.kind.as_str().into());
            for (key, value) in &stage.args {
                write_entry(text, key, value);
            }
        }
    }

    /// Calls `change` on every stage with its [id](crate::StagePlace::id).
    pub(crate) fn change_stages(
        &mut self,
        next_id: &mut usize,
        change: &mut impl FnMut(usize, &mut StageCall),
    ) {
        for stage in &mut self.stages {
            change(*next_id, stage);
            *next_id += 1;
        }
        for input in &mut self.source.inputs {
            input.pipeline.change_stages(next_id, change);
        }
    }
}

pub(crate) fn too_deep() -> Error {
    Error::pipeline(format!("mix and concat are nested more than {MAX_DEPTH} deep"))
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

fn take_kind(args: &mut Args) -> Result<String> {
    let kind = read(args, "kind", None)?;
    args.remove("kind");
    Ok(kind)
}

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "paths must be a string or a list of strings")]
enum Paths {
    One(String),
    Many(Vec<String>),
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
    fn nested_inputs_round_trip() {
        let text = r#"
            source = { kind = "mix", weights = { "a b" = 1 } }
            stage = [{ kind = "shuffle" }]
            [[input]]
            name = "a b"
            source.kind = "concat"
            stage = [{ kind = "take", n = 1 }]
            input = [{ source = { kind = "read_files", paths = "a" }, stage = [{ kind = "cache" }] }]
        "#;
        let pipeline = Pipeline::from_toml(text).unwrap();
        assert_eq!(pipeline.source.inputs[0].pipeline.source.inputs.len(), 1);
        assert_eq!(Pipeline::from_toml(&pipeline.to_toml()).unwrap(), pipeline);
    }

    #[test]
    fn a_byte_order_mark_is_passed_over() {
        let text = "[source]\nkind = 'read_files'";
        assert_eq!(
            Pipeline::from_toml(&format!("\u{feff}{text}")).unwrap(),
            Pipeline::from_toml(text).unwrap()
        );
    }

    #[test]
    fn a_newer_file_is_refused_by_version() {
        let error = Pipeline::from_toml("version = 2\nnovelty = 1").unwrap_err();
        assert!(error.message().contains("version 2"), "{error}");
    }
}
