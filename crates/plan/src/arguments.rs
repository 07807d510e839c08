//! Declaring, parsing and normalising named arguments.

use serde::{Serialize, de::DeserializeOwned};
use toml::Value;

use crate::{Error, Result};

/// Named arguments. One that is absent takes its default.
pub type Args = toml::Table;

/// One declared argument of a stage or a source.
#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    /// Its name in Python, in Rust and in a pipeline file.
    pub name: &'static str,
    /// Whether it has to be given.
    pub is_required: bool,
    /// The value that it takes when left out. `None` also stands for Python's `None`.
    pub default: Option<Value>,
}

/// The name of a stage or a source, and the arguments that it declares.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    /// The name.
    pub kind: &'static str,
    /// The arguments.
    pub arguments: Vec<Argument>,
}

/// A struct whose fields are named arguments. [`arguments!`] implements this.
pub trait Arguments: Sized {
    /// The arguments, in the order of their declaration.
    fn declared() -> Vec<Argument>;

    /// Checks the names and types of what a user wrote, and fills in the defaults.
    fn parse(args: &Args) -> Result<Self>;

    /// The arguments in the one spelling that all equal calls share: in declared order, and without
    /// those that have their default. So a new optional argument changes no job id or cache key.
    fn normalized(&self) -> Args;
}

/// Declares a struct of named arguments. A field is `name: Type`, or `name: Type = default` if it
/// may be left out. `as "other"` after the name gives users another name for it.
macro_rules! arguments {
    (
        $(#[$doc:meta])*
        pub struct $name:ident {$(
            $(#[$field_doc:meta])*
            $field:ident $(as $alias:literal)?: $type:ty $(= $default:expr)?,
        )*}
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {$(
            $(#[$field_doc])*
            pub $field: $type,
        )*}

        impl $crate::Arguments for $name {
            fn declared() -> Vec<$crate::Argument> {
                vec![$($crate::arguments::declare::<$type>(
                    arguments!(@name $field $($alias)?),
                    arguments!(@default $($default)?),
                )),*]
            }

            fn parse(args: &$crate::Args) -> $crate::Result<Self> {
                $crate::arguments::refuse_unknown(args, &[$(arguments!(@name $field $($alias)?)),*])?;
                Ok(Self {$(
                    $field: $crate::arguments::read(
                        args,
                        arguments!(@name $field $($alias)?),
                        arguments!(@default $($default)?),
                    )?,
                )*})
            }

            fn normalized(&self) -> $crate::Args {
                let values = vec![$($crate::arguments::to_value(&self.$field)),*];
                $crate::arguments::without_defaults(Self::declared(), values)
            }
        }
    };
    (@name $field:ident) => { stringify!($field) };
    (@name $field:ident $alias:literal) => { $alias };
    (@default) => { None };
    (@default $default:expr) => { Some($default) };
}

pub(crate) use arguments;

pub(crate) fn declare<T: Serialize>(name: &'static str, default: Option<T>) -> Argument {
    Argument { name, is_required: default.is_none(), default: to_value(&default) }
}

/// TOML has no null, so `None` has no value.
pub(crate) fn to_value(value: &impl Serialize) -> Option<Value> {
    Value::try_from(value).ok()
}

pub(crate) fn refuse_unknown(args: &Args, known: &[&str]) -> Result<()> {
    let Some(unknown) = args.keys().find(|name| !known.contains(&name.as_str())) else {
        return Ok(());
    };
    let expected = match known {
        [] => "there are none".to_owned(),
        [only] => format!("expected `{only}`"),
        _ => format!("expected one of `{}`", known.join("`, `")),
    };
    Err(Error::pipeline(format!("unknown argument `{unknown}`, {expected}")))
}

/// The argument `name`, which is required unless it has a `default`.
pub(crate) fn read<T: DeserializeOwned>(args: &Args, name: &str, default: Option<T>) -> Result<T> {
    let Some(value) = args.get(name) else {
        return default.ok_or_else(|| Error::pipeline(format!("missing argument `{name}`")));
    };
    value.clone().try_into().map_err(|error: toml::de::Error| {
        Error::pipeline(format!("{} in `{name}`", error.message())).caused_by(error)
    })
}

pub(crate) fn without_defaults(declared: Vec<Argument>, values: Vec<Option<Value>>) -> Args {
    let mut args = Args::new();
    for (argument, value) in declared.into_iter().zip(values) {
        if value != argument.default
            && let Some(value) = value
        {
            args.insert(argument.name.to_owned(), value);
        }
    }
    args
}

#[cfg(test)]
mod tests {
    use super::*;

    arguments! {
        pub struct Example {
            function as "fn": String,
            p: f64 = 0.5,
            limit: Option<u64> = None,
        }
    }

    fn parse(text: &str) -> Result<Example> {
        Example::parse(&text.parse().unwrap())
    }

    #[test]
    fn defaults_are_filled_in_and_left_out_again() {
        let example = parse("limit = 3\np = 0.5\nfn = 'f'").unwrap();
        assert_eq!(example, Example { function: "f".into(), p: 0.5, limit: Some(3) });
        assert_eq!(example.normalized().to_string(), "fn = \"f\"\nlimit = 3\n");
        assert_eq!(parse("fn = 'f'\np = 1").unwrap().normalized()["p"], Value::Float(1.0));
    }

    #[test]
    fn a_mistake_names_the_argument() {
        let message = |text| parse(text).unwrap_err().to_string();
        assert_eq!(message("p = 1"), "missing argument `fn`");
        assert_eq!(message("q = 1"), "unknown argument `q`, expected one of `fn`, `p`, `limit`");
        assert_eq!(message("fn = 1"), "invalid type: integer `1`, expected a string in `fn`");
    }
}
