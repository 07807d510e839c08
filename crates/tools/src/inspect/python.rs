//! A pipeline as Python source.

use forebay_plan::{Args, Pipeline, StageCall, stages::Select};
use toml::Value;

use crate::text::{quoted, visible};

/// The arguments that read best with no name, in the order in which every stage takes them.
const POSITIONAL: [&str; 4] = ["field", "size", "features", "values"];

/// A script that leaves the pipeline in the variable `pipeline`.
pub(super) fn script(Pipeline { source, stages }: &Pipeline) -> String {
    let paths = match &source.paths[..] {
        [path] => quoted(path),
        paths => literal(&paths.to_vec().into()),
    };
    let arguments: Vec<_> = [paths].into_iter().chain(source.args.iter().map(named)).collect();
    let mut lines = vec![format!("fb.{}({})", source.kind, arguments.join(", "))];
    lines.extend(stages.iter().map(call));
    format!("import forebay as fb\n\npipeline = (\n    {}\n)", lines.join("\n    "))
}

fn call(StageCall { kind, args }: &StageCall) -> String {
    let positional = |name: &&str| match (*name, args.get(*name)?) {
        ("features", Value::Table(features)) => {
            let line = |(name, spec): (&String, &Value)| {
                let spec = spec.as_table().map_or_else(|| literal(spec), feature);
                format!("        {}: {spec},\n", quoted(name))
            };
            Some(format!("{{\n{}    }}", features.iter().map(line).collect::<String>()))
        }
        (_, value) => Some(literal(value)),
    };
    let arguments: Vec<_> = match args.get("fields") {
        Some(Value::Array(fields)) if kind == Select::KIND => fields.iter().map(literal).collect(),
        _ => {
            let rest = args.iter().filter(|(name, _)| !POSITIONAL.contains(&name.as_str()));
            POSITIONAL.iter().filter_map(positional).chain(rest.map(named)).collect()
        }
    };
    format!(".{kind}({})", arguments.join(", "))
}

fn feature(spec: &Args) -> String {
    let dtype = spec.get("dtype").map(literal).unwrap_or_default();
    if spec.get("ragged") == Some(&true.into()) {
        return format!("fb.VarLen({dtype})");
    }
    let shape = spec.get("shape").map_or("[]".into(), literal);
    let default = spec.get("default").map(|value| format!(", default={}", literal(value)));
    format!("fb.FixedLen({shape}, {dtype}{})", default.unwrap_or_default())
}

fn named((name, value): (&String, &Value)) -> String {
    format!("{}={}", visible(name), literal(value))
}

fn literal(value: &Value) -> String {
    let join = |items: Vec<String>| items.join(", ");
    match value {
        Value::String(text) => quoted(text),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) if number.is_finite() => format!("{number:?}"),
        Value::Float(number) => format!("float(\"{number}\")"),
        Value::Boolean(truth) => if *truth { "True" } else { "False" }.into(),
        Value::Datetime(time) => quoted(&time.to_string()),
        Value::Array(items) => format!("[{}]", join(items.iter().map(literal).collect())),
        Value::Table(table) => {
            let entry = |(key, value): (&String, _)| format!("{}: {}", quoted(key), literal(value));
            format!("{{{}}}", join(table.iter().map(entry).collect()))
        }
    }
}
