//! A pipeline as Python source.

use forebay_plan::{
    Args, InputCall, Pipeline, SourceCall, StageCall,
    stages::{RandomSplit, Select},
};
use toml::Value;

use crate::text::{quoted, visible};

/// The arguments that read best with no name, in the order in which every stage takes them.
const POSITIONAL: [&str; 6] = ["field", "size", "features", "values", "condition", "fractions"];

/// A script that leaves the pipeline in the variable `pipeline`.
pub(super) fn script(pipeline: &Pipeline) -> String {
    format!("import forebay as fb\n\npipeline = {}", enclosed("(", &chain(pipeline), ")"))
}

/// The call of the source, and a line for each stage.
fn chain(Pipeline { source, stages }: &Pipeline) -> String {
    let mut lines = vec![source_call(source)];
    lines.extend(stages.iter().map(stage_call));
    lines.join("\n")
}

fn source_call(SourceCall { kind, paths, args, inputs }: &SourceCall) -> String {
    let mut args = args.clone();
    let factory = args.remove("factory");
    let data = match (&inputs[..], &paths[..]) {
        _ if let Some(factory) = &factory => literal(factory),
        ([], [path]) => quoted(path),
        ([], paths) => literal(&paths.to_vec().into()),
        ([first, ..], _) => {
            let (open, close) = if first.name.is_some() { ("{", "}") } else { ("[", "]") };
            enclosed(open, &inputs.iter().map(input).collect::<Vec<_>>().join("\n"), close)
        }
    };
    let arguments: Vec<_> = [data].into_iter().chain(args.iter().map(named)).collect();
    format!("fb.{kind}({})", arguments.join(", "))
}

/// An item of the dict of a `mix`, or of the list of a `concat`.
fn input(InputCall { name, pipeline }: &InputCall) -> String {
    let key = name.as_ref().map(|name| format!("{}: ", quoted(name))).unwrap_or_default();
    if pipeline.stages.is_empty() {
        return format!("{key}{},", chain(pipeline));
    }
    format!("{key}{},", enclosed("(", &chain(pipeline), ")"))
}

/// Indents lines between brackets. No literal is harmed, as those have their line breaks escaped.
fn enclosed(open: &str, lines: &str, close: &str) -> String {
    format!("{open}\n    {}\n{close}", lines.replace('\n', "\n    "))
}

fn stage_call(StageCall { kind, args }: &StageCall) -> String {
    let mut args = args.clone();
    // Python finds out for itself whether a function takes `rng`.
    args.remove("rng");
    // There, `random_split` returns all its parts.
    let part = if kind == RandomSplit::KIND { args.remove("part") } else { None };
    let subscript = part.map(|part| format!("[{}]", literal(&part))).unwrap_or_default();
    let positional = |name: &&str| match (*name, args.get(*name)?) {
        ("features", Value::Table(features)) => {
            let line = |(name, spec): (&String, &Value)| {
                let spec = spec.as_table().map_or_else(|| literal(spec), feature);
                format!("    {}: {spec},\n", quoted(name))
            };
            Some(format!("{{\n{}}}", features.iter().map(line).collect::<String>()))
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
    format!(".{kind}({}){subscript}", arguments.join(", "))
}

fn feature(spec: &Args) -> String {
    let dtype = spec.get("dtype").map(literal).unwrap_or_default();
    if spec.get("ragged") == Some(&true.into()) {
        return format!("fb.VarLen({dtype})");
    }
    let shape = spec.get("shape").map_or("[]".into(), literal);
    if spec.get("sequence") == Some(&true.into()) {
        return format!("fb.FeatureList({dtype}, {shape})");
    }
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
        Value::Table(table) if let Some(text) = tagged(table) => text,
        Value::Table(table) => {
            let entry = |(key, value): (&String, _)| format!("{}: {}", quoted(key), literal(value));
            format!("{{{}}}", join(table.iter().map(entry).collect()))
        }
    }
}

/// A value of `kwargs` for which TOML has no type, as `forebay/_kwargs.py` spells it.
fn tagged(table: &Args) -> Option<String> {
    let (tag, value) = table.iter().next().filter(|_| table.len() == 1)?;
    let function = match tag.strip_prefix('$')? {
        "none" => return Some("None".into()),
        "bytes" => "bytes.fromhex",
        "path" => "__import__(\"pathlib\").Path",
        name @ ("tuple" | "set" | "frozenset" | "dict" | "int") => name,
        _ => return None,
    };
    Some(format!("{function}({})", literal(value)))
}
